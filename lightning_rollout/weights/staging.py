"""Weights cross to the engine through two staging buffers: the trainer fills one while the engine empties the other.

Only the layout of a buffer and the word that it is full or empty go over the socket.
"""

import os
import socket
import struct
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from lightning_rollout.errors import EngineError
from lightning_rollout.weights.cuda_ipc import CudaMemory
from lightning_rollout.weights.filling import Bucket, Destination, align, assemble, drain, fill
from lightning_rollout.weights.shards import Shard
from lightning_rollout.weights.shared_memory import SharedMemory

BUFFERS = 2


def _memory_type(device: torch.device) -> type[CudaMemory] | type[SharedMemory]:
    return CudaMemory if device.type == "cuda" else SharedMemory


class WeightSender:
    def __init__(self, address: str, device: torch.device, buffer_bytes: int) -> None:
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(address)
            self._connection = Connection(link.detach())
        size = BUFFERS * align(buffer_bytes)
        self._memory = _memory_type(device).allocate(size, device)
        self._connection.send(size)
        self._memory.export(self._connection)

    def send(self, shards: Iterable[Shard], group: Any = None) -> None:
        """Returns when the receiver has copied every weight. `group` holds the ranks that have the other shards."""
        filled = fill(self._memory.tensor.chunk(BUFFERS), shards, group, self._memory.copy)
        full = 0
        try:
            with self._memory.filling():
                for pieces, last in filled:
                    self._memory.fence()
                    self._connection.send((pieces, last))
                    full += 1
                    # Waits until the buffer that is next has been emptied, and at the end until both have.
                    may_stay_full = 0 if last else BUFFERS - 1
                    while full > may_stay_full:
                        self._connection.recv()
                        full -= 1
        except (EOFError, ConnectionError):
            drain(filled)  # the other ranks still need this one's shards
            raise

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
        return assemble(self._buckets(), destination, self._memory.copy)

    def _buckets(self) -> Iterator[Bucket]:
        buffers = self._memory.tensor.chunk(BUFFERS)
        for turn in count():
            pieces, last = self._connection.recv()
            yield pieces, buffers[turn % BUFFERS]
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
