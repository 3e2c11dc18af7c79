"""Estimates what a run needs on each device, from the model's shapes alone."""

import torch
from lightning.pytorch import Trainer

from lightning_rollout.datamodule import RolloutDataModule
from lightning_rollout.engines.sizing import kv_token_bytes
from lightning_rollout.policy.activations import estimated_bytes
from lightning_rollout.rollout.coordinator import Generation
from lightning_rollout.strategies.kinds import engine_dtype, shards_weights
from lightning_rollout.training.memory_plan import (
    CPU_TOKENS,
    Plan,
    compute_width,
    pass_plan,
    state_plan,
    tokens_that_fit,
)
from lightning_rollout.weights.export import Export, unwrap
from lightning_rollout.weights.staging import BUFFERS

STAYS_WHILE_GENERATING = {None: ("weights", "optimizer", "reference"), "optimizer": ("weights",), "all": ()}


def trainer_plan(trainer: Trainer, data: RolloutDataModule, generation: Generation) -> Plan:
    policy, device, width = generation.policy, trainer.strategy.root_device, compute_width(trainer)
    reference = policy.reference and policy.reference.source
    frozen = reference.shapes().num_parameters() * width if reference else 0
    state = state_plan(trainer, policy) | {"reference": frozen / (trainer.world_size if shards_weights(trainer) else 1)}
    token_bytes = sum(estimated_bytes(model, width) for model in policy.models)
    budget = data.max_tokens_per_microbatch
    if budget is None and device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory - sum(state.values())
        budget = tokens_that_fit(trainer, policy, room, token_bytes)
    tokens = max(budget or CPU_TOKENS, generation.max_model_len)
    return state | pass_plan(trainer, policy, tokens, token_bytes)


def engine_plan(trainer: Trainer, generation: Generation) -> Plan:
    """The KV cache is for a whole rollout at once. With less, the engine takes it in parts."""
    engine, model = generation.engine, generation.policy.model
    dtype = engine.weight_dtype(engine_dtype(trainer))
    team = engine.team_size
    weights = Export(model, torch.device("meta")).size(dtype)
    tokens = generation.sequences * generation.max_model_len
    return {
        "weights": weights / team,
        "staging buffers": BUFFERS * min(engine.buffer_bytes, weights),
        f"KV cache, up to {tokens} tokens": tokens * (kv_token_bytes(unwrap(model).config, dtype, team) or 0),
    }
