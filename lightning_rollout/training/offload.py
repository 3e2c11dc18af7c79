"""Keeps the trainer's tensors in host memory while the engine needs the device."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from lightning_rollout.memory import release_cached_memory


def local(tensor: Any) -> Tensor:
    """What this rank holds of it."""
    return tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)


def optimized(optimizer: Any) -> list[Tensor]:
    """The tensors that it steps. ZeRO-3 keeps its fp32 partitions out of the groups between steps."""
    in_groups = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return getattr(optimizer, "fp32_partitioned_groups_flat", in_groups)


def optimizer_tensors(trainer: Trainer) -> Iterator[Tensor]:
    for optimizer in trainer.optimizers:
        for state in optimizer.state.values():
            yield from (value for value in state.values() if torch.is_tensor(value) and value.ndim)


def weight_tensors(trainer: Trainer) -> Iterator[Tensor]:
    yield from trainer.lightning_module.parameters()
    for optimizer in trainer.optimizers:
        yield from optimized(optimizer)


class Offload:
    """Frees the storage under the tensors, and later refills it. So every view of it, in any strategy, stays valid."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._away: list[tuple[UntypedStorage, Tensor]] = []

    def move_out(self, tensors: Iterable[Tensor]) -> None:
        on_gpu = self._device.type == "cuda"
        storages = {storage.data_ptr(): storage for storage in (local(tensor).untyped_storage() for tensor in tensors)}
        for storage in storages.values():
            if storage.device == self._device and storage.nbytes() and storage.resizable():
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=on_gpu)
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
