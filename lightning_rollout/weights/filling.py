"""Lays weights out in buffers of a fixed size, and gathers a split model one buffer at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from lightning_rollout.weights.shards import Shard

ALIGNMENT = 256

Destination = Callable[[str, torch.Size, torch.dtype], Tensor]


class Piece(NamedTuple):
    """Elements `start` to `stop` of a flattened tensor, at a byte offset in a buffer."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    start: int
    stop: int
    offset: int

    def view(self, buffer: Tensor) -> Tensor:
        return buffer[self.offset : self.offset + (self.stop - self.start) * self.dtype.itemsize].view(self.dtype)

    def of(self, whole: Tensor) -> Tensor:
        return whole.detach().view(-1)[self.start : self.stop]


Bucket = tuple[list[Piece], Tensor]  # and the bytes that they are in


def align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def drain(items: Iterable[object]) -> None:
    """Runs a lazy transfer to its end, for the sake of whoever takes part in it."""
    for _ in items:
        pass


def fill(
    buffers: Sequence[Tensor],
    shards: Iterable[Shard],
    group: Any,
    copy: Callable[[Tensor, Tensor], object] = Tensor.copy_,
) -> Iterator[tuple[list[Piece], bool]]:
    """Fills the byte buffers in turn. Yields what each holds, and whether it is the last.

    Each rank of `group` casts its own elements into their places and leaves zeros elsewhere. Summed as integers, the
    ranks' buffers then give every bit of the whole, in one collective and with no temporary.
    """
    shared = group is not None and group.size() > 1
    turns = cycle(buffers)
    size = len(buffers[0])

    def begin() -> Tensor:
        return next(turns).zero_() if shared else next(turns)

    def complete(used: Tensor) -> None:
        if shared:
            distributed.all_reduce(used.view(torch.int32), group=group)

    pieces: list[Piece] = []
    buffer = begin()
    offset = 0
    for name, shape, dtype, values, first in shards:
        start = 0
        while True:
            if offset == size:
                complete(buffer)
                yield pieces, False
                buffer = begin()
                pieces = []
                offset = 0
            stop = min(shape.numel(), start + (size - offset) // dtype.itemsize)
            piece = Piece(name, shape, dtype, start, stop, offset)
            pieces.append(piece)
            # This rank holds the elements from `first` on, and so those from `low` to `high` of the piece.
            low = max(start, first)
            high = min(stop, first + len(values))
            if low < high:
                copy(piece.view(buffer)[low - start : high - start], values[low - first : high - first])
            offset += align((stop - start) * dtype.itemsize)
            start = stop
            if stop == shape.numel():
                break
    complete(buffer[:offset])
    yield pieces, True


class Buckets:
    """Weights through one buffer, once. `contents` names the model's, with their shapes and types."""

    def __init__(self, buffer: Tensor, shards: Iterable[Shard], group: Any, contents: Sequence[Any] = ()) -> None:
        self.contents = contents
        self._buffer = buffer
        self._filled = fill([buffer], shards, group)

    def __iter__(self) -> Iterator[Bucket]:
        return self

    def __next__(self) -> Bucket:
        pieces, _ = next(self._filled)
        if not pieces:
            return pieces, self._buffer[:0]
        last = pieces[-1]
        return pieces, self._buffer[: last.offset + last.view(self._buffer).nbytes]

    def whole_weights(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Each in a new tensor."""
        return assemble(self, lambda _, shape, dtype: torch.empty(shape, dtype=dtype, device=device))


def assemble(
    buckets: Iterable[Bucket], destination: Destination, copy: Callable[[Tensor, Tensor], object] = Tensor.copy_
) -> Iterator[tuple[str, Tensor]]:
    """Copies each weight into the contiguous tensor that `destination` gives, and yields it when whole."""
    for pieces, buffer in buckets:
        for piece in pieces:
            if piece.start == 0:
                target = destination(piece.name, piece.shape, piece.dtype)
            copy(piece.of(target), piece.view(buffer))
            if piece.stop == target.numel():
                yield piece.name, target
