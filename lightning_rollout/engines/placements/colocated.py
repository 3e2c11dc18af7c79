"""An engine that takes turns with the trainer on one device, and is started again if it dies or hangs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import nn

from lightning_rollout.engines import Engine
from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.services import RunContext
from lightning_rollout.errors import EngineError, EngineLostError, InputError, with_notes
from lightning_rollout.strategies.kinds import engine_dtype, uses_deepspeed, world
from lightning_rollout.strategies.offload import Offload, gradient_tensors, local, optimizer_tensors, weight_tensors
from lightning_rollout.strategies.signals import stop_if_terminated
from lightning_rollout.training.memory_plan import optimizer_bytes_to_come
from lightning_rollout.utils.memory import free_bytes, release_cached_memory

_SLACK = 1 << 30  # for a reloading layer, and an engine's memory that no sleep frees


class ColocatedEngine:
    def __init__(
        self,
        engine: Engine,
        model: nn.Module,
        trainer: Trainer,
        pool: Pool,
        context: RunContext,
        offload: str | None,
        sequences: int,
    ) -> None:
        self._sequences = sequences
        self._engine, self._model, self._trainer, self._offload = engine, model, trainer, offload
        self._device, self._world = trainer.strategy.root_device, world(trainer)
        self._away = Offload(self._device)
        self._borrowed = engine.started  # whoever started it closes it
        self._pool, self._context, self._own = pool, context, [trainer.global_rank]
        self.other_engines = range(0, trainer.world_size, engine.team_size)[1:]  # the later ranks that own one
        self._losses = 0  # since the last rollout without one
        pool.add({trainer.global_rank: engine})

    def own_share(self, places: list[int]) -> list[int]:
        """A team's first rank gets all of its engine's share."""
        engine, member = divmod(self._trainer.global_rank, self._engine.team_size)
        return [] if member else places[engine :: 1 + len(self.other_engines)]

    @property
    def stalled(self) -> bool:
        """Whether this rank's requests wait for `revive`."""
        return self._pool.members[self._own[0]].lost is not None

    def start(self, max_model_len: int, record_routing: bool, processor: Any) -> None:
        engine, trainer = self._engine, self._trainer
        if self._borrowed:
            if record_routing and not engine.records_routing:
                raise InputError("`replay_routing` needs an engine that was started with `record_routing=True`.")
            engine.forget_base()  # a checkpoint may have changed it
            return
        log_path = self._context.log_dir and self._context.log_dir / f"engine-{trainer.global_rank}.log"
        rank_zero_info(f"Starting the {engine.name} engine" + (f". Its log is {log_path}" if log_path else ""))
        with self._cleaning_up(), self._world.together():
            engine.start(
                self._model,
                max_model_len,
                engine_dtype(trainer),
                self._make_room(),
                log_path,
                device=self._device,
                record_routing=record_routing,
                processor=processor,
                max_sequences=self._sequences,
            )
            engine.sleep()  # a resumed run may train before it generates
        if engine.sizes:
            rank_zero_info(engine.sizes)

    @contextmanager
    def awake(self) -> Iterator[dict[str, float]]:
        """Awake with the trainer's present weights. Yields the seconds of each phase, complete after the block.

        The weights are pushed every time: callbacks such as weight averaging change them between optimizer steps.
        """
        losses, self._seconds = self._losses, dict.fromkeys(("wake", "sync", "sleep"), 0.0)
        with self._cleaning_up():
            self._wake()
            yield self._seconds
            self._sleep()
        self._losses = 0 if self._losses == losses else self._losses

    def revive(self) -> None:
        """All ranks take part, since a new engine needs everyone's shards. Interrupted requests then go on."""
        if all(self._world.gather(not self.stalled or self._pool.is_forgiven(self._own[0]))):
            self._losses = 0
        self._sleep()
        self._wake()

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
                self._count_loss(error)
                self._move_weights_out()  # the other ranks' engines finish waking before they can sleep
                self._sleep()
        self._context.loop.submit(self._pool.resume(self._own)).result()

    def _load(self) -> None:
        engine = self._engine
        with self._phase("wake"):
            if self._device.type == "cuda":
                release_cached_memory(self._device)
            self._move_optimizer_out()
            self._move_gradients_out_if_needed()
            with self._world.together():
                engine.wake_weights()
        with self._phase("sync"), self._world.together():
            engine.load_weights(self._model, self._trainer.global_step)
        with self._phase("wake"), self._world.together():
            self._move_weights_out()
            engine.wake_kv_cache()

    def _sleep(self) -> None:
        """An engine that dies now has given all its results, and is started again at the next wake."""
        with self._phase("sleep"):
            self._context.loop.submit(self._pool.pause(self._own)).result()
            try:
                with self._world.together():
                    if self._engine.started:
                        self._engine.sleep()
            except EngineLostError as error:
                self._count_loss(error)
            self._away.move_back()

    def _restart_if_lost(self) -> None:
        with self._world.together():
            if not self._engine.started:
                self._engine.restart(self._model, self._make_room())
                self._engine.sleep()
                self._away.move_back()
                self._context.loop.call(partial(self._pool.add, dict.fromkeys(self._own, self._engine)))

    def _count_loss(self, error: EngineLostError) -> None:
        stop_if_terminated(self._trainer)  # a scheduler's SIGTERM reaches the engine too
        self._losses += 1
        if self._losses > (most := self._engine.max_restarts):
            raise EngineError(
                f"An engine failed, after {most} restarts (`max_restarts`). {with_notes(error)}"
            ) from None
        rank_zero_warn(f"An engine failed, and is started again ({self._losses} of {most}). {with_notes(error)}")

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - began

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()  # it may be awake, in the memory that the trainer's state must come back to
            raise
        finally:
            self._away.move_back()

    def _make_room(self) -> int:
        """For an engine to start. Returns the bytes that it must leave free."""
        release_cached_memory(self._device)
        self._move_optimizer_out()
        self._move_weights_out()
        self._away.move_out(gradient_tensors(self._trainer))
        # What appears at the first step must not take memory that the engine wakes into.
        optimizer = 0 if self._offload else optimizer_bytes_to_come(self._trainer)
        return optimizer + self._deepspeed_gradient_bytes()

    def _move_optimizer_out(self) -> None:
        if self._offload:
            self._away.move_out(optimizer_tensors(self._trainer))

    def _move_weights_out(self) -> None:
        if self._offload == "all":
            self._away.move_out(weight_tensors(self._trainer))

    def _move_gradients_out_if_needed(self) -> None:
        """They are alive in a validation between accumulated batches, and under manual optimization."""
        if self._device.type == "cuda" and free_bytes(self._device) < self._engine.bytes_to_wake + _SLACK:
            self._away.move_out(gradient_tensors(self._trainer))

    def _deepspeed_gradient_bytes(self) -> int:
        """Between accumulated batches it holds them itself, where they cannot be moved out."""
        trainer = self._trainer
        if not uses_deepspeed(trainer) or trainer.accumulate_grad_batches == 1:
            return 0
        return sum(local(weight).nbytes for weight in trainer.lightning_module.parameters() if weight.requires_grad)
