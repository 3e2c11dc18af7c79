"""Cuts a forest into chunks of neighbouring tokens, and finds what each needs of the earlier ones.

In depth-first order, all of a chunk's earlier ancestors lie on one path: the one to its first token. So a chunk leaves
behind only the keys, values and recurrent states of tokens that are still on the path when it ends.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rollout.policy.attention import TokenForest
from lightning_rollout.policy.context_parallel import share_of
from lightning_rollout.policy.mixers import TreeMixing
from lightning_rollout.policy.segments import path_starts
from lightning_rollout.policy.sight import NO_WINDOW


class Past(NamedTuple):
    """The earlier tokens that a chunk reads."""

    tokens: np.ndarray
    sources: list[int]  # the chunks that they are in
    rows: Tensor | None  # their places in all that those chunks left, unless they are all of it


@dataclass
class Chunk:
    start: int
    end: int
    path: np.ndarray  # the first token's ancestors, by depth
    sources: list[int]  # the chunks that those are in
    own: slice  # of its tokens, those that this rank computes
    pasts: dict[int, Past] = field(default_factory=dict)  # by reach
    leaves: dict[int, Tensor] = field(default_factory=dict)  # by reach: those of its tokens that later chunks read

    def __len__(self) -> int:
        return self.end - self.start


class ChunkedForest:
    """Plans are made on the host when a layer first asks for them, and shared by all layers.

    Args:
        tokens: The most in a chunk, for each rank.
        group: The ranks that share each chunk, if there are several.
    """

    def __init__(self, forest: TokenForest, depths: np.ndarray, tokens: int, group: Any = None) -> None:
        self._forest = forest
        self._depths = depths
        self._device = forest.position_ids.device
        self._forests: dict[tuple[int, int], TokenForest] = {}
        self._mixings: dict[tuple[int, int | None], TreeMixing] = {}
        self.length = len(depths)
        self.group = group
        ends = self._ends(tokens if group is None else tokens * group.size())
        self._starts = np.array([0, *ends[:-1]])
        self.chunks: list[Chunk] = []
        path = np.empty(0, np.int64)
        for start, end in zip(self._starts.tolist(), ends, strict=True):
            path = path[: depths[start]]
            sources = np.unique(self._chunks_of(path)).tolist()
            self.chunks.append(Chunk(start, end, path, sources, own=share_of(end - start, group)))
            path = self._path_to_its_end(self.chunks[-1])

    def past(self, number: int, reach: int) -> Past:
        """For an operation in which a token reads so many of its nearest ancestors."""
        if reach not in self.chunks[number].pasts:
            self._plan(reach)
        return self.chunks[number].pasts[reach]

    def forest(self, number: int, window: int | None) -> TokenForest:
        """The chunk after its past, for attention."""
        reach = window or NO_WINDOW
        if (number, reach) not in self._forests:
            chunk = self.chunks[number]
            past = self.past(number, reach).tokens
            tokens = self._moved(np.concatenate([past, np.arange(chunk.start, chunk.end)]))
            shift = len(past) - chunk.start
            images = self._forest.image_blocks
            self._forests[number, reach] = TokenForest(
                position_ids=self._forest.position_ids[tokens],
                subtree_ends=self._forest.subtree_ends[tokens] + shift,
                image_blocks=images._replace(last=images.last[tokens] + shift) if images else None,
                queries=slice(len(past) + chunk.own.start, len(past) + chunk.own.stop),
            )
        return self._forests[number, reach]

    def convolution(self, number: int, reach: int) -> TreeMixing:
        """The chunk after its past."""
        if (number, reach) not in self._mixings:
            chunk = self.chunks[number]
            depths = [self._depths[self.past(number, reach).tokens], self._depths[chunk.start : chunk.end]]
            self._mixings[number, reach] = TreeMixing(np.concatenate(depths), self._device)
        return self._mixings[number, reach]

    def scan(self, number: int) -> TreeMixing:
        """The chunk alone, with a stop after each token whose state a later chunk starts from."""
        if (number, None) not in self._mixings:
            chunk = self.chunks[number]
            stops = self._parents[self._chunks_of(self._parents) == number] - chunk.start
            depths = self._depths[chunk.start : chunk.end]
            self._mixings[number, None] = TreeMixing(depths, self._device, stops.tolist())
        return self._mixings[number, None]

    def depths_of(self, tokens: np.ndarray) -> list[int]:
        depths: list[int] = self._depths[tokens].tolist()
        return depths

    @cached_property
    def _parents(self) -> np.ndarray:
        """The tokens that have a child in a later chunk."""
        return np.unique(np.concatenate([self._read_by(chunk, reach=1) for chunk in self.chunks]))

    def _ends(self, most: int) -> list[int]:
        """For chunks of equal sizes, except that none ends within an image whose tokens see each other."""
        count = -(-self.length // most)
        ends = np.arange(1, count + 1) * self.length // count
        images = self._forest.image_blocks
        if images and count > 1:
            ends = images.last.cpu().numpy()[ends - 1] + 1
        distinct: list[int] = np.unique(ends).tolist()
        return distinct

    def _chunks_of(self, tokens: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, tokens, side="right") - 1

    def _path_to_its_end(self, chunk: Chunk) -> np.ndarray:
        depths = self._depths[chunk.start : chunk.end]
        path = np.empty(depths.max() + 1, np.int64)
        path[: len(chunk.path)] = chunk.path
        starts = path_starts(depths)
        for start, end in zip(starts, [*starts[1:], len(depths)], strict=True):
            path[depths[start] : depths[start] + end - start] = np.arange(start, end) + chunk.start
        return path[: depths[-1] + 1]

    def _read_by(self, chunk: Chunk, reach: int) -> np.ndarray:
        # A token that is no deeper than any before it in the chunk has its parent on the path.
        is_read = np.zeros(len(chunk.path), bool)
        for depth in np.unique(np.minimum.accumulate(self._depths[chunk.start : chunk.end])).tolist():
            is_read[max(0, depth - reach) : depth] = True
        return chunk.path[is_read]

    def _plan(self, reach: int) -> None:
        read = [self._read_by(chunk, reach) for chunk in self.chunks]
        is_left = np.zeros(self.length, bool)
        for tokens in read:
            is_left[tokens] = True
        left = [np.flatnonzero(is_left[chunk.start : chunk.end]) for chunk in self.chunks]
        for chunk, tokens, own in zip(self.chunks, read, left, strict=True):
            chunk.leaves[reach] = self._moved(own)
            sources = np.unique(self._chunks_of(tokens)).tolist()
            offered = np.concatenate([tokens[:0], *(left[source] + self._starts[source] for source in sources)])
            rows = None if len(offered) == len(tokens) else self._moved(np.searchsorted(offered, tokens))
            chunk.pasts[reach] = Past(tokens, sources, rows)

    def _moved(self, numbers: np.ndarray) -> Tensor:
        return torch.from_numpy(numbers).to(self._device, non_blocking=True)
