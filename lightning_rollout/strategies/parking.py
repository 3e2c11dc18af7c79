"""Keeps an adapter's frozen base off the GPU from before the engine takes its own copy until it has dropped that."""

import torch
from torch import Tensor, nn

from lightning_rollout.policy.adapters import adapter_configs
from lightning_rollout.policy.fingerprint import sample_of
from lightning_rollout.utils.memory import pinned_bytes, release_cached_memory


class ParkedBase:
    """The frozen weights of a module's models that have adapters. They must not be sharded.

    Unlike `Offload`, it leaves them readable, so the engine can be sent them from host memory. And since they do not
    change, they are copied there only once.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._device = device
        models = [model for model in module.children() if adapter_configs(model)]
        weights = [weight for model in models for weight in model.parameters()]
        self._weights = [weight for weight in weights if not weight.requires_grad and weight.device == device]
        self._buffers: dict[int, Tensor] = {}  # which stay pinned only while these very tensors live
        self._parked: list[nn.Parameter] = []

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self._weights)

    @torch.inference_mode(False)  # or a validation would leave weights that autograd refuses
    def move_out(self) -> None:
        for weight in self._weights:
            if weight.device == self._device and not weight.requires_grad:
                weight.data = self._copy_of(weight)
                self._parked.append(weight)
        release_cached_memory(self._device)

    @torch.inference_mode(False)
    def move_back(self) -> None:
        while self._parked:
            weight = self._parked[-1]
            weight.data = weight.data.to(self._device, non_blocking=True)
            self._parked.pop()

    def _copy_of(self, weight: nn.Parameter) -> Tensor:
        """A few values tell whether a callback has changed it after all, as merging the adapter would."""
        is_new = id(weight) not in self._buffers
        if is_new:
            self._buffers[id(weight)] = pinned_bytes(weight.nbytes)
        copy = self._buffers[id(weight)].view(weight.dtype).view(weight.shape)
        if is_new or not torch.equal(sample_of(copy), sample_of(weight)):
            copy.copy_(weight.data)
        return copy
