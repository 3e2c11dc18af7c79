"""A Hugging Face model's decoder layers, and how they are checkpointed."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def decoder_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By their names in `model`. They are the units that are sharded, compiled and recomputed."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, GradientCheckpointingLayer)}


def enable_checkpointing(model: Any) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def is_checkpointed(model: nn.Module) -> bool:
    """Whether every layer is."""
    return {layer.gradient_checkpointing for layer in decoder_layers(model).values()} == {True}
