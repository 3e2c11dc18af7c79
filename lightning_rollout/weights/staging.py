"""Weights cross to the engine through two staging buffers: the trainer fills one while the engine empties the other.

Only the layout of a buffer and the word that it is full or empty go over the socket.
"""

import os
import socket
import struct
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rollout.errors import EngineError
from lightning_rollout.weights.cuda_ipc import CudaMemory
from lightning_rollout.weights.shared_memory import SharedMemory

ALIGNMENT = 256
BUFFERS = 2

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


def _align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _memory_type(device: torch.device) -> type[CudaMemory] | type[SharedMemory]:
    return CudaMemory if device.type == "cuda" else SharedMemory


class WeightSender:
    def __init__(self, address: str, device: torch.device, buffer_bytes: int) -> None:
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(address)
            self._connection = Connection(link.detach())
        size = BUFFERS * _align(buffer_bytes)
        self._memory = _memory_type(device).allocate(size, device)
        self._connection.send(size)
        self._memory.export(self._connection)

    @torch.no_grad()
    def send(self, weights: Iterable[tuple[str, Tensor, torch.dtype]]) -> None:
        """Sends each named tensor, cast to its dtype on the way. Returns when the receiver has copied them all."""
        buffers = self._memory.tensor.chunk(BUFFERS)
        pieces: list[Piece] = []
        sent = offset = 0
        for name, tensor, dtype in weights:
            flat, start = tensor.reshape(-1), 0
            while True:
                if offset == len(buffers[0]):
                    self._hand_over(pieces, last=False)
                    pieces, offset, sent = [], 0, sent + 1
                    if sent >= BUFFERS:
                        self._connection.recv()  # the buffer that is next has been emptied
                stop = min(len(flat), start + (len(buffers[0]) - offset) // dtype.itemsize)
                piece = Piece(name, tensor.shape, dtype, start, stop, offset)
                pieces.append(piece)
                staged = piece.view(buffers[sent % BUFFERS])
                self._memory.copy(staged, flat[start:stop])
                offset, start = offset + _align(staged.nbytes), stop
                if stop == len(flat):
                    break
        self._hand_over(pieces, last=True)
        for _ in range(min(sent + 1, BUFFERS)):
            self._connection.recv()

    def _hand_over(self, pieces: list[Piece], last: bool) -> None:
        self._memory.fence()
        self._connection.send((pieces, last))

    def close(self) -> None:
        self._connection.close()
        self._memory.close()


class WeightReceiver:
    """Listens from the start, so that a sender can connect before `accept` is called."""

    def __init__(self, device: torch.device) -> None:
        self.address = f"\0lightning-rollout-{uuid.uuid4().hex}"
        self._device = device
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.address)
        self._listener.listen()

    def accept(self) -> None:
        with self._listener, self._listener.accept()[0] as link:
            _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user != os.geteuid():
                raise EngineError(f"A process of user {user} connected in place of the trainer.")
            self._connection = Connection(link.detach())
        size = self._connection.recv()
        self._memory = _memory_type(self._device).open(self._connection, size, self._device)

    def receive(self, destination: Destination) -> Iterator[tuple[str, Tensor]]:
        """Copies each weight into the contiguous tensor that `destination` gives, and yields it when whole."""
        buffers = self._memory.tensor.chunk(BUFFERS)
        for turn in count():
            pieces, last = self._connection.recv()
            for piece in pieces:
                if piece.start == 0:
                    target = destination(piece.name, piece.shape, piece.dtype)
                self._memory.copy(
                    target.detach().view(-1)[piece.start : piece.stop], piece.view(buffers[turn % BUFFERS])
                )
                if piece.stop == target.numel():
                    yield piece.name, target
            self._memory.fence()
            self._connection.send(None)
            if last:
                return

    @contextmanager
    def hanging_up_on_error(self) -> Iterator[None]:
        """After a failed load the sender would otherwise wait for its buffer for ever."""
        try:
            yield
        except BaseException:
            self._connection.close()
            raise
