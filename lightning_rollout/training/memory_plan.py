"""What training needs on each device."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_rollout.patches.peft import adapts_a_parameter
from lightning_rollout.policy.head import slab_tokens
from lightning_rollout.policy.layers import decoder_layers
from lightning_rollout.records import Chunking
from lightning_rollout.strategies.kinds import shards_weights, uses_deepspeed
from lightning_rollout.training.optimizers import state_bytes
from lightning_rollout.training.policy import Policy
from lightning_rollout.weights.export import unwrap
from lightning_rollout.weights.shards import Layout

Plan = dict[str, float]  # bytes


def state_plan(trainer: Trainer, policy: Policy) -> Plan:
    """What lasts from one pass to the next."""
    ranks = trainer.world_size
    stage = _zero_stage(trainer)
    weights = 0
    trained = 0
    optimizer = 0
    for model in policy.models:
        layout = Layout(model)
        for parameter in model.parameters():
            size = layout.shape(parameter).numel() * parameter.element_size()
            weights += size
            if parameter.requires_grad:
                trained += size
                optimizer += state_bytes(trainer.lightning_module, layout.shape(parameter), parameter.dtype)
    return {
        "weights": weights / (ranks if stage == 3 else 1),
        "gradients": trained / (ranks if stage >= 2 else 1),
        "optimizer": optimizer / (ranks if stage >= 1 else 1),
        "DDP's buckets": trained if ranks > 1 and stage == 0 else 0,
    }


def logit_bytes(trainer: Trainer, policy: Policy, tokens: int, chunking: Chunking | None) -> int:
    """Of the head's slab."""
    token_bytes = unwrap(policy.model).config.get_text_config().vocab_size * compute_width(trainer)
    return int(token_bytes * min(tokens, slab_tokens(trainer.strategy.root_device, token_bytes, chunking)))


def pass_plan(trainer: Trainer, policy: Policy, tokens: int, activations: float, logits: int, recomputes: bool) -> Plan:
    """What a forward and backward pass adds."""
    width = compute_width(trainer)
    base = unwrap(policy.model)
    config = base.config.get_text_config()
    head = base.get_output_embeddings().weight
    head_numbers = config.vocab_size * config.hidden_size
    plan: Plan = {
        f"activations of {tokens} tokens": activations,
        "logits": logits,
        "the head's gradient": head_numbers * (4 + width) if head.requires_grad else 0,  # in fp32, and its cast
    }
    if policy.runs_head_twice:
        plan["the head's second call"] = plan["logits"] + plan["the head's gradient"] + head_numbers * width
    if adapted := sum(_adapted_expert_bytes(model, recomputes) for model in policy.models):
        plan["experts with their adapters"] = adapted
    if shards_weights(trainer):
        # Two layers at a time and all that is outside the layers: whole weights, their gradients, and those in fp32.
        largest = max(_numbers_by_layer(policy.model), default=0)
        plan["gathered weights"] = 2 * (largest + head_numbers) * (2 * width + 4) * len(policy.models)
    elif width == 2:
        plan["half-precision copy"] = sum(_cast_bytes(model, recomputes) for model in policy.models)
    return plan


def compute_width(trainer: Trainer) -> int:
    return 2 if "16" in str(trainer.precision) else 4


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


def _cast_bytes(model: nn.Module, recomputes: bool) -> int:
    """Autocast's copies of fp32 weights last until the backward pass. A checkpointed layer makes them again."""

    def of(module: nn.Module) -> int:
        return sum(parameter.nbytes // 2 for parameter in module.parameters() if parameter.dtype == torch.float32)

    by_layer = [of(layer) for layer in decoder_layers(model).values()]
    if recomputes and by_layer:
        return of(model) - sum(by_layer) + max(by_layer)
    return of(model)


def _adapted_expert_bytes(model: nn.Module, recomputes: bool) -> int:
    """Their sums with an adapter last until the backward pass, which makes a gradient of that size for one layer."""
    layout = Layout(model)

    def of(layer: nn.Module) -> int:
        wrappers: list[Any] = list(filter(adapts_a_parameter, layer.modules()))
        weights = [wrapper.get_param() for wrapper in wrappers]
        return sum(layout.shape(weight).numel() * weight.element_size() for weight in weights)

    by_layer = [of(layer) for layer in decoder_layers(model).values()] or [0]
    return max(by_layer) + (max(by_layer) if recomputes else sum(by_layer))
