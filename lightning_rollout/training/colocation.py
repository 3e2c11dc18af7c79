"""An engine that takes turns with the trainer on one device."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from torch import nn

from lightning_rollout.engines import Engine
from lightning_rollout.memory import release_cached_memory


class ColocatedEngine:
    def __init__(self, engine: Engine, model: nn.Module, trainer: Trainer) -> None:
        self._engine, self._model, self._trainer = engine, model, trainer
        self._borrowed = engine.started  # whoever started it closes it

    def start(self, max_model_len: int) -> None:
        if self._borrowed:
            return
        trainer = self._trainer
        log_dir = trainer.log_dir or trainer.default_root_dir
        log_path = None if "://" in log_dir else Path(log_dir, f"engine-{trainer.global_rank}.log")
        rank_zero_info(f"Starting the {self._engine.name} engine" + (f". Its log is {log_path}" if log_path else ""))
        release_cached_memory(trainer.strategy.root_device)
        self._engine.start(self._model, max_model_len, self._dtype(), self._optimizer_bytes_to_come(), log_path)

    @contextmanager
    def awake(self) -> Iterator[dict[str, float]]:
        """Awake with the trainer's present weights. Yields the seconds of each phase, complete after the block.

        The weights are pushed every time: callbacks such as weight averaging change them between optimizer steps.
        """
        engine, seconds = self._engine, dict.fromkeys(("wake", "sync", "sleep"), 0.0)

        def timed(phase: str, action: Callable[[], None]) -> None:
            began = time.perf_counter()
            action()
            seconds[phase] += time.perf_counter() - began

        device = self._trainer.strategy.root_device
        if device.type == "cuda":
            timed("wake", lambda: release_cached_memory(device))
        timed("wake", engine.wake_weights)
        timed("sync", lambda: engine.load_weights(self._model, self._trainer.global_step))
        timed("wake", engine.wake_kv_cache)
        yield seconds
        timed("sleep", engine.sleep)

    def close(self) -> None:
        if not self._borrowed:
            self._engine.close()

    def _dtype(self) -> torch.dtype:
        precision = str(self._trainer.precision)
        if precision.startswith(("bf16", "16")):
            return torch.bfloat16 if precision.startswith("bf16") else torch.float16
        if self._trainer.strategy.root_device.type == "cpu":
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def _optimizer_bytes_to_come(self) -> int:
        """Adam's two moments appear at the first step, and must not take memory that the engine wakes into."""
        return sum(
            2 * parameter.nbytes
            for optimizer in self._trainer.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.requires_grad and not optimizer.state.get(parameter)
        )
