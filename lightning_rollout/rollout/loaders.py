"""Loaders that generate a batch when Lightning asks for it.

Both have a length, because Lightning reads one batch ahead from a loader without, and that batch would be stale.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_rollout.data.order import PromptOrder
from lightning_rollout.data.supervised import Supervised
from lightning_rollout.errors import InputError
from lightning_rollout.monitoring.reporter import evaluation_stage
from lightning_rollout.records import ExperienceBatch, Group, Prompt
from lightning_rollout.rollout.balancing import balance
from lightning_rollout.rollout.coordinator import Turn
from lightning_rollout.rollout.feedback import Serving
from lightning_rollout.rollout.schedule import Schedule
from lightning_rollout.rollout.staleness import StalenessScheduler
from lightning_rollout.strategies.kinds import uses_deepspeed, world
from lightning_rollout.strategies.signals import stop_if_terminated
from lightning_rollout.training.experience import ExperienceMaker

# All ranks' prompts, this rank's groups by their places among those, and how many prompts each batch has.
Gathered = tuple[list[Prompt], dict[int, Group], list[int]]


@dataclass
class Rollouts:
    """The callback's side of the link to the DataModule."""

    awake: Callable[[], AbstractContextManager[Turn]]
    maker: ExperienceMaker
    seed: int
    serving: Serving | None
    window: StalenessScheduler | None
    schedule: Schedule


@dataclass
class EvaluationLoader:
    trainer: Trainer
    rollouts: Rollouts
    prompts: list[Prompt]
    prompts_per_step: int

    def __len__(self) -> int:
        return -(-len(self.prompts) // self.prompts_per_step)

    def __iter__(self) -> Iterator[ExperienceBatch]:
        """All the batches come from one wake of the engine."""
        trainer, size = self.trainer, self.prompts_per_step
        stage = "sanity_val" if trainer.sanity_checking else evaluation_stage(trainer)
        count = int(getattr(trainer, f"num_{stage}_batches")[0])
        with self.rollouts.awake() as turn:
            groups = turn.collect(dict(enumerate(self.prompts[: count * size])))
        for first in range(0, count * size, size):
            yield ExperienceBatch([groups[place] for place in range(first, first + size) if place in groups])


@dataclass
class TrainingLoader(ABC):
    trainer: Trainer
    rollouts: Rollouts
    supervised: Supervised | None

    def __len__(self) -> int:
        shape = self.rollouts.schedule.shape
        return shape.steps_per_epoch * shape.updates_per_rollout

    def __iter__(self) -> Iterator[ExperienceBatch]:
        trainer, maker = self.trainer, self.rollouts.maker
        accumulation, updates = trainer.accumulate_grad_batches, maker.algorithm.updates_per_rollout
        if uses_deepspeed(trainer) and trainer.num_training_batches % accumulation:
            raise InputError("Under DeepSpeed, `limit_train_batches` must be a multiple of `accumulate_grad_batches`.")
        progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        while (place := progress.current.ready) < trainer.num_training_batches:
            stop_if_terminated(trainer)
            step, update = self.rollouts.schedule.locate(progress.total.processed)
            if updates == 1:
                # All the batches of an optimizer step come together, because the loss is a mean over all of them.
                count = int(min(accumulation - place % accumulation, trainer.num_training_batches - place))
                yield from self._rollout(step, count)
                continue
            if update == 0 or not maker.in_use:
                maker.in_use = self._rollout(step, 1)
            epoch, minibatch = divmod(update, len(maker.in_use))
            batch = maker.in_use[minibatch]
            yield ExperienceBatch(batch.groups, batch.microbatches, repeated=epoch > 0)

    def _rollout(self, first: int, count: int) -> list[ExperienceBatch]:
        """Returns the batches of `count` of the schedule's steps from `first` on, or their minibatches."""
        maker = self.rollouts.maker
        with self.rollouts.awake() as turn:
            prompts, groups, sizes = self._gather(turn, first, count)
        if (minibatches := maker.algorithm.num_minibatches) > 1:
            parts = [range(offset, len(prompts), minibatches) for offset in range(minibatches)]
        else:
            parts = [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        own = ({place: groups[place] for place in part if place in groups} for part in parts)
        balanced = [balance(world(self.trainer), prompts, part, maker.skips_zero_advantage) for part in own]
        supervised = self.supervised.take(first, count, self.rollouts.seed) if self.supervised else []
        return maker.make(balanced, turn.probes, supervised)

    @abstractmethod
    def _gather(self, turn: Turn, first: int, count: int) -> Gathered:
        pass

    def state_dict(self) -> dict[str, Any]:
        """Marks the loader as resumable. The callback saves its place."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass


@dataclass
class PromptLoader(TrainingLoader):
    order: PromptOrder

    @override
    def _gather(self, turn: Turn, first: int, count: int) -> Gathered:
        schedule = self.rollouts.schedule
        if window := self.rollouts.window:
            size = schedule.shape.prompts_per_step
            prompts, groups = window.take(turn, self._prompt_at, schedule.places(first).start, count * size)
            sizes = [size] * (count - 1) + [len(prompts) - size * (count - 1)]
        else:
            batches = [schedule.places(step) for step in range(first, first + count)]
            prompts = [self._prompt_at(place) for batch in batches for place in batch]
            sizes = list(map(len, batches))
            groups = turn.collect(dict(enumerate(prompts)))
        self._resample(prompts, groups, turn, first)
        return prompts, groups, sizes

    def _prompt_at(self, place: int) -> Prompt:
        return self.order.at(place, self.rollouts.schedule.seed_at(place, self.rollouts.seed))

    def _resample(self, prompts: list[Prompt], groups: dict[int, Group], turn: Turn, number: int) -> None:
        """Dynamic sampling: a prompt whose outcomes are all equal gives its place to another, up to a limit."""
        taken = {(prompt.source, prompt.index) for prompt in prompts}
        for attempt in range(1, self.rollouts.maker.algorithm.max_resamples + 1):
            own = [place for place, group in groups.items() if not group.outcome_varies]
            if not (places := sorted(place for part in world(self.trainer).gather(own) for place in part)):
                return
            for place in places:
                prompts[place] = self.order.substitute(
                    prompts[place], [self.rollouts.seed, number, place], attempt, taken
                )
                taken.add((prompts[place].source, prompts[place].index))
            for place in own:
                del groups[place]
            groups |= turn.collect({place: prompts[place] for place in places})


class FeedbackLoader(TrainingLoader):
    """Its groups are those that outside agents commit."""

    @override
    def _gather(self, turn: Turn, first: int, count: int) -> Gathered:
        assert self.rollouts.serving is not None
        began, size = time.perf_counter(), self.rollouts.schedule.shape.prompts_per_step
        turn.groups = self.rollouts.serving.take(count * size)
        turn.seconds.update({"generate": time.perf_counter() - began})
        prompts = world(self.trainer).gather([group.prompt for group in turn.groups])[0]
        return prompts, dict(enumerate(turn.groups)), [size] * count
