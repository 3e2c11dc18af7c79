"""Where a rollout's groups come from: a data set, the staleness scheduler, or the endpoint in `feedback.py`."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Protocol

from typing_extensions import override

from lightning_rollout.errors import InputError
from lightning_rollout.records import Group, Prompt
from lightning_rollout.rollout.prompts import PromptSupply
from lightning_rollout.rollout.schedule import Schedule
from lightning_rollout.rollout.staleness import StalenessScheduler
from lightning_rollout.rollout.wake import Wake


@dataclass
class Rollout:
    prompts: list[Prompt]  # of all ranks
    groups: dict[int, Group]  # this rank's, by their places in `prompts`
    sizes: list[int]  # how many prompts each of Lightning's batches has

    def split(self, minibatches: int) -> list[dict[int, Group]]:
        """The groups of each minibatch, or of each batch that one update accumulates."""
        if minibatches > 1:
            parts = [range(offset, len(self.prompts), minibatches) for offset in range(minibatches)]
        else:
            parts = [range(start, stop) for start, stop in pairwise(accumulate(self.sizes, initial=0))]
        return [{place: self.groups[place] for place in part if place in self.groups} for part in parts]


class GroupSource(Protocol):
    @property
    def may_be_stale(self) -> bool:
        """Whether earlier weights may have sampled its groups."""

    def take(self, wake: Wake, schedule: Schedule, steps: range) -> Rollout:
        """The scored groups of those steps. All ranks call it, while their engines are awake."""

    def state_dict(self) -> dict[str, Any]:
        """Its own keys of the callback's state in a checkpoint. Later calls of `take` do not change it."""

    def restored(self, state: dict[str, Any]) -> "GroupSource":
        """The source that goes on from the callback's state."""

    def close(self) -> None: ...


class DatasetSource:
    """Samples each step's prompts with the weights that it will update."""

    def __init__(self, supply: PromptSupply, max_resamples: int) -> None:
        self._supply = supply
        self._max_resamples = max_resamples

    @property
    def may_be_stale(self) -> bool:
        return False

    def take(self, wake: Wake, schedule: Schedule, steps: range) -> Rollout:
        rollout = self._collect(wake, schedule, steps)
        self._supply.observe(list(rollout.groups.values()))
        for attempt in range(1, self._max_resamples + 1):
            if not self._resample(wake, rollout, steps.start, attempt):
                break
        return rollout

    def state_dict(self) -> dict[str, Any]:
        return {"sampler": self._supply.state_dict()}

    def restored(self, state: dict[str, Any]) -> GroupSource:
        if state["window"]:
            # A run that is no longer ahead of itself must still train on the prompts that were under way.
            scheduler = StalenessScheduler(max_staleness=0, prompts_ahead=None, overlaps=False)
            return StalenessSource(self._supply, self._max_resamples, scheduler).restored(state)
        self._supply.load_state_dict(state["sampler"])
        return self

    def close(self) -> None:
        pass

    def _collect(self, wake: Wake, schedule: Schedule, steps: range) -> Rollout:
        batches = [schedule.places(step) for step in steps]
        prompts = self._supply.draw([place for batch in batches for place in batch], schedule, wake.order.seed)
        groups = wake.collect(dict(enumerate(prompts)))
        return Rollout(prompts, groups, [len(batch) for batch in batches])

    def _resample(self, wake: Wake, rollout: Rollout, step: int, attempt: int) -> bool:
        """Dynamic sampling: each prompt whose outcomes are all equal gives its place to another. False if none did."""
        own = [place for place, group in rollout.groups.items() if not group.outcome_varies]
        places = sorted(place for of_rank in wake.ranks.gather(own) for place in of_rank)
        if not places:
            return False
        substitutes = self._supply.substitute(rollout.prompts, places, [wake.order.seed, step], attempt)
        for place, prompt in substitutes.items():
            rollout.prompts[place] = prompt
            rollout.groups.pop(place, None)
        groups = wake.collect(substitutes)
        self._supply.observe(list(groups.values()))
        rollout.groups |= groups
        return True


class StalenessSource(DatasetSource):
    """Keeps more prompts under way than a rollout needs, and takes the oldest that have finished."""

    def __init__(self, supply: PromptSupply, max_resamples: int, scheduler: StalenessScheduler) -> None:
        super().__init__(supply, max_resamples)
        self._scheduler = scheduler

    @property
    @override
    def may_be_stale(self) -> bool:
        return self._scheduler.max_staleness > 0

    @override
    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"window": self._scheduler.state_dict()}

    @override
    def restored(self, state: dict[str, Any]) -> GroupSource:
        self._supply.load_state_dict(state["sampler"])
        if state["window"]:
            self._scheduler.load_state_dict(state["window"])
        return self

    @override
    def _collect(self, wake: Wake, schedule: Schedule, steps: range) -> Rollout:
        def draw(places: list[int]) -> list[Prompt]:
            return self._supply.draw(places, schedule, wake.order.seed)

        size = schedule.shape.prompts_per_step
        prompts, groups = self._scheduler.take(wake, draw, schedule.places(steps.start).start, len(steps) * size)
        full_batches = [size] * (len(steps) - 1)
        return Rollout(prompts, groups, [*full_batches, len(prompts) - sum(full_batches)])


class NoSource:
    """For a run that only evaluates."""

    may_be_stale = False

    def take(self, wake: Wake, schedule: Schedule, steps: range) -> Rollout:
        raise InputError("Training batches are made only during `Trainer.fit`.")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def restored(self, state: dict[str, Any]) -> GroupSource:
        return self

    def close(self) -> None:
        pass
