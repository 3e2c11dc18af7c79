"""Lets the first rank's pool use the other ranks' engines, while all of them wait for feedback."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import Future
from itertools import count
from queue import SimpleQueue
from typing import Any

from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.spec import Watch
from lightning_rollout.records import Completion, Request
from lightning_rollout.utils.background import BackgroundLoop
from lightning_rollout.utils.ranks import Ranks

TICK = 0.002


class Relay:
    """Stands for another rank's engine. It shows no tokens before the end."""

    def __init__(self) -> None:
        self.version: int | None = None
        self.outbox: SimpleQueue[tuple[int, Request]] = SimpleQueue()
        self.pending: dict[int, Future[Completion]] = {}
        self._numbers = count()

    async def generate(self, request: Request, watch: Watch | None = None) -> Completion:
        number = next(self._numbers)
        future = self.pending[number] = Future()
        future.set_running_or_notify_cancel()
        self.outbox.put((number, request))
        return await asyncio.wrap_future(future)

    def interrupt(self) -> None:
        """Its requests run to their end."""


class Switchboard:
    """Every rank has one. The first one's `relays` stand for the engines of the ranks that are given."""

    def __init__(self, world: Ranks, engine_ranks: Iterable[int], loop: BackgroundLoop, pool: Pool) -> None:
        self._world, self._loop, self._pool = world, loop, pool
        self.relays = {} if world.rank else {rank: Relay() for rank in engine_ranks}
        self._results: SimpleQueue[tuple[int, Any]] = SimpleQueue()

    def exchange(self) -> None:
        """All ranks call it together, over and over: requests go out, and results come back."""
        parcels: list[list[Any]] = [[] for _ in range(self._world.size)]
        parcels[0] = _drain(self._results)
        for rank, relay in self.relays.items():
            parcels[rank] = _drain(relay.outbox)
        for rank, parcel in enumerate(self._world.exchange(parcels)):
            for number, content in parcel:
                if self._world.rank:
                    self._loop.submit(self._answer(number, content))
                else:
                    future = self.relays[rank].pending.pop(number)
                    future.set_exception(content) if isinstance(content, Exception) else future.set_result(content)

    async def _answer(self, number: int, request: Request) -> None:
        try:
            self._results.put((number, await self._pool.generate(request)))
        except Exception as error:
            self._results.put((number, error))


def _drain(queue: SimpleQueue[Any]) -> list[Any]:
    return [queue.get() for _ in range(queue.qsize())]
