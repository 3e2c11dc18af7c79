"""What the ranks do together while the engines are awake: start prompts, and wait for their groups."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_rollout.engines.protocols import Placement
from lightning_rollout.errors import EngineError
from lightning_rollout.monitoring.display import generation_bar
from lightning_rollout.records import Completion, Group, Prompt
from lightning_rollout.rollout.collector import Collector, Order
from lightning_rollout.strategies.kinds import world
from lightning_rollout.strategies.signals import is_terminated, stop_if_terminated
from lightning_rollout.utils.background import BackgroundLoop

# Gets the places that have finished on any rank. Returns those to take, or None to go on waiting.
Choose = Callable[[set[int]], list[int] | None]
_SECONDS_BETWEEN_MEETINGS = 0.02


class _Status(NamedTuple):
    """What a rank tells the others when they meet."""

    finished: set[int]
    is_stalled: bool
    is_terminated: bool


class Wake:
    """One wake of the engines, and what it has collected on this rank. A prompt is known by its place."""

    def __init__(
        self, trainer: Trainer, loop: BackgroundLoop, placement: Placement, collector: Collector, order: Order
    ) -> None:
        self._trainer = trainer
        self._loop = loop
        self._placement = placement
        self._collector = collector
        self.order = order
        self.ranks = world(trainer)
        self.groups: list[Group] = []  # also those that will not be trained on
        self.probes: list[Completion] = []
        self.seconds: Counter[str] = Counter()

    def collect(self, prompts: dict[int, Prompt]) -> dict[int, Group]:
        """All ranks give the same prompts. Each gets the groups of those that fell to it."""
        _, groups = self.finish(self.start(prompts))
        return groups

    def start(self, prompts: dict[int, Prompt]) -> dict[int, Future[Group]]:
        places = self._placement.own_share(list(prompts))
        started = self._collector.start([prompts[place] for place in places], self.order)
        return dict(zip(places, started, strict=True))

    def finish(
        self, running: dict[int, Future[Group]], choose: Choose | None = None
    ) -> tuple[list[int], dict[int, Group]]:
        """Waits for all, or for those that `choose` names. Returns their places, and this rank's groups among them."""
        began = time.perf_counter()
        episodes = sum(not future.done() for future in running.values()) * self.order.num_generations
        with generation_bar(self._trainer, episodes) as advance, self._collector.counting(advance):
            chosen = self.wait(running, choose)
        groups = {place: running[place].result() for place in chosen if place in running}
        with self.ranks.together():
            self._collector.review(list(groups.values()), self.order)
        self.groups += groups.values()
        generated = max(began, self._collector.generated_at)
        self.seconds.update({"generate": generated - began, "reward": time.perf_counter() - generated})
        return chosen, groups

    def wait(
        self, running: dict[int, Future[Any]], choose: Choose | None = None, interval: float = _SECONDS_BETWEEN_MEETINGS
    ) -> list[int]:
        """All ranks wait together, and run their sync rewards meanwhile. Engines that die are brought back.

        A rank meets the others when its own work has ended or cannot go on. With `choose`, also every `interval`.
        """
        finished: set[int] = set()
        failures: list[BaseException] = []

        def note(place: int, future: Future[Any]) -> None:
            failure = EngineError("The work was cancelled.") if future.cancelled() else future.exception()
            if failure:
                failures.append(failure)
            finished.add(place)
            self._loop.wake_helper()

        def must_meet() -> bool:
            has_ended = len(finished) == len(running) or bool(failures)
            return has_ended or self._placement.stalled or is_terminated(self._trainer)

        for place, future in running.items():
            future.add_done_callback(partial(note, place))
        seconds = 0.0 if choose else None  # enough may have finished in an earlier wake
        while True:
            self._loop.help(must_meet, seconds)
            seconds = interval if choose else None
            statuses = self._meet(finished, failures)
            if any(status.is_stalled for status in statuses):
                self._placement.revive()
                continue
            done = {place for status in statuses for place in status.finished}
            chosen = choose(done) if choose else sorted(done)
            if chosen is not None:
                return chosen

    def _meet(self, finished: set[int], failures: list[BaseException]) -> list[_Status]:
        """Raises on every rank if one has had a signal or a failure."""
        statuses = self.ranks.gather(_Status(set(finished), self._placement.stalled, is_terminated(self._trainer)))
        # Before any failure, which the same signal may have caused.
        if any(status.is_terminated for status in statuses):
            stop_if_terminated(self._trainer)
        with self.ranks.together():
            if failures:
                raise failures[0]
        return statuses
