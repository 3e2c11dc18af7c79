"""Gathers a step's metrics as it goes, and logs them when the optimizer has stepped."""

import time

import torch
from lightning.pytorch import Trainer

from lightning_rollout.records import ExperienceBatch, Group, MicroBatch
from lightning_rollout.training.display import log_completions
from lightning_rollout.training.logprob_check import check_logprobs
from lightning_rollout.training.metrics import episode_metrics

_ON_PROGRESS_BAR = ("reward", "val/reward")


class Reporter:
    def __init__(self, max_logprob_gap: float | None, pass_reward: float, table_interval: int) -> None:
        self._max_logprob_gap, self._pass_reward, self._table_interval = max_logprob_gap, pass_reward, table_interval
        self.initial_validation: dict[str, float] = {}
        self._validation: dict[str, float] = {}
        self._step: dict[str, float] = {}
        self._unchecked: list[MicroBatch] = []

    def begin_step(self) -> None:
        self._step_began, self._unchecked = time.perf_counter(), []

    def collected(self, trainer: Trainer, groups: list[Group], seconds: dict[str, float]) -> None:
        self._version = trainer.global_step
        versions = [turn.version for group in groups for episode in group.episodes for turn in episode.turns]
        self._step = episode_metrics(trainer, groups) | {f"time/{phase}": value for phase, value in seconds.items()}
        self._step["weights/version"] = float(max(versions, default=self._version))
        self._step["weights/staleness"] = float(self._version - min(versions, default=self._version))
        if self._table_interval and self._version % self._table_interval == 0:
            log_completions(trainer, "completions", groups)
        self._training_began = time.perf_counter()

    def training_on(self, batch: ExperienceBatch) -> None:
        self._unchecked += batch

    def check(self, trainer: Trainer) -> None:
        microbatches, self._unchecked = self._unchecked, []
        self._step |= check_logprobs(trainer, microbatches, self._max_logprob_gap)

    def log_step(self, trainer: Trainer) -> None:
        if trainer.global_step == self._version:  # still accumulating
            return
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter()
        _log(trainer, self._step | {"time/train": now - self._training_began, "time/step": now - self._step_began})

    def validated(self, trainer: Trainer, groups: list[Group]) -> None:
        metrics = episode_metrics(trainer, groups, self._pass_reward)
        self._validation = {f"val/{name}": value for name, value in metrics.items()}
        if self._table_interval:
            log_completions(trainer, "val/completions", groups)

    def log_validation(self, trainer: Trainer) -> None:
        _log(trainer, self._validation)
        # Lightning drops a sanity check's metrics. Over the whole set, they are the score before training.
        if trainer.sanity_checking and trainer.num_sanity_val_batches == trainer.num_val_batches:
            self.initial_validation = self._validation
            for logger in trainer.loggers:
                logger.log_metrics(self._validation, step=trainer.global_step)


def _log(trainer: Trainer, metrics: dict[str, float]) -> None:
    """The values already cover all ranks."""
    for name, value in metrics.items():
        trainer.lightning_module.log(
            name, value, prog_bar=name in _ON_PROGRESS_BAR, batch_size=1, sync_dist=trainer.evaluating
        )
