"""Compiles the decoder layers and the head's elementwise work, once for all numbers of tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_rollout.patches.transformers import forward_through, has_replaced_forward, replace_forward
from lightning_rollout.policy.compiling import compiled
from lightning_rollout.policy.layers import decoder_layers
from lightning_rollout.weights.export import unwrap


def fuse_head(model: nn.Module, on: bool = True) -> None:
    unwrap(model).get_output_embeddings().fused = on


def fuse(model: nn.Module) -> None:
    """The decoder layers share one compiled `forward`. Hooks, which shard and gather weights, stay outside it."""
    fuse_head(model)
    for layer in decoder_layers(model).values():
        if not has_replaced_forward(layer):
            replace_forward(layer, forward)


def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if "token_forest" in kwargs and torch.is_grad_enabled():
        return forward_through(_call_compiled, layer, *args, **kwargs)
    return type(layer).forward(layer, *args, **kwargs)


def _call_compiled(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return compiled(plain, dynamic=True)(*args, **kwargs)
