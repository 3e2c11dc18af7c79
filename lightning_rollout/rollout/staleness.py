"""The prompts that are under way ahead of the trainer, and which of them a rollout takes."""

from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import Any

from lightning_rollout.records import Group, Prompt
from lightning_rollout.rollout.wake import Wake


def choose(rollouts_left: dict[int, int], finished: Collection[int], size: int) -> list[int] | None:
    """The oldest `size` that have finished, or None if it must wait for others.

    `rollouts_left` says for each prompt, oldest first, how many later rollouts may still take it. It waits unless those
    have room for all that it leaves them, so no prompt is ever dropped or too old.
    """
    required = {}  # of the prompts with at most so many rollouts left, how many this one must take
    total = 0
    for left, count in sorted(Counter(rollouts_left.values()).items()):
        total += count
        required[left] = total - left * size
    size = max(size, *required.values())  # larger only after a change in the size of rollouts
    chosen = [place for place in rollouts_left if place in finished][:size]
    if len(chosen) < size:
        return None
    for left, count in required.items():
        if sum(rollouts_left[place] <= left for place in chosen) < count:
            return None
    return chosen


class StalenessScheduler:
    """The same on all ranks, apart from the work itself. A prompt is known by its place over all epochs.

    Args:
        overlaps: Whether the engines go on generating while the trainer steps.
    """

    def __init__(self, max_staleness: int, prompts_ahead: int | None, overlaps: bool) -> None:
        self.max_staleness = max_staleness
        self._prompts_ahead = prompts_ahead
        self._overlaps = overlaps
        self._next: int | None = None  # the first place that has not been started
        self._restored: list[int] = []  # were under way at a checkpoint, and are started again
        self._rollouts_left: dict[int, int] = {}
        self._prompts: dict[int, Prompt] = {}
        self._running: dict[int, Future[Group]] = {}  # on this rank

    def take(
        self, wake: Wake, draw: Callable[[list[int]], list[Prompt]], first: int, size: int
    ) -> tuple[list[Prompt], dict[int, Group]]:
        """The prompts of a rollout, and this rank's groups by their places among them. The run begins at `first`."""
        self._rollouts_left = {place: left - 1 for place, left in self._rollouts_left.items()}
        places = self._places_to_start(first, size)
        new = dict(zip(places, draw(places), strict=True))
        self._prompts |= new
        self._rollouts_left |= dict.fromkeys(places, self.max_staleness)
        self._running |= wake.start(new)
        chosen, groups = wake.finish(self._running, partial(choose, self._rollouts_left, size=size))
        for place in chosen:
            del self._rollouts_left[place]
            self._running.pop(place, None)
        prompts = [self._prompts.pop(place) for place in chosen]
        return prompts, {at: groups[place] for at, place in enumerate(chosen) if place in groups}

    def ahead(self, size: int) -> int:
        """How many more prompts are under way than a rollout of `size` needs."""
        most = self.max_staleness * size
        if self._prompts_ahead is not None:
            return min(most, self._prompts_ahead)
        # Half of what the bound allows leaves slow prompts time. Engines that overlap need a whole rollout to work on.
        least = size if self._overlaps else 1
        return min(most, max(least, most // 2))

    def state_dict(self) -> dict[str, Any]:
        return {"next": self._next, "unfinished": [*self._restored, *self._rollouts_left]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._next = state["next"]
        self._restored = state["unfinished"]

    def _places_to_start(self, first: int, size: int) -> list[int]:
        start = first if self._next is None else self._next
        under_way = len(self._rollouts_left) + len(self._restored)
        self._next = start + max(0, size + self.ahead(size) - under_way)
        places = [*self._restored, *range(start, self._next)]
        self._restored = []
        return places
