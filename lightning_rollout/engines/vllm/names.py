"""Weights in the form that vLLM's loaders take when they reload. It does not import vLLM."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_rollout.weights.names import CheckpointNames

_STACKED_EXPERTS = re.compile(r"(.+\.experts)\.((?:gate_up|down)_proj(?:_bias)?)")


class VLLMNames(CheckpointNames):
    """A checkpoint's, but for gpt-oss's experts: a reload by layers loses them in silence, unless they come singly."""

    def __init__(self, model_class: Any, config: Any) -> None:
        super().__init__(model_class, config)
        self._splits_experts = config.model_type == "gpt_oss"

    @override
    def convert(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for key, weight in super().convert(weights):
            stacked = _STACKED_EXPERTS.fullmatch(key) if self._splits_experts else None
            if stacked:
                for number, expert in enumerate(weight.unbind()):
                    yield f"{stacked[1]}.{number}.{stacked[2]}", expert
            else:
                yield key, weight
