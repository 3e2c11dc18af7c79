"""Finds the weights that vLLM's loader reports as loaded and does not write: they keep the NaN that they start with."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_rollout.errors import EngineError
from lightning_rollout.patches.vllm import has_padding, watching_new_weights

_MOST_NAMED = 12


class Marks:
    """For a load of all weights. One that is written only in part is found too, unless the model is quantised."""

    def __init__(self, model: Any, is_quantised: bool) -> None:
        self._model = model
        self._is_quantised = is_quantised
        self._names = {name for name, weight in model.named_parameters() if _can_mark(name, weight, is_quantised)}
        self._untaken: list[str] = []

    @contextmanager
    def loading(self) -> Iterator[None]:
        for name in self._names:
            _mark(self._model.get_parameter(name))
        with nullcontext() if self._is_quantised else watching_new_weights(_mark):
            yield
        marked = {name: weight for name, weight in self._model.named_parameters() if name in self._names}
        self._untaken = _holding_nan(marked)

    @property
    def overwritten(self) -> set[str]:
        return self._names.difference(self._untaken)

    def check(self) -> None:
        if not self._untaken:
            return
        more = f" and {len(self._untaken) - _MOST_NAMED} more" if len(self._untaken) > _MOST_NAMED else ""
        raise EngineError(
            f"vLLM did not take its weights {self._untaken[:_MOST_NAMED]}{more}, though it reported no error. "
            "Unless the trainer's own hold NaN, this vLLM cannot reload the model: use another version, or "
            "engine='transformers'."
        )


def _can_mark(name: str, weight: Tensor, is_quantised: bool) -> bool:
    """vLLM computes quantised weights and their scales itself."""
    if is_quantised and (weight.dtype.itemsize == 1 or "scale" in name.rpartition(".")[2]):
        return False
    return weight.is_floating_point() and weight.numel() > 0 and not has_padding(weight)


def _mark(weight: Tensor) -> None:
    if weight.is_floating_point() and not has_padding(weight):
        weight.data.fill_(math.nan)


def _holding_nan(weights: dict[str, Tensor]) -> list[str]:
    """With one wait for the device, and no temporary of a weight's size."""
    device = next(iter(weights.values())).device
    largest = torch.zeros(len(weights)).to(device)
    for place, weight in enumerate(weights.values()):
        if weight.numel():
            largest[place].add_(weight.data.amax().to(device))
    return [name for name, value in zip(weights, largest.tolist(), strict=True) if math.isnan(value)]
