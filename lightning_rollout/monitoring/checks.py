"""What must hold before the optimizer steps."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer

from lightning_rollout.data.supervised import require_supervised_loss
from lightning_rollout.monitoring.gradient_check import GradientCheck
from lightning_rollout.monitoring.logprob_check import check_logprobs
from lightning_rollout.records import MicroBatch


class UpdateChecks:
    def __init__(self, max_logprob_gap: float | None) -> None:
        self._max_logprob_gap = max_logprob_gap
        self._gradients = GradientCheck()

    def run(self, trainer: Trainer, microbatches: Sequence[MicroBatch], optimizer: Any) -> dict[str, float]:
        """All ranks call it, with the update's micro-batches so far. Returns what the checks measured."""
        require_supervised_loss(microbatches)
        metrics = check_logprobs(trainer, microbatches, self._max_logprob_gap)
        is_skipped = self._gradients.skips(trainer, optimizer)
        return metrics | {"skipped_update": float(is_skipped)}
