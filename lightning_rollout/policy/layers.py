"""Finds a Hugging Face model's decoder layers."""

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def decoder_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By their names in `model`. They are the units that are sharded, compiled and recomputed."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, GradientCheckpointingLayer)}
