"""Estimates what a run needs on each device, from the model's shapes alone."""

import torch

from lightning_rollout.engines.sizing import kv_token_bytes
from lightning_rollout.policy.activations import TokenBytes, estimated_bytes
from lightning_rollout.run.run import Run
from lightning_rollout.strategies.kinds import engine_dtype, shards_weights
from lightning_rollout.training.budget import Planner, Room
from lightning_rollout.training.memory_plan import Plan, compute_width, state_plan
from lightning_rollout.utils.memory import available_host_bytes
from lightning_rollout.weights.export import Export, unwrap
from lightning_rollout.weights.staging import BUFFERS

STAYS_WHILE_GENERATING = {None: ("weights", "optimizer", "reference"), "optimizer": ("weights",), "all": (), "auto": ()}


def trainer_plan(run: Run) -> Plan:
    trainer, policy = run.trainer, run.policy
    device = trainer.strategy.root_device
    width = compute_width(trainer)
    reference = policy.reference.source if policy.reference else None
    frozen = reference.shapes().num_parameters() * width if reference else 0
    state = state_plan(trainer, policy)
    state["reference"] = frozen / trainer.world_size if shards_weights(trainer) else frozen
    token = TokenBytes.total(estimated_bytes(model, width) for model in policy.models)
    planner = Planner(trainer, policy, run.fitting.demand, token)
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory - sum(state.values())
        budget = planner.fit(Room(room, available_host_bytes() / trainer.num_devices))
    else:
        budget = planner.for_a_cpu()
    return state | planner.needs(budget)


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
