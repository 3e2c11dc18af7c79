"""The part of each weight that this rank holds. Under FSDP, FSDP2 and ZeRO-3 alike it is one run of the flat tensor."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from lightning_rollout.errors import InputError
from lightning_rollout.patches import deepspeed
from lightning_rollout.patches.torch import fsdp_parameters, fsdp_splits


class Shard(NamedTuple):
    name: str
    shape: torch.Size  # of the whole weight
    dtype: torch.dtype  # to send it in
    values: Tensor  # flat, and perhaps empty
    start: int = 0  # where `values` begins in the flat whole

    @classmethod
    def whole(cls, name: str, tensor: Tensor, dtype: torch.dtype) -> "Shard":
        return cls(name, tensor.shape, dtype, tensor.detach().reshape(-1))


class Layout:
    """How a model is split. Each element belongs to exactly one rank of `group`, which is None if nothing is split."""

    def __init__(self, model: nn.Module) -> None:
        self.group: Any = None
        self._in_flat_parameters: dict[int, tuple[torch.Size, int]] = {}
        if distributed.is_initialized():  # or nothing can be split, and a sync need not walk the model for it
            self._find_shards(model)
        self._rank: int = 0 if self.group is None else self.group.rank()
        self._ranks: int = 1 if self.group is None else self.group.size()

    def _find_shards(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # after a pass without gradients, the root still shows its gathered copies
            elif isinstance(module, FullyShardedDataParallel):
                if fsdp_splits(module):
                    self.group = module.process_group
                for parameter, shape, start in fsdp_parameters(module):
                    self._in_flat_parameters[id(parameter)] = (shape, start)
        for parameter in model.parameters():
            if isinstance(parameter, DTensor):
                self.group = parameter.device_mesh.get_group(parameter.device_mesh.ndim - 1)
            elif deepspeed.is_partitioned(parameter):
                self.group = deepspeed.partition_group(parameter)
            if self.group is not None:
                break

    def shape(self, tensor: Tensor) -> torch.Size:
        """Of the whole weight."""
        if id(tensor) in self._in_flat_parameters:
            return self._in_flat_parameters[id(tensor)][0]
        return deepspeed.whole_shape(tensor) if deepspeed.is_partitioned(tensor) else tensor.shape

    def shard(self, name: str, tensor: Any, dtype: torch.dtype) -> Shard:
        shape = self.shape(tensor)
        start = 0
        if isinstance(tensor, DTensor):
            *outer, inner = tensor.placements
            if not inner.is_shard(0) or not all(placement.is_replicate() for placement in outer):
                raise InputError(f"{name} is split as {tensor.placements}. Only FSDP's split by rows is supported.")
            rows_for_each = math.ceil(shape[0] / self._ranks)
            start = self._rank * rows_for_each * shape[1:].numel()
            values = tensor.to_local()
        elif deepspeed.is_partitioned(tensor):
            start = self._rank * deepspeed.partition_length(tensor)
            values = deepspeed.partition(tensor)[: max(0, shape.numel() - start)]  # without the padding
        elif id(tensor) in self._in_flat_parameters:
            _, start = self._in_flat_parameters[id(tensor)]
            values = tensor
        else:  # all ranks have all of it
            values = tensor.reshape(-1)[:0] if self._rank else tensor
        return Shard(name, shape, dtype, values.detach().reshape(-1), start)

    def gather(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The whole of a small weight, in fp32."""
        shard = self.shard("A weight", tensor, torch.float32)
        if self._ranks == 1:
            return shard.values.view(shard.shape).to(device, torch.float32)
        whole = torch.zeros(shard.shape.numel(), dtype=torch.float32, device=device)
        whole[shard.start :][: len(shard.values)] = shard.values
        distributed.all_reduce(whole, group=self.group)
        return whole.view(shard.shape)
