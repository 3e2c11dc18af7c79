"""The trainer's end of vLLM's own NCCL weight transfer, which stock servers take."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.distributed.weight_transfer.nccl_common import trainer_init


class NcclSender:
    """Rank 0 of a group that the servers' workers join at the same time."""

    def __init__(self, meeting: dict[str, Any], device: torch.device) -> None:
        self._device = device
        with torch.cuda.device(device):
            self._group = trainer_init(meeting)

    def send(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Each whole tensor is one broadcast, as servers expect with `packed` off."""
        stream = torch.cuda.current_stream(self._device)
        for _, tensor in weights:
            self._group.broadcast(tensor.contiguous(), src=0, stream=stream)
        stream.synchronize()

    def close(self) -> None:
        self._group.destroy()
