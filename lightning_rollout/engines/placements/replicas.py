"""Keeps a dedicated engine's replicas alive: starts them, watches them and replaces them. On the first rank only."""

import asyncio
import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TYPE_CHECKING

from lightning_rollout.engines.health import RestartBudget, await_answer
from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.protocols import Host, Replica
from lightning_rollout.errors import EngineError, with_notes
from lightning_rollout.utils.background import BackgroundLoop

if TYPE_CHECKING:
    from lightning_rollout.engines.dedicated import DedicatedEngine

_CHECK_INTERVAL = 5.0


class ReplicaSet:
    def __init__(self, engine: "DedicatedEngine", host: Host, pool: Pool, loop: BackgroundLoop) -> None:
        self.running: dict[int, Replica] = {}  # by their index in the pool
        self._engine = engine
        self._host = host
        self._pool = pool
        self._loop = loop
        self._starting: dict[int, Future[Replica]] = {}
        self._restarts = [RestartBudget(engine.max_restarts) for _ in range(engine.replicas)]
        self._latest_cause = ""
        self._closed = False

    def start(self) -> None:
        for index in range(self._engine.replicas):
            self._start_replica(index)
        for started in self._starting.values():
            started.result()
        self._loop.submit(self._watch())

    def refresh(self) -> None:
        """Before a sync: replaces those that are lost, and admits those that are ready. With none, it waits for one."""
        self._loop.submit(self._check_all(list(self.running))).result()
        self._loop.call(self._retire_lost)
        for index in self.running:  # they have lasted since the previous sync
            self._restarts[index].reset()
        self._admit_started()
        while not self.running:
            if not self._starting:
                most = self._engine.max_restarts
                raise EngineError(f"No engine is left, after up to {most} restarts of each. {self._latest_cause}")
            wait(self._starting.values(), return_when=FIRST_COMPLETED)
            self._admit_started()

    def close(self) -> None:
        self._closed = True
        ready = [started.result() for started in self._starting.values() if started.done() and not started.exception()]
        for replica in (*self.running.values(), *ready):
            replica.close()

    def _admit_started(self) -> None:
        for index, started in list(self._starting.items()):
            if not started.done():
                continue
            del self._starting[index]
            failure = started.exception()
            if failure:
                self._replace(index, failure)
            else:
                self.running[index] = started.result()
        newcomers = {index: replica for index, replica in self.running.items() if replica.version is None}
        self._loop.call(lambda: self._pool.add(newcomers))

    def _retire_lost(self) -> None:
        for index in list(self.running):
            cause = self._pool.members[index].lost
            if cause is None:
                continue
            self.running.pop(index).close()
            if self._pool.is_forgiven(index):
                self._restarts[index].reset()
            self._replace(index, cause)

    def _replace(self, index: int, cause: BaseException) -> None:
        self._latest_cause = with_notes(cause)
        self._restarts[index].note_failure()
        if self._restarts[index].is_spent:
            self._host.warn(f"Engine {index} failed, and is given up. {self._latest_cause}")
        else:
            self._host.warn(f"Engine {index} failed, and is replaced. {self._latest_cause}")
            self._start_replica(index)

    def _start_replica(self, index: int) -> None:
        started: Future[Replica] = Future()
        self._starting[index] = started

        def run() -> None:
            try:
                started.set_result(self._engine.start_replica(index))
            except BaseException as error:
                started.set_exception(error)

        threading.Thread(target=run, name="engine-start", daemon=True).start()

    async def _watch(self) -> None:
        """Finds a replica that hangs. One that is taking weights cannot answer, and is not asked."""
        while True:
            await asyncio.sleep(min(_CHECK_INTERVAL, self._engine.health_timeout))
            if self._closed:
                return
            await self._check_all([index for index, member in self._pool.members.items() if member.is_in_use])

    async def _check_all(self, indices: list[int]) -> None:
        await asyncio.gather(*(self._check(index) for index in indices))

    async def _check(self, index: int) -> None:
        replica = self.running.get(index)
        member = self._pool.members[index]
        if replica is None or member.lost:
            return
        seconds = self._engine.health_timeout
        try:
            await await_answer(replica.check(), seconds)
            return
        except EngineError as error:
            failure = error
        except TimeoutError:
            failure = EngineError(f"It did not answer for {seconds} s.")
        if self._pool.members[index] is member and member.is_in_use:
            self._pool.lose(index, failure)
