"""Estimates what a run needs on each device, from the model's shapes alone."""

import torch

from lightning_rollout.datamodule import RolloutDataModule
from lightning_rollout.engines.sizing import kv_token_bytes
from lightning_rollout.policy.activations import estimated_bytes
from lightning_rollout.run.run import Run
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


def trainer_plan(data: RolloutDataModule, run: Run) -> Plan:
    trainer, policy = run.trainer, run.policy
    device = trainer.strategy.root_device
    width = compute_width(trainer)
    reference = policy.reference.source if policy.reference else None
    frozen = reference.shapes().num_parameters() * width if reference else 0
    state = state_plan(trainer, policy)
    state["reference"] = frozen / trainer.world_size if shards_weights(trainer) else frozen
    token_bytes = sum(estimated_bytes(model, width) for model in policy.models)
    budget = data.max_tokens_per_microbatch
    if budget is None and device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory - sum(state.values())
        budget = tokens_that_fit(trainer, policy, room, token_bytes)
    tokens = max(budget or CPU_TOKENS, run.generation.max_model_len)
    return state | pass_plan(trainer, policy, tokens, token_bytes)


def engine_plan(run: Run) -> Plan:
    """The KV cache is for a whole rollout at once. With less, the engine takes it in parts."""
    engine = run.options.engine
    model = run.policy.model
    dtype = engine.weight_dtype(engine_dtype(run.trainer))
    team = engine.team_size
    weights = Export(model, torch.device("meta")).size(dtype)
    tokens = run.generation.sequences * run.generation.max_model_len
    return {
        "weights": weights / team,
        "staging buffers": BUFFERS * min(engine.buffer_bytes, weights),
        f"KV cache, up to {tokens} tokens": tokens * (kv_token_bytes(unwrap(model).config, dtype, team) or 0),
    }
