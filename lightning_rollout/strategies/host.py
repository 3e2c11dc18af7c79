"""The Trainer, as an engine's placement sees it."""

from collections.abc import Iterable
from typing import NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rollout.engines.protocols import Host
from lightning_rollout.strategies.compact_adamw import CompactAdamW, compact_bytes
from lightning_rollout.strategies.kinds import engine_dtype, shards_weights, uses_deepspeed, world
from lightning_rollout.strategies.offload import (
    Offload,
    gradient_tensors,
    local,
    optimized,
    optimizer_tensors,
    weight_tensors,
)
from lightning_rollout.strategies.parking import ParkedBase
from lightning_rollout.strategies.signals import stop_if_terminated
from lightning_rollout.utils.memory import free_bytes, gibibytes, release_cached_memory
from lightning_rollout.weights.export import Export

_SLACK = 1 << 30  # for a reloading layer, and an engine's memory that no sleep frees
_BESIDE_THE_CACHE = 5 << 30  # about what an engine needs for its context, its workspace and a margin


class EngineDemand(NamedTuple):
    devices: int  # of one engine
    sequences: int  # at once
    sequence_bytes: float  # in the KV cache on each device, for the longest


class TrainerHost(Host):
    """All ranks make it together. `offload` is the callback's: "auto", None, "optimizer" or "all"."""

    def __init__(self, trainer: Trainer, model: nn.Module, offload: str | None, engine: EngineDemand) -> None:
        self.model = model
        self.ranks = world(trainer)
        self.device = trainer.strategy.root_device
        self.dtype = engine_dtype(trainer)
        self._trainer = trainer
        self._offload = offload
        self._engine = engine
        self._away = Offload(self.device)
        self._base: ParkedBase | None = None  # if it leaves the device to the engine

    @property
    def version(self) -> int:
        return self._trainer.global_step

    def make_room_to_start(self) -> int:
        release_cached_memory(self.device)
        if self._base is None:
            self._choose_what_leaves()
        self._park_base()
        self._move_optimizer_out()
        self.make_room_to_generate()
        self._away.move_out(gradient_tensors(self._trainer))
        # What appears at the first step must not take memory that the engine wakes into.
        optimizer_bytes = 0 if self._offload else optimizer_bytes_to_come(self._trainer)
        return optimizer_bytes + _deepspeed_gradient_bytes(self._trainer)

    def make_room_to_wake(self, needed_bytes: int) -> None:
        on_gpu = self.device.type == "cuda"
        self._park_base()
        if on_gpu:
            release_cached_memory(self.device)
        self._move_optimizer_out()
        # Gradients are alive in a validation between accumulated batches, and under manual optimization.
        if on_gpu and free_bytes(self.device) < needed_bytes + _SLACK:
            self._away.move_out(gradient_tensors(self._trainer))

    def make_room_to_generate(self) -> None:
        if self._offload == "all":
            self._away.move_out(weight_tensors(self._trainer))
        if self._base:  # which has just passed through the GPU, on its way to the engine
            release_cached_memory(self.device)

    def move_back(self) -> None:
        self._away.move_back()
        if self._base:
            self._base.move_back()

    def stop_if_terminated(self) -> None:
        stop_if_terminated(self._trainer)

    def info(self, line: str) -> None:
        rank_zero_info(line)

    def warn(self, line: str) -> None:
        rank_zero_warn(line)

    def _choose_what_leaves(self) -> None:
        """Under "auto", a part leaves if the engine's KV cache is short of room, and that more than doubles it.

        It also leaves if the cache cannot hold the longest sequence.
        """
        is_auto = self._offload == "auto"
        if is_auto:
            self._offload = None
        if self.device.type != "cuda":
            return
        trainer = self._trainer
        base = ParkedBase(trainer.lightning_module, self.device)
        base_bytes = 0 if shards_weights(trainer) else base.nbytes
        if base_bytes and self._offload == "all":
            self._base = base
        if not is_auto:
            return
        engine_bytes = Export(self.model, self.device).size(self.dtype) / self._engine.devices
        to_come = optimizer_bytes_to_come(trainer)
        room = free_bytes(self.device) - to_come - engine_bytes - _BESIDE_THE_CACHE
        needed = self._engine.sequence_bytes
        wanted = self._engine.sequences * needed
        state_bytes = to_come + self._bytes_here(optimizer_tensors(trainer))
        leaving = {}
        if base_bytes and room < max(needed, min(wanted, base_bytes)):
            self._base = base
            leaving["the frozen base"] = base_bytes
            room += base_bytes
        if state_bytes and room < max(needed, min(wanted, state_bytes)):
            self._offload = "optimizer"
            leaving["the optimizer's state"] = state_bytes
            room += state_bytes
        if room < needed:  # a last resort, since a reward may use them
            self._offload = "all"
            rest = self._bytes_here(trainer.lightning_module.parameters()) - base_bytes
            leaving["the adapter" if base_bytes else "the weights"] = rest
        if leaving:
            parts = " and ".join(f"{name} ({gibibytes(size)})" for name, size in leaving.items())
            self.info(f"While the engine is awake, host memory holds {parts} (`offload`).")

    def _bytes_here(self, tensors: Iterable[Tensor]) -> int:
        return sum(own.nbytes for own in map(local, tensors) if own.device == self.device)

    def _park_base(self) -> None:
        if self._base:
            self._base.move_out()

    def _move_optimizer_out(self) -> None:
        if self._offload in ("optimizer", "all"):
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
