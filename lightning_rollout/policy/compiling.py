"""`torch.compile`, for functions that every model in a process shares."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# A function has a graph for each shape of model, type and gradient mode. Past torch's limit of 8, it would raise or
# run uncompiled.
_MOST_GRAPHS = 256


@cache
def compiled(function: Callable[..., Any], fullgraph: bool = False) -> Callable[..., Any]:
    """Once for all numbers of tokens. Without `fullgraph`, what torch cannot trace runs as it is."""
    traced = torch.compile(function, dynamic=True, fullgraph=fullgraph)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            return traced(*args, **kwargs)

    return call
