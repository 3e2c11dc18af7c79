"""What training needs on each device, and how many tokens a micro-batch can have beside that."""

from bisect import bisect
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from torch import nn

from lightning_rollout.policy.activations import measured_bytes
from lightning_rollout.policy.head import SLAB_BYTES
from lightning_rollout.policy.layers import decoder_layers, is_checkpointed
from lightning_rollout.strategies.host import optimizer_bytes_to_come
from lightning_rollout.strategies.kinds import shards_weights, uses_deepspeed, world
from lightning_rollout.training.policy import Policy
from lightning_rollout.utils.memory import free_bytes, gibibytes
from lightning_rollout.weights.export import unwrap
from lightning_rollout.weights.shards import Layout

Plan = dict[str, float]  # bytes

CPU_TOKENS = 4096
_MOST_TOKENS = 32768  # by then even a small model's kernels take longer than their launches
_MOST_WITH_IMAGES = 4096  # the image encoder's activations are not measured
_TOKEN_STEP = 512
# For fragmentation, the rollout's own tensors and the libraries' workspaces.
_SHARE_OF_ROOM = 0.9
_MARGIN = 1 << 30


def state_plan(trainer: Trainer, policy: Policy) -> Plan:
    """What lasts from one pass to the next."""
    ranks = trainer.world_size
    stage = _zero_stage(trainer)
    weights = 0
    trained = 0
    for model in policy.models:
        layout = Layout(model)
        for parameter in model.parameters():
            size = layout.shape(parameter).numel() * parameter.element_size()
            weights += size
            if parameter.requires_grad:
                trained += size
    return {
        "weights": weights / (ranks if stage == 3 else 1),
        "gradients": trained / (ranks if stage >= 2 else 1),
        "optimizer": 2 * trained / (ranks if stage >= 1 else 1),
        "DDP's buckets": trained if ranks > 1 and stage == 0 else 0,
    }


def pass_plan(trainer: Trainer, policy: Policy, tokens: int, token_bytes: float) -> Plan:
    """What a forward and backward pass adds."""
    width = compute_width(trainer)
    base = unwrap(policy.model)
    config = base.config.get_text_config()
    head = base.get_output_embeddings().weight
    head_numbers = config.vocab_size * config.hidden_size
    plan: Plan = {
        f"activations of {tokens} tokens": tokens * token_bytes,
        "logits": min(SLAB_BYTES[trainer.strategy.root_device.type], tokens * config.vocab_size * width),
        "the head's gradient": head_numbers * (4 + width) if head.requires_grad else 0,  # as a sum and a part
    }
    if policy.runs_head_twice:
        plan["the head's second call"] = plan["logits"] + plan["the head's gradient"] + head_numbers * width
    if shards_weights(trainer):
        # Two layers at a time and all that is outside the layers: whole weights, their gradients, and those in fp32.
        largest = max(_numbers_by_layer(policy.model), default=0)
        plan["gathered weights"] = 2 * (largest + head_numbers) * (2 * width + 4) * len(policy.models)
    elif width == 2:
        plan["half-precision copy"] = sum(map(_cast_bytes, policy.models))
    return plan


def compute_width(trainer: Trainer) -> int:
    return 2 if "16" in str(trainer.precision) else 4


def tokens_that_fit(trainer: Trainer, policy: Policy, room: float, token_bytes: float) -> int:
    """`room` is what the state leaves of a GPU."""
    if not policy.loss_is_known:
        token_bytes *= 2  # it may hold a second pass

    def needed(tokens: int) -> float:
        return sum(pass_plan(trainer, policy, tokens, token_bytes).values())

    most = _MOST_WITH_IMAGES if policy.trains_on_images else _MOST_TOKENS
    budgets = range(_TOKEN_STEP, most + 1, _TOKEN_STEP)
    fitting = bisect(budgets, _SHARE_OF_ROOM * room - _MARGIN, key=needed)
    return budgets[max(0, fitting - 1)]


def choose_token_budget(trainer: Trainer, policy: Policy) -> int:
    """All ranks call it, while their engines sleep."""
    device = trainer.strategy.root_device
    if device.type != "cuda":
        return CPU_TOKENS
    with trainer.precision_plugin.forward_context():
        token_bytes = sum(measured_bytes(model, device) for model in policy.models)
    to_come = state_plan(trainer, policy)["gradients"] + optimizer_bytes_to_come(trainer)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    room = min(world(trainer).gather(free_bytes(device) + cached - to_come))
    tokens = min(world(trainer).gather(tokens_that_fit(trainer, policy, room, token_bytes)))
    rank_zero_info(
        f"A micro-batch has up to {tokens} tokens (`max_tokens_per_microbatch`): their activations take "
        f"{gibibytes(tokens * token_bytes)} of the {gibibytes(room)} beside weights, gradients and optimizer state."
    )
    return tokens


def _zero_stage(trainer: Trainer) -> int:
    """FSDP counts as stage 3."""
    strategy: Any = trainer.strategy
    if shards_weights(trainer):
        return 3
    return strategy.config.get("zero_optimization", {}).get("stage", 0) if uses_deepspeed(trainer) else 0


def _numbers_by_layer(model: nn.Module) -> list[int]:
    layout = Layout(model)
    layers = decoder_layers(model).values()
    return [sum(layout.shape(parameter).numel() for parameter in layer.parameters()) for layer in layers]


def _cast_bytes(model: nn.Module) -> int:
    """Autocast's copies of fp32 weights last until the backward pass. A checkpointed layer makes them again."""

    def of(module: nn.Module) -> int:
        return sum(parameter.nbytes // 2 for parameter in module.parameters() if parameter.dtype == torch.float32)

    by_layer = [of(layer) for layer in decoder_layers(model).values()]
    if is_checkpointed(model):
        return of(model) - sum(by_layer) + max(by_layer)
    return of(model)
