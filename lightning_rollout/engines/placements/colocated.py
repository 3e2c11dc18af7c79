"""An engine that takes turns with the trainer on one device, and is started again if it dies or hangs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning_rollout.engines.health import RestartBudget
from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.protocols import Host, Placement
from lightning_rollout.errors import EngineError, EngineLostError, InputError, with_notes
from lightning_rollout.services import RunContext

if TYPE_CHECKING:
    from lightning_rollout.engines.colocated import ColocatedEngine


class ColocatedPlacement(Placement):
    def __init__(self, engine: "ColocatedEngine", host: Host, pool: Pool, context: RunContext) -> None:
        self._engine = engine
        self._host = host
        self._pool = pool
        self._context = context
        self._ranks = host.ranks
        self._index = host.ranks.rank  # of its engine in the pool
        self._borrowed = engine.started  # whoever started it closes it
        self._restarts = RestartBudget(engine.max_restarts)  # since the last rollout without a failure
        self._seconds: dict[str, float] = {}
        self.other_engines = range(engine.team_size, host.ranks.size, engine.team_size)
        pool.add({self._index: engine})

    def own_share(self, places: list[int]) -> list[int]:
        """A team's first rank gets all of its engine's share."""
        team, member = divmod(self._ranks.rank, self._engine.team_size)
        if member:
            return []
        return places[team :: self._engine.count(self._ranks.size)]

    @property
    def stalled(self) -> bool:
        return self._pool.members[self._index].lost is not None

    def start(self, max_model_len: int, record_routing: bool, processor: Any, max_sequences: int) -> None:
        engine = self._engine
        host = self._host
        if self._borrowed:
            if record_routing and not engine.records_routing:
                raise InputError("`replay_routing` needs an engine that was started with `record_routing=True`.")
            engine.forget_base()  # a checkpoint may have changed it
            return
        log_path = self._context.log_path(f"engine-{self._index}.log")
        host.info(f"Starting the {engine.name} engine" + (f". Its log is {log_path}" if log_path else ""))
        with self._cleaning_up(), self._ranks.together():
            engine.start(
                host.model,
                max_model_len,
                dtype=host.dtype,
                reserved_bytes=host.make_room_to_start(),
                log_path=log_path,
                device=host.device,
                record_routing=record_routing,
                processor=processor,
                max_sequences=max_sequences,
            )
            engine.sleep()  # a resumed run may train before it generates
        if engine.sizes:
            host.info(engine.sizes)

    @contextmanager
    def awake(self) -> Iterator[dict[str, float]]:
        """The weights are pushed every time: callbacks such as weight averaging change them between optimizer steps."""
        earlier_failures = self._restarts.failures
        self._seconds = {"wake": 0.0, "sync": 0.0, "sleep": 0.0}
        with self._cleaning_up():
            self._wake()
            yield self._seconds
            self._sleep()
        if self._restarts.failures == earlier_failures:
            self._restarts.reset()

    def revive(self) -> None:
        """All ranks take part, since a new engine needs everyone's shards. Interrupted requests then go on."""
        is_blameless = not self.stalled or self._pool.is_forgiven(self._index)
        if all(self._ranks.gather(is_blameless)):
            self._restarts.reset()
        self._sleep()
        self._wake()

    def metrics(self) -> dict[int, dict[str, float]]:
        return {}

    def close(self) -> None:
        if not self._borrowed:
            self._engine.close()

    def _wake(self) -> None:
        while True:
            try:
                self._restart_if_lost()
                self._load()
                break
            except EngineLostError as error:
                self._count_failure(error)
                self._host.make_room_to_generate()  # the other ranks' engines finish waking before they can sleep
                self._sleep()
        self._context.loop.submit(self._pool.resume([self._index])).result()

    def _load(self) -> None:
        engine = self._engine
        host = self._host
        with self._timed("wake"):
            host.make_room_to_wake(engine.bytes_to_wake)
            with self._ranks.together():
                engine.wake_weights()
        with self._timed("sync"), self._ranks.together():
            engine.load_weights(host.model, host.version)
        with self._timed("wake"), self._ranks.together():
            host.make_room_to_generate()
            engine.wake_kv_cache()

    def _sleep(self) -> None:
        """An engine that dies now has given all its results, and is started again at the next wake."""
        with self._timed("sleep"):
            self._context.loop.submit(self._pool.pause([self._index])).result()
            try:
                with self._ranks.together():
                    if self._engine.started:
                        self._engine.sleep()
            except EngineLostError as error:
                self._count_failure(error)
            self._host.move_back()

    def _restart_if_lost(self) -> None:
        with self._ranks.together():
            if not self._engine.started:
                self._engine.restart(self._host.model, self._host.make_room_to_start())
                self._engine.sleep()
                self._host.move_back()
                self._context.loop.call(lambda: self._pool.add({self._index: self._engine}))

    def _count_failure(self, error: EngineLostError) -> None:
        self._host.stop_if_terminated()  # a scheduler's SIGTERM reaches the engine too
        self._restarts.note_failure()
        most = self._engine.max_restarts
        cause = with_notes(error)
        if self._restarts.is_spent:
            raise EngineError(f"An engine failed, after {most} restarts (`max_restarts`). {cause}") from None
        self._host.warn(f"An engine failed, and is started again ({self._restarts.failures} of {most}). {cause}")

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - began

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()  # it may be awake, in the memory that the trainer's state must come back to
            raise
        finally:
            self._host.move_back()
