"""The prompts that are under way ahead of the trainer, and which of them a rollout takes."""

from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from lightning_rollout.records import Group, Prompt
from lightning_rollout.rollout.coordinator import Turn


def choose(rollouts_left: dict[int, int], finished: Collection[int], size: int) -> list[int] | None:
    """The oldest `size` that have finished, or None if it must wait for others.

    `rollouts_left` says for each prompt, oldest first, how many later rollouts may still take it. It waits unless those
    have room for all that it leaves them, so no prompt is ever dropped or too old.
    """
    required, total = {}, 0
    for left, count in sorted(Counter(rollouts_left.values()).items()):
        total += count
        required[left] = total - left * size
    size = max(size, *required.values())  # larger only after a change in the size of rollouts
    chosen = [place for place in rollouts_left if place in finished][:size]
    enough = all(sum(rollouts_left[place] <= left for place in chosen) >= count for left, count in required.items())
    return chosen if enough and len(chosen) == size else None


class StalenessScheduler:
    """The same on all ranks, apart from the work itself. A prompt is known by its place over all epochs."""

    def __init__(self, max_staleness: int, prompts_ahead: int | None, overlaps: bool) -> None:
        self._max_staleness, self._prompts_ahead, self._overlaps = max_staleness, prompts_ahead, overlaps
        self._next: int | None = None
        self._restored: list[int] = []
        self._rollouts_left: dict[int, int] = {}
        self._running: dict[int, Future[Group]] = {}
        self._before: dict[str, Any] | None = None
        self._taken_at_step = -1

    def take(
        self, turn: Turn, prompt_at: Callable[[int], Prompt], first: int, size: int
    ) -> tuple[list[Prompt], dict[int, Group]]:
        """The prompts of a rollout, and this rank's groups by their places among them. It begins at `first`."""
        self._next = first if self._next is None else self._next
        self._before, self._taken_at_step = self._state(), turn.generation.trainer.global_step
        count = max(0, size + self.ahead(size) - len(self._rollouts_left) - len(self._restored))
        new, self._restored = [*self._restored, *range(self._next, self._next + count)], []
        self._next += count
        self._rollouts_left = {place: left - 1 for place, left in self._rollouts_left.items()}
        self._rollouts_left |= dict.fromkeys(new, self._max_staleness)
        self._running |= turn.start({place: prompt_at(place) for place in new})
        chosen, groups = turn.finish(self._running, lambda finished: choose(self._rollouts_left, finished, size))
        for place in chosen:
            del self._rollouts_left[place]
            self._running.pop(place, None)
        return list(map(prompt_at, chosen)), {at: groups[place] for at, place in enumerate(chosen) if place in groups}

    def state_dict(self, global_step: int) -> dict[str, Any] | None:
        """Prompts count as trained once the optimizer has stepped on them. The others are sampled again."""
        return self._state() if global_step > self._taken_at_step else self._before

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._next, self._restored = state["next"], state["unfinished"]

    def _state(self) -> dict[str, Any]:
        return {"next": self._next, "unfinished": [*self._restored, *self._rollouts_left]}

    def ahead(self, size: int) -> int:
        """Half of what the bound allows leaves slow prompts time. Engines that overlap need a whole rollout."""
        most = self._max_staleness * size
        usual = max(size if self._overlaps else 1, most // 2)
        return min(most, usual if self._prompts_ahead is None else self._prompts_ahead)
