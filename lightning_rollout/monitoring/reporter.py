"""Gathers a step's metrics as it goes, and logs them when the optimizer has stepped."""

import time

import torch
from lightning.pytorch import Trainer

from lightning_rollout.errors import require_count
from lightning_rollout.monitoring.display import log_completions
from lightning_rollout.monitoring.metrics import metrics_by_set, token_metrics
from lightning_rollout.monitoring.run_report import RunReport
from lightning_rollout.records import NO_ENGINE, ExperienceBatch, Group, MicroBatch
from lightning_rollout.strategies.kinds import world

_ON_PROGRESS_BAR = ("reward", "val/reward")


def evaluation_stage(trainer: Trainer) -> str:
    if trainer.testing:
        return "test"
    return "predict" if trainer.predicting else "val"


class Reporter:
    """It lasts from one run of a callback to the next, and so do its curves."""

    def __init__(self, pass_reward: float, table_interval: int) -> None:
        require_count("log_completions_every_n_steps", table_interval, minimum=0)
        self._pass_reward = pass_reward
        self._table_interval = table_interval
        self.initial_validation: dict[str, float] = {}
        self.report = RunReport()
        self.microbatches: list[MicroBatch] = []  # of the update that is under way
        self._validation: dict[str, float] = {}
        self._rollout: dict[str, float] = {}  # logged with each of the rollout's updates
        self._step: dict[str, float] = {}
        self._step_began: float | None = None
        self._training_began: float | None = None

    def begin_rollout(self) -> None:
        self._step_began = time.perf_counter()
        self._training_began = None
        self.microbatches = []

    def collected(
        self, trainer: Trainer, groups: list[Group], seconds: dict[str, float], engines: dict[int, dict[str, float]]
    ) -> None:
        """All ranks call it. `seconds` are by phase, and `engines` has the first rank's metrics by engine."""
        self._rollout = metrics_by_set(trainer, groups) | {"weights/version": float(trainer.global_step)}
        self._step = {f"time/{phase}": value for phase, value in seconds.items()}
        for index, metrics in world(trainer).gather(engines)[0].items():
            self._step |= {f"engines/{index}/{name}": float(value) for name, value in metrics.items()}
        self._collected_at = time.perf_counter()
        self.report.history.add_groups("train", trainer.global_step, groups)

    def show_completions(self, trainer: Trainer, groups: list[Group]) -> None:
        """Once they have their advantages."""
        if self._table_interval and trainer.global_step % self._table_interval == 0:
            log_completions(trainer, "completions", groups)

    def training_on(self, trainer: Trainer, batch: ExperienceBatch) -> None:
        self.microbatches += batch
        self._step_before = trainer.global_step
        if kl_coef := batch.microbatches[0].kl_coef:
            self._step["kl_coef"] = kl_coef
        if self._training_began is None:
            self._training_began = time.perf_counter()
            if self._step_began is not None:
                self._step["time/experience"] = self._training_began - self._collected_at

    def add(self, metrics: dict[str, float]) -> None:
        """To those of the update that is under way."""
        self._step |= metrics

    def log_step(self, trainer: Trainer) -> None:
        if trainer.global_step == self._step_before or self._training_began is None:  # still accumulating
            return
        metrics = self._rollout | self._step | token_metrics(trainer, self.microbatches)
        metrics["weights/staleness"] = float(self._step_before - min(world(trainer).gather(self._oldest_version())))
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter()
        metrics["time/train"] = now - self._training_began
        metrics["time/step"] = now - (self._step_began or self._training_began)
        _log(trainer, metrics)
        self.report.history.add_metrics(trainer.global_step, metrics)
        self.report.refresh(trainer)
        self._step = {}
        self.microbatches = []
        self._step_began = None
        self._training_began = None

    def evaluated(self, trainer: Trainer, groups: list[Group]) -> None:
        stage = evaluation_stage(trainer)
        metrics = metrics_by_set(trainer, groups, self._pass_reward)
        self._validation = {f"{stage}/{name}": value for name, value in metrics.items()}
        if not trainer.sanity_checking or _is_whole_sanity_check(trainer):
            self.report.history.add_metrics(trainer.global_step, self._validation)
        self.report.history.add_groups(stage, trainer.global_step, groups)
        if self._table_interval:
            log_completions(trainer, f"{stage}/completions", groups)

    def log_evaluation(self, trainer: Trainer) -> None:
        _log(trainer, self._validation)
        # Lightning drops a sanity check's metrics. Over the whole set, they are the score before training.
        if _is_whole_sanity_check(trainer):
            self.initial_validation = self._validation
            for logger in trainer.loggers:
                logger.log_metrics(self._validation, step=trainer.global_step)

    def _oldest_version(self) -> int:
        """Of the weights that sampled this rank's tokens in the update."""
        real = [one.versions[one.engine_index != NO_ENGINE] for one in self.microbatches if one.versions is not None]
        return min((int(versions.min()) for versions in real if len(versions)), default=self._step_before)


def _is_whole_sanity_check(trainer: Trainer) -> bool:
    return trainer.sanity_checking and trainer.num_sanity_val_batches == trainer.num_val_batches


def _log(trainer: Trainer, metrics: dict[str, float]) -> None:
    """The values already cover all ranks."""
    for name, value in metrics.items():
        trainer.lightning_module.log(
            name, value, prog_bar=name in _ON_PROGRESS_BAR, batch_size=1, sync_dist=trainer.evaluating
        )
