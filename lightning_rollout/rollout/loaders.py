"""Loaders that ask the coordinator for a batch when Lightning asks them.

Both have a length, because Lightning reads one batch ahead from a loader without, and that batch would be stale.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_rollout.errors import InputError
from lightning_rollout.patches.lightning import batch_progress
from lightning_rollout.records import ExperienceBatch, Prompt
from lightning_rollout.rollout.coordinator import Coordinator
from lightning_rollout.strategies.kinds import uses_deepspeed
from lightning_rollout.strategies.signals import stop_if_terminated


@dataclass
class TrainingLoader:
    coordinator: Coordinator

    def __len__(self) -> int:
        shape = self.coordinator.schedule.shape
        return shape.steps_per_epoch * shape.updates_per_rollout

    def __iter__(self) -> Iterator[ExperienceBatch]:
        coordinator = self.coordinator
        trainer = coordinator.trainer
        accumulation = trainer.accumulate_grad_batches
        if uses_deepspeed(trainer) and trainer.num_training_batches % accumulation:
            raise InputError("Under DeepSpeed, `limit_train_batches` must be a multiple of `accumulate_grad_batches`.")
        progress = batch_progress(trainer)
        while progress.current.ready < trainer.num_training_batches:
            stop_if_terminated(trainer)
            step, update = coordinator.schedule.locate(progress.total.processed)
            if coordinator.schedule.shape.updates_per_rollout > 1:
                yield self._minibatch(step, update)
            else:
                # All the batches of an optimizer step come together, because the loss is a mean over all of them.
                left_in_update = accumulation - progress.current.ready % accumulation
                left_in_epoch = trainer.num_training_batches - progress.current.ready
                yield from coordinator.train_batches(step, int(min(left_in_update, left_in_epoch)))

    def state_dict(self) -> dict[str, Any]:
        """Marks the loader as resumable. The callback saves its place."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _minibatch(self, step: int, update: int) -> ExperienceBatch:
        """Of a rollout that serves several updates."""
        experience = self.coordinator.experience
        if update == 0 or not experience.in_use:
            experience.in_use = self.coordinator.train_batches(step, 1)
        iteration, minibatch = divmod(update, len(experience.in_use))
        batch = experience.in_use[minibatch]
        return ExperienceBatch(batch.groups, batch.microbatches, repeated=iteration > 0)


@dataclass
class EvaluationLoader:
    coordinator: Coordinator
    prompts: list[Prompt]
    prompts_per_step: int

    def __len__(self) -> int:
        return math.ceil(len(self.prompts) / self.prompts_per_step)

    def __iter__(self) -> Iterator[ExperienceBatch]:
        size = self.prompts_per_step
        end = self._batches_wanted() * size
        groups = self.coordinator.evaluate(self.prompts[:end])
        for first in range(0, end, size):
            yield ExperienceBatch([groups[place] for place in range(first, first + size) if place in groups])

    def _batches_wanted(self) -> int:
        """After the Trainer's limits."""
        trainer = self.coordinator.trainer
        if trainer.sanity_checking:
            return int(trainer.num_sanity_val_batches[0])
        if trainer.testing:
            return int(trainer.num_test_batches[0])
        if trainer.predicting:
            return int(trainer.num_predict_batches[0])
        return int(trainer.num_val_batches[0])
