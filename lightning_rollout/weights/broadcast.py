"""Weights go from the first trainer rank to engines on other devices, a bucket at a time: by NCCL, or gloo on a CPU.

The group is apart from the trainer's and the engines' own. Each bucket is a header, its layout as JSON, and its bytes.
"""

import json
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from lightning_rollout.patches.torch import gloo_group
from lightning_rollout.utils.environ import temporary_environ
from lightning_rollout.weights.filling import Bucket, Buckets, Destination, Piece, assemble


def address_towards(host: str) -> str:
    """This machine's, on the way there. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((host, 1))
        return str(route.getsockname()[0])


class Channel:
    """One member's end. The sender is rank 0. All must be made at the same time."""

    def __init__(self, store: Any, rank: int, size: int, seconds: float, device: torch.device) -> None:
        self._device = device
        self._timeout = timedelta(seconds=seconds)
        self._store: Any = store
        library: Any = distributed
        if device.type == "cuda":
            # By default, NCCL's watchdog ends the whole process when a member dies.
            with temporary_environ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}):
                self._group = library.ProcessGroupNCCL(store, rank, size, self._timeout)
        else:  # on the network of the meeting point, and not on whichever the machine's name stands for
            self._group = gloo_group(store, rank, size, address_towards(store.host), self._timeout)

    @staticmethod
    def meeting_point(host: str, seconds: float) -> Any:
        """The sender's store, which listens on that address alone."""
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        return distributed.TCPStore(
            host,
            port,
            is_master=True,
            timeout=timedelta(seconds=seconds),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    @classmethod
    def join(cls, host: str, port: int, rank: int, size: int, seconds: float, device: torch.device) -> "Channel":
        store = distributed.TCPStore(host, port, timeout=timedelta(seconds=seconds))
        return cls(store, rank, size, seconds, device)

    def send(self, buckets: Buckets) -> None:
        for pieces, data in buckets:
            layout = _encode(pieces)
            for tensor in (torch.tensor([len(layout), len(data)]), layout, data):
                self._broadcast(tensor.to(self._device))
        self._broadcast(torch.zeros(2, dtype=torch.int64, device=self._device))

    def receive(self, destination: Destination) -> Iterator[tuple[str, Tensor]]:
        return assemble(self._buckets(), destination)

    @contextmanager
    def hanging_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """The others' broadcasts then fail, rather than wait."""
        if self._group is not None and self._device.type == "cuda":
            self._group.abort()
        self._group = None
        self._store = None

    def _buckets(self) -> Iterator[Bucket]:
        while True:
            layout_bytes, data_bytes = self._receive(2, torch.int64).tolist()
            if not layout_bytes:
                return
            layout = self._receive(layout_bytes, torch.uint8)
            data = self._receive(data_bytes, torch.uint8)
            yield _decode(layout), data

    def _receive(self, length: int, dtype: torch.dtype) -> Tensor:
        return self._broadcast(torch.empty(length, dtype=dtype, device=self._device))

    def _broadcast(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            self._group.broadcast(tensor, 0).wait(self._timeout)
        return tensor


def _encode(pieces: Iterable[Piece]) -> Tensor:
    plain = [(name, shape, str(dtype).removeprefix("torch."), *place) for name, shape, dtype, *place in pieces]
    return torch.frombuffer(bytearray(json.dumps(plain).encode()), dtype=torch.uint8)


def _decode(layout: Tensor) -> list[Piece]:
    plain = json.loads(layout.cpu().numpy().tobytes())
    return [Piece(name, torch.Size(shape), getattr(torch, dtype), *place) for name, shape, dtype, *place in plain]
