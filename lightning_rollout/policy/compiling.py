"""`torch.compile`, for functions that every model in a process shares."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from lightning_rollout.patches.torch import dynamo_settings

# A function has a graph for each shape of model, type and gradient mode. Past torch's limit of 8, it would raise or
# run uncompiled.
_MOST_GRAPHS = 256


@cache
def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`options` are those of `torch.compile`."""
    traced = torch.compile(function, **options)

    def call(*args: Any, **kwargs: Any) -> Any:
        # A float that varied would become a tensor on the host, which FlexAttention's kernels cannot read.
        with dynamo_settings(recompile_limit=_MOST_GRAPHS, specialize_float=True):
            return traced(*args, **kwargs)

    return call
