"""From the names and shapes that a model has in memory to those of its checkpoints, by Transformers' own conversion."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_rollout.errors import EngineError
from lightning_rollout.patches.transformers import converted_together, default_conversions, undo_conversions
from lightning_rollout.weights.architecture import make_skeleton

Described = tuple[str, torch.Size, torch.dtype]


class CheckpointNames:
    """Converts weights as they go by. Most are only renamed, and fused experts become one tensor for each expert.

    Args:
        model_class: With `config`, the model whose weights it converts.
        conversions: Those to undo. By default, those of the architecture's published checkpoints.
    """

    def __init__(self, model_class: Any, config: Any, conversions: list[Any] | None = None) -> None:
        skeleton = make_skeleton(model_class, config)
        weights = skeleton.state_dict()
        self._conversions = default_conversions(skeleton) if conversions is None else conversions
        self._groups = {name: group for group in converted_together(self._conversions, weights) for name in group}
        # Without groups, a process that unpickles this need not import the model's code.
        self._architecture = (model_class, config) if self._groups else None
        self._skeleton: Any = None
        plain = {name: weight for name, weight in weights.items() if name not in self._groups}
        names = {id(weight): name for name, weight in plain.items()}
        renamed = undo_conversions(skeleton, self._conversions, plain)
        self.keys = {names[id(weight)]: key for key, weight in renamed.items()}  # of the weights that keep their shape

    def convert(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """It holds a weight only until the others that share a checkpoint's tensor with it have come."""
        waiting: dict[str, Tensor] = {}
        for name, weight in weights:
            if name not in self._groups:
                yield self.keys.get(name, name), weight
                continue
            waiting[name] = weight
            group = self._groups[name]
            if all(member in waiting for member in group):
                yield from self._convert_group({member: waiting.pop(member) for member in group}).items()
        if waiting:
            lacking = {member for name in waiting for member in self._groups[name]} - waiting.keys()
            raise EngineError(f"The trainer's model has no weights for {sorted(lacking)}.")

    def contents(self, contents: Iterable[Described]) -> list[Described]:
        """What `convert` will yield for such weights, in its order."""
        weights = ((name, torch.empty(shape, dtype=dtype, device="meta")) for name, shape, dtype in contents)
        return [(key, weight.shape, weight.dtype) for key, weight in self.convert(weights)]

    def _convert_group(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._skeleton is None:
            assert self._architecture is not None
            self._skeleton = make_skeleton(*self._architecture)
        return undo_conversions(self._skeleton, self._conversions, weights)
