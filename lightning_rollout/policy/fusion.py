"""Compiles the decoder layers and the head's elementwise work, once for all numbers of tokens."""

from collections.abc import Callable
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import nn

from lightning_rollout.policy.layers import decoder_layers
from lightning_rollout.weights.export import unwrap


@cache
def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """What torch cannot trace runs as it is."""
    return torch.compile(function, dynamic=True)


def fuse(model: nn.Module) -> None:
    """The decoder layers share one compiled `forward`. Hooks, which shard and gather weights, stay outside it."""
    unwrap(model).get_output_embeddings().fused = True
    for layer in decoder_layers(model).values():
        if "forward" not in vars(layer):
            layer.forward = MethodType(forward, layer)  # a method, so that a copy of the model runs its own layers


def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    plain = type(layer).forward
    training = "token_forest" in kwargs and torch.is_grad_enabled()
    return (fused(plain) if training else plain)(layer, *args, **kwargs)
