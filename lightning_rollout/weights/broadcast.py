"""Weights go from the first trainer rank to engines on other devices, a bucket at a time: by NCCL, or gloo on a CPU.

The group is apart from the trainer's and the engines' own. Each bucket is a header, its layout as JSON, and its bytes.
"""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
from torch import Tensor, distributed

from lightning_rollout.weights.filling import Bucket, Buckets, Destination, Piece, assemble


def address_towards(host: str) -> str:
    """This machine's, on the way there. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((host, 1))
        return str(route.getsockname()[0])


class Channel:
    """One member's end. The sender is rank 0. All must be made at the same time."""

    def __init__(self, store: Any, rank: int, size: int, seconds: float, device: torch.device) -> None:
        self._device, self._timeout = device, timedelta(seconds=seconds)
        self._store: Any = store
        library: Any = distributed
        if device.type == "cuda":
            # By default, NCCL's watchdog ends the whole process when a member dies.
            with mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
                self._group = library.ProcessGroupNCCL(store, rank, size, self._timeout)
        else:  # on the network of the meeting point, and not on whichever the machine's name stands for
            options = library.ProcessGroupGloo._Options()
            options._devices = [library.ProcessGroupGloo.create_device(hostname=address_towards(store.host))]
            options._timeout = self._timeout
            self._group = library.ProcessGroupGloo(store, rank, size, options)

    @staticmethod
    def meeting_point(host: str, seconds: float) -> Any:
        """The sender's store, which listens on that address alone."""
        listener = socket.create_server((host, 0))
        options = {"timeout": timedelta(seconds=seconds), "wait_for_workers": False, "is_master": True}
        return distributed.TCPStore(host, listener.getsockname()[1], master_listen_fd=listener.detach(), **options)  # type: ignore[arg-type]

    @classmethod
    def join(cls, host: str, port: int, rank: int, size: int, seconds: float, device: torch.device) -> "Channel":
        return cls(distributed.TCPStore(host, port, timeout=timedelta(seconds=seconds)), rank, size, seconds, device)

    def send(self, buckets: Buckets) -> None:
        for pieces, data in buckets:
            plain = [piece._replace(dtype=str(piece.dtype).removeprefix("torch.")) for piece in pieces]  # type: ignore[arg-type]
            layout = torch.frombuffer(bytearray(json.dumps(plain).encode()), dtype=torch.uint8)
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
        self._group = self._store = None

    def _buckets(self) -> Iterator[Bucket]:
        while (sizes := self._broadcast(torch.empty(2, dtype=torch.int64, device=self._device)).tolist())[0]:
            layout, data = (
                self._broadcast(torch.empty(size, dtype=torch.uint8, device=self._device)) for size in sizes
            )
            plain = json.loads(layout.cpu().numpy().tobytes())
            yield (
                [Piece(name, torch.Size(shape), getattr(torch, kind), *rest) for name, shape, kind, *rest in plain],
                data,
            )

    def _broadcast(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            self._group.broadcast(tensor, 0).wait(self._timeout)
        return tensor
