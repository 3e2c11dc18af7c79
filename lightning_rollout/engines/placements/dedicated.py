"""Keeps a fleet of engines alive, and supplied with the trainer's weights. All ranks call it, and the first acts."""

import asyncio
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from torch import nn

from lightning_rollout.engines.fleet import Fleet, Replica
from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.services import RunContext
from lightning_rollout.engines.spec import ModelSpec
from lightning_rollout.errors import EngineError, with_notes
from lightning_rollout.strategies.kinds import engine_dtype, world
from lightning_rollout.weights.export import Export
from lightning_rollout.weights.filling import Buckets, align

_CHECK_INTERVAL = 5.0


class DedicatedEngines:
    other_engines = range(0)  # on other ranks

    def __init__(self, fleet: Fleet, model: nn.Module, trainer: Trainer, pool: Pool, context: RunContext) -> None:
        self._fleet, self._model, self._trainer, self._pool, self._context = fleet, model, trainer, pool, context
        self._world, self._dtype = world(trainer), fleet.dtype or engine_dtype(trainer)
        self._replicas: dict[int, Replica] = {}
        self._starting: dict[int, Future[Replica]] = {}
        self._restarts: Counter[int] = Counter()
        self._has_base: set[Replica] = set()
        self._cause = ""  # of the latest loss
        self._opened = self._has_synced = False

    def own_share(self, places: list[int]) -> list[int]:
        return [] if self._world.rank else places

    @property
    def stalled(self) -> bool:
        return self._pool.stalled

    def start(self, max_model_len: int, record_routing: bool, processor: Any) -> None:
        fleet, device = self._fleet, self._context.device
        spec = ModelSpec.of(
            self._model, device, self._dtype, fleet.max_model_len or max_model_len, record_routing, processor
        )
        rank_zero_info(f"Starting {fleet.size} {fleet.name} engine{'s' * (fleet.size > 1)}")
        with self._world.together():
            if self._world.rank == 0:
                self._opened = True
                fleet.open(spec, self._context)
                for index in range(fleet.size):
                    self._start_replica(index)
                for started in list(self._starting.values()):
                    started.result()
                self._context.loop.submit(self._watch())

    @contextmanager
    def awake(self) -> Iterator[dict[str, float]]:
        """Serving the trainer's present weights. They go on serving afterwards."""
        began = time.perf_counter()
        self.revive()
        yield {"sync": time.perf_counter() - began}

    def revive(self) -> None:
        """Sends the weights. Engines that have been replaced join here. If none is left, it waits for one."""
        export = Export(self._model, self._context.device)
        while True:
            with self._world.together():
                waves = self._plan() if self._world.rank == 0 else []
            for wave, served, send_base in self._world.gather(waves)[0]:
                with self._world.together():
                    self._sync_wave(export, wave, served, send_base)
            if not self._world.gather(self._pool.stalled)[0]:
                self._has_synced = True
                return

    def close(self) -> None:
        if self._opened:
            self._opened = False
            self._context.loop.call(lambda: self._pool.fail(EngineError("The run has ended.")))
            done = [one.result() for one in self._starting.values() if one.done() and not one.exception()]
            for replica in (*self._replicas.values(), *done):
                replica.close()
            self._fleet.close()

    def _plan(self) -> list[tuple[list[int], bool, bool]]:
        """For each wave: its engines, whether they serve an adapter, and whether they need the base."""
        loop, fleet = self._context.loop, self._fleet
        loop.submit(self._check(list(self._replicas))).result()
        loop.call(self._retire_lost)
        self._restarts -= Counter({index: self._restarts[index] for index in self._replicas})
        while not self._admit_started():
            if not self._starting:
                raise EngineError(
                    f"No engine is left, after up to {fleet.max_restarts} restarts of each. {self._cause}"
                )
            wait(self._starting.values(), return_when=FIRST_COMPLETED)
        # Newcomers go first, since they serve nobody yet and then count towards `min_serving`.
        order = sorted(self._replicas, key=lambda index: (self._replicas[index].version is not None, index))
        size = max(1, len(order) - fleet.min_serving)
        waves = [sorted(order[start : start + size]) for start in range(0, len(order), size)]
        served = all(replica.serves_adapter for replica in self._replicas.values())
        return [(wave, served, not {self._replicas[index] for index in wave} <= self._has_base) for wave in waves]

    def _sync_wave(self, export: Export, wave: list[int], served: bool, send_base: bool) -> None:
        sends, loop, group = self._world.rank == 0, self._context.loop, export.layout.group
        if not sends and group is None:
            return
        if sends:
            loop.submit(self._pool.pause(wave)).result()
        size = align(min(self._fleet.buffer_bytes, export.size(self._dtype)))
        buffer = torch.empty(size, dtype=torch.uint8, device=self._context.device)
        for method, shards in export.loads(self._dtype, served, send_base).items():
            buckets = Buckets(buffer, shards, group, export.contents(self._dtype))
            try:
                if wave := [index for index in wave if sends and not self._pool.members[index].lost]:
                    failures = self._fleet.load([self._replicas[index] for index in wave], method, buckets)
                    for index, failure in zip(wave, failures, strict=True):
                        if failure and not self._has_synced:  # then another engine would fare no better
                            raise failure
                        if failure:  # it may be half loaded
                            loop.call(lambda: self._pool.lose(index, failure))  # noqa: B023
            finally:
                deque(buckets if group else (), maxlen=0)  # the other ranks need this one's shards to the end
        for index in wave:
            self._replicas[index].version = self._trainer.global_step
            self._has_base.add(self._replicas[index])
        if sends:
            loop.submit(self._pool.resume(wave)).result()

    def _admit_started(self) -> bool:
        """Returns whether there is any engine."""
        for index, started in list(self._starting.items()):
            if started.done():
                del self._starting[index]
                if failure := started.exception():
                    self._replace(index, failure)
                else:
                    self._replicas[index] = started.result()
        new = {index: one for index, one in self._replicas.items() if one.version is None}
        self._context.loop.call(lambda: self._pool.add(new))
        return bool(self._replicas)

    def _retire_lost(self) -> None:
        for index, replica in list(self._replicas.items()):
            if cause := self._pool.members[index].lost:
                self._has_base.discard(self._replicas.pop(index))
                replica.close()
                if self._pool.is_forgiven(index):
                    self._restarts[index] = 0
                self._replace(index, cause)

    def _replace(self, index: int, cause: BaseException) -> None:
        self._cause = with_notes(cause)
        self._restarts[index] += 1
        again = self._restarts[index] <= self._fleet.max_restarts
        warnings.warn(
            f"Engine {index} failed, and is {'replaced' if again else 'given up'}. {self._cause}", stacklevel=1
        )
        if again:
            self._start_replica(index)

    def _start_replica(self, index: int) -> None:
        started = self._starting[index] = Future()

        def run() -> None:
            try:
                started.set_result(self._fleet.start_replica(index))
            except BaseException as error:
                started.set_exception(error)

        threading.Thread(target=run, name="engine-start", daemon=True).start()

    async def _watch(self) -> None:
        """Finds an engine that hangs. One that is taking weights cannot answer."""
        while self._opened:
            await asyncio.sleep(min(_CHECK_INTERVAL, self._fleet.health_timeout))
            members = self._pool.members
            await self._check(
                [index for index, one in members.items() if self._opened and (one.serving or one.running)]
            )

    async def _check(self, indices: list[int]) -> None:
        async def check(index: int, replica: Replica | None) -> None:
            member, seconds = self._pool.members[index], self._fleet.health_timeout
            try:
                if replica and not member.lost:
                    await asyncio.wait_for(replica.check(), seconds)
            except (EngineError, TimeoutError) as error:
                if self._pool.members[index] is member and (member.serving or member.running):
                    self._pool.lose(index, error if str(error) else EngineError(f"It did not answer for {seconds} s."))

        await asyncio.gather(*(check(index, self._replicas.get(index)) for index in indices))
