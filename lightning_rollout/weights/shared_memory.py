"""Memory that two processes map on a CPU. It has no name, so nothing is left in /dev/shm."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

import torch
from torch import Tensor

_MFD_CLOEXEC = 1


class SharedMemory:
    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self.tensor: Tensor = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)

    @classmethod
    def allocate(cls, size: int, device: torch.device) -> "SharedMemory":
        # Not `os.memfd_create`, which conda's builds of Python lack.
        descriptor = ctypes.CDLL(None).memfd_create(b"lightning-rollout-staging", _MFD_CLOEXEC)
        os.ftruncate(descriptor, size)
        return cls(descriptor, size)

    def export(self, connection: Connection) -> None:
        send_handle(connection, self._descriptor, None)

    @classmethod
    def open(cls, connection: Connection, size: int, device: torch.device) -> "SharedMemory":
        return cls(recv_handle(connection), size)

    @contextmanager
    def filling(self) -> Iterator[None]:
        """On one thread. Two processes that each spin up every core at once copy ten times more slowly."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def copy(self, target: Tensor, source: Tensor) -> None:
        if target.dtype == source.dtype and source.device.type == "cpu" and source.is_contiguous():
            ctypes.memmove(target.data_ptr(), source.data_ptr(), min(target.nbytes, source.nbytes))
        else:
            target.copy_(source)

    def fence(self) -> None:
        """CPU copies are complete when they return."""

    def close(self) -> None:
        del self.tensor
        os.close(self._descriptor)
