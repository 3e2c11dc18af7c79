"""The trainer's end of vLLM's own NCCL weight transfer, which stock servers take."""

from typing import Any

import torch
from vllm.distributed.weight_transfer.nccl_common import trainer_init

from lightning_rollout.weights.filling import Buckets, assemble


class NcclSender:
    """Rank 0 of a group that the servers' workers join at the same time."""

    def __init__(self, meeting: dict[str, Any], device: torch.device) -> None:
        self._device = device
        with torch.cuda.device(device):
            self._group = trainer_init(meeting)

    def send(self, buckets: Buckets) -> None:
        """Each whole tensor is one broadcast, as servers expect with `packed` off."""
        stream = torch.cuda.current_stream(self._device)
        for _, tensor in assemble(buckets, self._empty):
            self._group.broadcast(tensor, src=0, stream=stream)
        stream.synchronize()

    def _empty(self, name: str, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def close(self) -> None:
        self._group.destroy()
