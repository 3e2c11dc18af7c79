"""Writes weights straight to where vLLM's loader would put them, from the second sync on.

vLLM 0.36 can trace its loader once. That spares each later sync the loader's Python, and a copy of every weight.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader import reload

from lightning_rollout.errors import EngineError
from lightning_rollout.weights.filling import Destination

Contents = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # by name
_METHODS = {torch.chunk: Tensor.chunk, torch.split: Tensor.split, torch.transpose: Tensor.transpose}


class _ViewsAsMethods(TorchFunctionMode):
    """vLLM's trace follows `tensor.chunk(...)`, and Transformers' conversions write `torch.chunk(tensor, ...)`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _METHODS.get(function, function)(*args, **kwargs or {})


class PlannedLoad:
    """It is made and used between vLLM's `start_reload` and `finish_reload`."""

    def __init__(self, plan: Any, contents: Contents, device: torch.device) -> None:
        self._plan = plan
        self._contents = contents
        self._device = device
        self._in_place: dict[str, Tensor] = {}  # the weights that this worker keeps whole, and as they come
        for name, (dtype, shape) in contents.items():
            parts = plan.get_dest(name)
            if len(parts) == 1:
                ((box, live),) = parts
                whole = tuple(box) == tuple((0, size) for size in shape)
                if whole and live.is_contiguous() and live.dtype == dtype:
                    self._in_place[name] = live

    @classmethod
    def of(cls, model: Any, contents: Contents, device: torch.device) -> "PlannedLoad | None":
        """None for a model that needs its loader, such as one with an adapter or quantisation."""
        if not hasattr(reload, "plan_loads"):
            return None
        with suppress(RuntimeError):
            weights = [ParamMeta(name, dtype, shape) for name, (dtype, shape) in contents.items()]
            with _ViewsAsMethods():
                plan = reload.plan_loads(model, weights)
            if all(plan.get_dest(name) is not None for name in contents):
                return cls(plan, contents, device)
        return None

    def load(self, model: Any, receive: Callable[[Destination], Iterable[tuple[str, Tensor]]]) -> None:
        unwritten = set(self._contents)
        for name, weight in receive(self._destination):
            unwritten.discard(name)
            if name not in self._in_place:
                reload.load_planned(model, self._plan, [(name, weight)])
        if unwritten:
            raise EngineError(f"The trainer's model has no weights for the engine's {sorted(unwritten)}.")

    def _destination(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if self._contents.get(name) != (dtype, shape):
            raise EngineError(f"The model that the engine was started for has no {name!r} of shape {tuple(shape)}.")
        return self._in_place[name] if name in self._in_place else torch.empty(shape, dtype=dtype, device=self._device)
