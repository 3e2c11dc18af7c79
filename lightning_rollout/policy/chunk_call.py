"""Attention, convolutions and scans for one chunk of a forest, which go on from what earlier chunks left."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_rollout.policy.chunks import ChunkedForest
from lightning_rollout.policy.context_parallel import gather_shares
from lightning_rollout.policy.head import compute_dtype
from lightning_rollout.policy.mixers import Scan
from lightning_rollout.policy.sight import NO_WINDOW


class ChunkCall:
    """Stands for the forest in one call of one layer.

    Args:
        inherited: By the number of each chunk on the path, the `left` of this layer's call on it.
    """

    def __init__(self, forest: ChunkedForest, number: int, inherited: dict[int, list[Tensor]]) -> None:
        self._forest = forest
        self._number = number
        self._chunk = forest.chunks[number]
        self._inherited = inherited
        self.left: list[Tensor] = []  # for later chunks, in the order of the layer's operations

    @property
    def mixing(self) -> "ChunkCall":
        return self

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        dtype = compute_dtype(query)
        keys = self._after_the_past(key.to(dtype), window or NO_WINDOW)
        values = self._after_the_past(value.to(dtype), window or NO_WINDOW)
        forest = self._forest.forest(self._number, window)
        return forest.attend(query, keys, values, scale, window, softcap, sinks).to(value.dtype)

    def convolve(self, convolve: Callable[[Tensor], Tensor], hidden: Tensor, reach: int) -> Tensor:
        inputs = self._after_the_past(hidden, reach)
        output = self._forest.convolution(self._number, reach).convolve(convolve, inputs, reach)
        return output[..., -len(self._chunk) :][..., self._chunk.own]

    def scan(self, scan: Scan, tensors: list[Tensor]) -> Tensor:
        past = self._forest.past(self._number, reach=1)
        before = {}
        if past.sources:
            states = self._inherited_rows(reach=1, dim=0)
            before = dict(zip(self._forest.depths_of(past.tokens), states, strict=True))
        whole = [self._whole(tensor, dim=1) for tensor in tensors]
        output, after = self._forest.scan(self._number).scan_from(before, scan, whole)
        self.left.append(torch.stack(after) if after else output.new_empty(0))
        return output[:, self._chunk.own]

    def _after_the_past(self, share: Tensor, reach: int) -> Tensor:
        """The tokens are along the third dimension."""
        states = self._whole(share, dim=2)
        past = self._forest.past(self._number, reach)
        joined = torch.cat([self._inherited_rows(reach, dim=2), states], dim=2) if past.sources else states
        self.left.append(states.index_select(2, self._chunk.leaves[reach]))
        return joined

    def _inherited_rows(self, reach: int, dim: int) -> Tensor:
        past = self._forest.past(self._number, reach)
        operation = len(self.left)
        offered = torch.cat([self._inherited[source][operation] for source in past.sources], dim)
        return offered if past.rows is None else offered.index_select(dim, past.rows)

    def _whole(self, share: Tensor, dim: int) -> Tensor:
        return gather_shares(share, dim, len(self._chunk), self._forest.group)
