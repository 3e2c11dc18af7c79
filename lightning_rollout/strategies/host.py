"""The Trainer, as an engine's placement sees it."""

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rollout.engines.protocols import Host
from lightning_rollout.strategies.compact_adamw import CompactAdamW, compact_bytes
from lightning_rollout.strategies.kinds import engine_dtype, uses_deepspeed, world
from lightning_rollout.strategies.offload import (
    Offload,
    gradient_tensors,
    local,
    optimized,
    optimizer_tensors,
    weight_tensors,
)
from lightning_rollout.strategies.signals import stop_if_terminated
from lightning_rollout.utils.memory import free_bytes, release_cached_memory

_SLACK = 1 << 30  # for a reloading layer, and an engine's memory that no sleep frees


class TrainerHost(Host):
    """All ranks make it together. `offload` is the callback's: None, "optimizer" or "all"."""

    def __init__(self, trainer: Trainer, model: nn.Module, offload: str | None) -> None:
        self.model = model
        self.ranks = world(trainer)
        self.device = trainer.strategy.root_device
        self.dtype = engine_dtype(trainer)
        self._trainer = trainer
        self._offload = offload
        self._away = Offload(self.device)

    @property
    def version(self) -> int:
        return self._trainer.global_step

    def make_room_to_start(self) -> int:
        release_cached_memory(self.device)
        self._move_optimizer_out()
        self.make_room_to_generate()
        self._away.move_out(gradient_tensors(self._trainer))
        # What appears at the first step must not take memory that the engine wakes into.
        optimizer_bytes = 0 if self._offload else optimizer_bytes_to_come(self._trainer)
        return optimizer_bytes + _deepspeed_gradient_bytes(self._trainer)

    def make_room_to_wake(self, needed_bytes: int) -> None:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            release_cached_memory(self.device)
        self._move_optimizer_out()
        # Gradients are alive in a validation between accumulated batches, and under manual optimization.
        if on_gpu and free_bytes(self.device) < needed_bytes + _SLACK:
            self._away.move_out(gradient_tensors(self._trainer))

    def make_room_to_generate(self) -> None:
        if self._offload == "all":
            self._away.move_out(weight_tensors(self._trainer))

    def move_back(self) -> None:
        self._away.move_back()

    def stop_if_terminated(self) -> None:
        stop_if_terminated(self._trainer)

    def info(self, line: str) -> None:
        rank_zero_info(line)

    def warn(self, line: str) -> None:
        rank_zero_warn(line)

    def _move_optimizer_out(self) -> None:
        if self._offload:
            self._away.move_out(optimizer_tensors(self._trainer))


def optimizer_bytes_to_come(trainer: Trainer) -> int:
    """Adam's two moments appear at the first step."""
    return sum(
        _state_bytes(optimizer, local(parameter))
        for optimizer in trainer.optimizers
        for parameter in optimized(optimizer)
        if parameter.requires_grad
        and parameter.device == trainer.strategy.root_device
        and not optimizer.state.get(parameter)
    )


def _state_bytes(optimizer: Optimizer, weight: Tensor) -> int:
    if isinstance(optimizer, CompactAdamW):
        return compact_bytes(weight.shape, weight.dtype)
    return 2 * weight.nbytes


def _deepspeed_gradient_bytes(trainer: Trainer) -> int:
    """Between accumulated batches it holds them itself, where they cannot be moved out."""
    if not uses_deepspeed(trainer) or trainer.accumulate_grad_batches == 1:
        return 0
    return sum(local(weight).nbytes for weight in trainer.lightning_module.parameters() if weight.requires_grad)
