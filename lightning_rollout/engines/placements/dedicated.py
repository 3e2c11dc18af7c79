"""Supplies engines on other devices with the trainer's weights. All ranks call it, and the first acts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from lightning_rollout.engines.placements.replicas import ReplicaSet
from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.protocols import Host, Placement, Replica, WeightTransport
from lightning_rollout.engines.spec import ModelSpec
from lightning_rollout.engines.transfer import Transfer, transfers
from lightning_rollout.errors import EngineError
from lightning_rollout.services import RunContext
from lightning_rollout.weights.export import Export

if TYPE_CHECKING:
    from lightning_rollout.engines.dedicated import DedicatedEngine


class Wave(NamedTuple):
    """Replicas that take weights together, while the others serve."""

    indices: list[int]
    serves_adapter: bool
    needs_base: bool


class DedicatedPlacement(Placement):
    def __init__(self, engine: "DedicatedEngine", host: Host, pool: Pool, context: RunContext) -> None:
        self._engine = engine
        self._host = host
        self._pool = pool
        self._context = context
        self._ranks = host.ranks
        self._is_first = host.ranks.rank == 0
        self._dtype = engine.weight_dtype(host.dtype)
        self._replicas = ReplicaSet(engine, host, pool, context.loop)
        self._transport: WeightTransport[Any] | None = None
        self._has_base: WeakSet[Replica] = WeakSet()
        self._is_open = False
        self._has_synced = False
        self.other_engines = range(0)

    def own_share(self, places: list[int]) -> list[int]:
        return places if self._is_first else []

    @property
    def stalled(self) -> bool:
        return self._pool.stalled

    def start(self, max_model_len: int, record_routing: bool, processor: Any, max_sequences: int) -> None:
        engine = self._engine
        spec = ModelSpec.of(
            self._host.model,
            device=self._host.device,
            dtype=self._dtype,
            max_model_len=engine.max_model_len or max_model_len,
            record_routing=record_routing,
            processor=processor,
        )
        noun = "engine" if engine.replicas == 1 else "engines"
        self._host.info(f"Starting {engine.replicas} {engine.name} {noun}")
        with self._ranks.together():
            if self._is_first:
                self._is_open = True
                self._transport = engine.open(spec, self._context)
                self._replicas.start()

    @contextmanager
    def awake(self) -> Iterator[dict[str, float]]:
        """The replicas go on serving afterwards."""
        began = time.perf_counter()
        self.revive()
        yield {"sync": time.perf_counter() - began}

    def revive(self) -> None:
        """Sends the weights. Replicas that have been replaced join here. If none is left, it waits for one."""
        export = Export(self._host.model, self._host.device)
        while True:
            with self._ranks.together():
                waves = self._plan() if self._is_first else []
            for wave in self._ranks.gather(waves)[0]:
                with self._ranks.together():
                    if self._is_first:
                        self._send_wave(export, wave)
                    else:
                        self._give_shards(export, wave)
            if not self._ranks.gather(self._pool.stalled)[0]:
                self._has_synced = True
                return

    def metrics(self) -> dict[int, dict[str, float]]:
        return self._context.loop.call(self._pool.metrics)

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self._context.loop.call(partial(self._pool.fail, EngineError("The run has ended.")))
        self._replicas.close()
        if self._transport:
            self._transport.close()
        self._engine.close()

    def _plan(self) -> list[Wave]:
        self._replicas.refresh()
        replicas = self._replicas.running
        # Newcomers go first, since they serve nobody yet and then count towards `min_serving`.
        order = sorted(replicas, key=lambda index: (replicas[index].version is not None, index))
        size = max(1, len(order) - self._engine.min_serving)
        serves_adapter = all(replica.serves_adapter for replica in replicas.values())
        waves = []
        for start in range(0, len(order), size):
            indices = sorted(order[start : start + size])
            needs_base = any(replicas[index] not in self._has_base for index in indices)
            waves.append(Wave(indices, serves_adapter, needs_base))
        return waves

    def _send_wave(self, export: Export, wave: Wave) -> None:
        loop = self._context.loop
        loop.submit(self._pool.pause(wave.indices)).result()
        for transfer in self._transfers(export, wave):
            try:
                self._send(self._not_lost(wave), transfer)
            finally:
                transfer.finish_buckets()
        loaded = self._not_lost(wave)
        for index in loaded:
            replica = self._replicas.running[index]
            replica.version = self._host.version
            self._has_base.add(replica)
        loop.submit(self._pool.resume(loaded)).result()

    def _give_shards(self, export: Export, wave: Wave) -> None:
        """The later ranks take part only where the model is split."""
        for transfer in self._transfers(export, wave):
            transfer.finish_buckets()

    def _send(self, indices: list[int], transfer: Transfer) -> None:
        if not indices:
            return
        assert self._transport is not None
        failures = self._transport.send([self._replicas.running[index] for index in indices], transfer)
        for index, failure in zip(indices, failures, strict=True):
            if failure is None:
                continue
            if not self._has_synced:  # then another replica would fare no better
                raise failure
            self._context.loop.call(partial(self._pool.lose, index, failure))  # it may be half loaded

    def _transfers(self, export: Export, wave: Wave) -> Iterator[Transfer]:
        return transfers(export, self._dtype, self._engine.buffer_bytes, wave.serves_adapter, wave.needs_base)

    def _not_lost(self, wave: Wave) -> list[int]:
        return [index for index in wave.indices if not self._pool.members[index].lost]
