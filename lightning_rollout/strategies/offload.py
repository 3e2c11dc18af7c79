"""Keeps the trainer's tensors in host memory while the engine needs the device."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from lightning_rollout.patches.deepspeed import fp32_partitions, is_partitioned, partition
from lightning_rollout.utils.memory import pinned_bytes, release_cached_memory


def local(tensor: Any) -> Tensor:
    """What this rank holds of it."""
    if isinstance(tensor, DTensor):
        return tensor.to_local()
    return partition(tensor) if is_partitioned(tensor) else tensor


def optimized(optimizer: Any) -> list[Tensor]:
    """The tensors that it steps. ZeRO-3 keeps its fp32 partitions out of the groups between steps."""
    partitions = fp32_partitions(optimizer)
    if partitions is not None:
        return partitions
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizer_tensors(trainer: Trainer) -> Iterator[Tensor]:
    for optimizer in trainer.optimizers:
        for state in optimizer.state.values():
            yield from (value for value in state.values() if torch.is_tensor(value) and value.ndim)


def weight_tensors(trainer: Trainer) -> Iterator[Tensor]:
    yield from trainer.lightning_module.parameters()
    for optimizer in trainer.optimizers:
        yield from optimized(optimizer)


def gradient_tensors(trainer: Trainer) -> Iterator[Tensor]:
    return (weight.grad for weight in weight_tensors(trainer) if weight.grad is not None)


class Offload:
    """Frees the storage under the tensors, and later refills it. So every view of it, in any strategy, stays valid."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._away: list[tuple[UntypedStorage, Tensor]] = []
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size, since pinning is slow

    def move_out(self, tensors: Iterable[Tensor]) -> None:
        storages = [local(tensor).untyped_storage() for tensor in tensors]
        distinct = {storage.data_ptr(): storage for storage in storages}
        for storage in distinct.values():
            if storage.device == self._device and storage.nbytes() and storage.resizable():
                copy = self._host_buffer(storage.nbytes())
                copy.untyped_storage().copy_(storage)
                storage.resize_(0)
                self._away.append((storage, copy))
        release_cached_memory(self._device)

    def move_back(self) -> None:
        while self._away:
            storage, copy = self._away[-1]
            storage.resize_(len(copy))
            storage.copy_(copy.untyped_storage())
            self._away.pop()
            if self._device.type == "cuda":
                self._spare[len(copy)].append(copy)

    def _host_buffer(self, size: int) -> Tensor:
        if self._device.type != "cuda":
            return torch.empty(size, dtype=torch.uint8)
        return self._spare[size].pop() if self._spare[size] else pinned_bytes(size)
