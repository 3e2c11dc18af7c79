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
    """Stands in the first rank's pool for another rank's engine. It does not stream: tokens arrive all at once."""

    def __init__(self) -> None:
        self.version: int | None = None
        self.outbox: SimpleQueue[tuple[int, Request]] = SimpleQueue()
        self.pending: dict[int, Future[Completion]] = {}
        self._numbers = count()

    async def generate(self, request: Request, watch: Watch | None = None) -> Completion:
        number = next(self._numbers)
        future: Future[Completion] = Future()
        self.pending[number] = future
        future.set_running_or_notify_cancel()
        self.outbox.put((number, request))
        return await asyncio.wrap_future(future)

    def finish(self, number: int, result: Completion | Exception) -> None:
        """Ends the wait of the request with that number."""
        future = self.pending.pop(number)
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)

    def interrupt(self) -> None:
        """Does nothing: a relayed request runs to its end."""


class Switchboard:
    """Carries requests from the first rank to the other ranks' engines, and their results back.

    Every rank has one. On the first rank, `relays` has a `Relay` for each of `engine_ranks`. Elsewhere it is empty.
    """

    def __init__(self, world: Ranks, engine_ranks: Iterable[int], loop: BackgroundLoop, pool: Pool) -> None:
        self._world = world
        self._loop = loop
        self._pool = pool
        self.relays = {rank: Relay() for rank in engine_ranks} if world.rank == 0 else {}
        self._results: SimpleQueue[tuple[int, Any]] = SimpleQueue()

    def exchange(self) -> None:
        """All ranks call it together, over and over: requests go out, and results come back."""
        parcels: list[list[Any]] = [[] for _ in range(self._world.size)]
        parcels[0] = _drain(self._results)
        for rank, relay in self.relays.items():
            parcels[rank] = _drain(relay.outbox)
        for rank, parcel in enumerate(self._world.exchange(parcels)):
            for number, content in parcel:
                if self._world.rank == 0:
                    self.relays[rank].finish(number, content)
                else:
                    self._loop.submit(self._answer(number, content))

    async def _answer(self, number: int, request: Request) -> None:
        try:
            self._results.put((number, await self._pool.generate(request)))
        except Exception as error:
            self._results.put((number, error))


def _drain(queue: SimpleQueue[Any]) -> list[Any]:
    return [queue.get() for _ in range(queue.qsize())]
