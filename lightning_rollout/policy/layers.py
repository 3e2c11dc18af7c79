"""A Hugging Face model's decoder layers, and how they are checkpointed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

# Earlier Transformers checkpoint a layer's whole call. Later ones do it within the class's `forward`.
_CHECKPOINTS_WITHIN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)


def decoder_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By their names in `model`. They are the units that are sharded, compiled and recomputed."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, GradientCheckpointingLayer)}


def enable_checkpointing(model: Any) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})


def is_checkpointed(model: nn.Module) -> bool:
    """Whether every layer is."""
    return {layer.gradient_checkpointing for layer in decoder_layers(model).values()} == {True}


def forward_through(around: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """For a layer's own `forward`: calls `around(plain_forward, layer, ...)`, in a recomputation too."""
    forward = type(layer).forward
    if not _CHECKPOINTS_WITHIN_FORWARD:
        return around(forward, layer, *args, **kwargs)
    call = partial(around, forward.__wrapped__, layer, **kwargs)
    if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(call, *args)
    return call(*args)
