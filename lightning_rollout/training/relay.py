"""Lets the first rank's pool use the other ranks' engines, while all of them wait for feedback."""

import asyncio
import time
from concurrent.futures import Future
from itertools import count
from queue import SimpleQueue
from typing import Any

from lightning_rollout.background import BackgroundLoop
from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.spec import Watch
from lightning_rollout.ranks import Ranks
from lightning_rollout.records import Completion, Request

_TICK = 0.002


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


def relay_until(done: Future[Any], world: Ranks, relays: dict[int, Relay]) -> None:
    """The first rank's side."""
    while True:
        finished = done.done()
        parcels = [
            None if finished else _drain(relays[rank].outbox) if rank in relays else [] for rank in range(world.size)
        ]
        for rank, results in enumerate(world.exchange(parcels)):
            for number, result in results if rank and results else ():
                future = relays[rank].pending.pop(number)
                future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
        if finished:
            return
        time.sleep(_TICK)


def serve_first_rank(world: Ranks, loop: BackgroundLoop, pool: Pool) -> None:
    """The other ranks' side."""
    results: SimpleQueue[tuple[int, Any]] = SimpleQueue()

    async def answer(number: int, request: Request) -> None:
        try:
            results.put((number, await pool.generate(request)))
        except Exception as error:
            results.put((number, error))

    while (requests := world.exchange([_drain(results), *[None] * (world.size - 1)])[0]) is not None:
        for number, request in requests:
            loop.submit(answer(number, request))


def _drain(queue: SimpleQueue[Any]) -> list[Any]:
    return [queue.get() for _ in range(queue.qsize())]
