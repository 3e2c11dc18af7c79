"""Keeps what a pass saves for its backward pass in pinned host memory.

The copies run on a stream of their own. A layer's tensors leave while the next layer computes, and come back while the
backward pass is in the layer above.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_rollout.utils.memory import pinned_bytes

PAGE_BYTES = 64 << 20


class _Host:
    """Pinning is slow, so pages are used again. All copies are on one stream, which orders the uses of a page."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.free_pages: list[Tensor] = []
        self.pages = 0

    def take_page(self) -> Tensor:
        if self.free_pages:
            return self.free_pages.pop()
        self.pages += 1
        return pinned_bytes(PAGE_BYTES)


@cache
def _host(device: torch.device) -> _Host:
    return _Host(device)


def stashed_bytes(device: torch.device) -> int:
    """The host memory that has been pinned for activations."""
    return _host(device).pages * PAGE_BYTES


class _Saved:
    """One tensor, however many chunks read it. It is back on the GPU from `fetch` until autograd drops it."""

    def __init__(self, tensor: Tensor, pieces: list[Tensor], shelf: "_Shelf") -> None:
        self.shelf = shelf
        self.returned: Tensor | None = None
        self._shape = tensor.shape
        self._dtype = tensor.dtype
        self._device = tensor.device
        self._pieces = pieces

    def allocate(self, stream: Any) -> None:
        self.returned = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        self.returned.record_stream(stream)  # in case it is dropped before its copy has ended

    def fetch(self) -> None:
        assert self.returned is not None
        for piece, target in _paired(self._pieces, self.returned):
            target.copy_(piece, non_blocking=True)


def _paired(pieces: list[Tensor], tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    parts = tensor.view(-1).view(torch.uint8).split([len(piece) for piece in pieces])
    return zip(pieces, parts, strict=True)


class _Shelf:
    """One layer's tensors. Its pages are free again once autograd has dropped them all."""

    def __init__(self, host: _Host, below: "_Shelf | None") -> None:
        self._host = host
        self._below = below
        self._pages: list[Tensor] = []
        self._room = torch.empty(0, dtype=torch.uint8)  # the rest of the last page
        self._saved: weakref.WeakValueDictionary[int, _Saved] = weakref.WeakValueDictionary()
        self._leaving: list[Tensor] = []  # alive until they have been copied, so also their ids are distinct
        self._copied: Any = None
        self._fetched: Any = None
        weakref.finalize(self, host.free_pages.extend, self._pages)

    def pack(self, tensor: Tensor) -> _Saved | Tensor:
        if not tensor.is_cuda or not tensor.numel():
            return tensor.detach()
        saved = self._saved.get(id(tensor))
        if saved is None:
            pieces = self._take(tensor.nbytes)
            source = tensor.detach().contiguous()
            self._leaving += [tensor, source]
            with self._copying():
                for piece, part in _paired(pieces, source):
                    piece.copy_(part, non_blocking=True)
            self._copied = self._host.stream.record_event()
            saved = _Saved(tensor, pieces, self)
            self._saved[id(tensor)] = saved
        return saved

    def let_go(self) -> None:
        """Later kernels wait for the copies, so they may have the tensors' memory."""
        if self._copied is not None:
            torch.cuda.current_stream().wait_event(self._copied)
        self._leaving.clear()

    def bring_back(self) -> None:
        """Starts on the layer below too."""
        self._start_fetching()
        if self._below is not None:
            self._below._start_fetching()  # noqa: SLF001
        torch.cuda.current_stream().wait_event(self._fetched)

    def _start_fetching(self) -> None:
        if self._fetched is not None:
            return
        tensors = list(self._saved.values())
        for saved in tensors:
            saved.allocate(self._host.stream)
        with self._copying():
            for saved in tensors:
                saved.fetch()
        self._fetched = self._host.stream.record_event()

    @contextmanager
    def _copying(self) -> Iterator[None]:
        """After the kernels that wrote the tensors, or last used their memory."""
        self._host.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._host.stream):
            yield

    def _take(self, size: int) -> list[Tensor]:
        pieces = []
        while size:
            if not len(self._room):
                self._room = self._host.take_page()
                self._pages.append(self._room)
            pieces.append(self._room[:size])
            self._room = self._room[size:]
            size -= len(pieces[-1])
        return pieces


def _unpack(packed: _Saved | Tensor) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    packed.shelf.bring_back()
    assert packed.returned is not None
    return packed.returned


class Stash:
    """For one pass on a GPU. Close it when the forward pass has ended."""

    def __init__(self, device: torch.device) -> None:
        self._host = _host(device)
        self._latest: _Shelf | None = None

    @contextmanager
    def for_a_layer(self) -> Iterator[None]:
        shelf = _Shelf(self._host, self._latest)
        try:
            with torch.autograd.graph.saved_tensors_hooks(shelf.pack, _unpack):
                yield
        finally:
            self.close()
            self._latest = shelf

    def close(self) -> None:
        if self._latest is not None:
            self._latest.let_go()
        self._latest = None
