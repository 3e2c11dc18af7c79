"""An engine that takes turns with the trainer on one device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from torch import nn

from lightning_rollout.engines import Engine
from lightning_rollout.engines.pool import Pool
from lightning_rollout.errors import InputError
from lightning_rollout.memory import release_cached_memory
from lightning_rollout.services import Site
from lightning_rollout.training.offload import Offload, local, optimized, optimizer_tensors, weight_tensors
from lightning_rollout.training.strategies import engine_dtype, world


class ColocatedEngine:
    def __init__(
        self, engine: Engine, model: nn.Module, trainer: Trainer, pool: Pool, site: Site, offload: str | None
    ) -> None:
        self._engine, self._model, self._trainer, self._offload = engine, model, trainer, offload
        self._device, self._world = trainer.strategy.root_device, world(trainer)
        self._away = Offload(self._device)
        self._borrowed = engine.started  # whoever started it closes it
        self._pool, self._site, self._own = pool, site, [trainer.global_rank]
        self.other_engines = range(0, trainer.world_size, engine.team_size)[1:]  # the later ranks that own one
        pool.add({trainer.global_rank: engine})

    def own_share(self, places: list[int]) -> list[int]:
        """A team's first rank gets all of its engine's share."""
        engine, member = divmod(self._trainer.global_rank, self._engine.team_size)
        return [] if member else places[engine :: 1 + len(self.other_engines)]

    def start(self, max_model_len: int, record_routing: bool, processor: Any) -> None:
        engine, trainer = self._engine, self._trainer
        if self._borrowed:
            if record_routing and not engine.records_routing:
                raise InputError("`replay_routing` needs an engine that was started with `record_routing=True`.")
            engine.forget_base()  # a checkpoint may have changed it
            return
        log_path = self._site.log_dir and self._site.log_dir / f"engine-{trainer.global_rank}.log"
        rank_zero_info(f"Starting the {engine.name} engine" + (f". Its log is {log_path}" if log_path else ""))
        release_cached_memory(self._device)
        # Adam's two moments appear at the first step, and must not take memory that the engine wakes into.
        reserved = 0 if self._offload else self._optimizer_bytes_to_come()
        with self._world.together(), self._making_room():
            self._move_weights_out()
            settings = (max_model_len, engine_dtype(trainer), reserved, log_path)
            options = {"device": self._device, "record_routing": record_routing, "processor": processor}
            engine.start(self._model, *settings, **options)
            engine.sleep()  # a resumed run may train before it generates

    @contextmanager
    def awake(self) -> Iterator[dict[str, float]]:
        """Awake with the trainer's present weights. Yields the seconds of each phase, complete after the block.

        The weights are pushed every time: callbacks such as weight averaging change them between optimizer steps.
        """
        engine, seconds = self._engine, dict.fromkeys(("wake", "sync", "sleep"), 0.0)
        mark = time.perf_counter()

        def lap(phase: str) -> None:
            nonlocal mark
            seconds[phase] += (now := time.perf_counter()) - mark
            mark = now

        if self._device.type == "cuda":
            release_cached_memory(self._device)
        with self._making_room():
            with self._world.together():
                engine.wake_weights()
            lap("wake")
            with self._world.together():
                engine.load_weights(self._model, self._trainer.global_step)
                lap("sync")
                self._move_weights_out()
            with self._world.together():
                engine.wake_kv_cache()
            lap("wake")
            self._site.loop.submit(self._pool.resume(self._own)).result()
            yield seconds
            mark = time.perf_counter()
            self._site.loop.submit(self._pool.pause(self._own)).result()
            with self._world.together():
                engine.sleep()
        lap("sleep")

    def close(self) -> None:
        if not self._borrowed:
            self._engine.close()

    @contextmanager
    def _making_room(self) -> Iterator[None]:
        try:
            if self._offload:
                self._away.move_out(optimizer_tensors(self._trainer))
            yield
        except BaseException:
            self.close()  # it may be awake, in the memory that the trainer's state must come back to
            raise
        finally:
            self._away.move_back()

    def _move_weights_out(self) -> None:
        if self._offload == "all":
            self._away.move_out(weight_tensors(self._trainer))

    def _optimizer_bytes_to_come(self) -> int:
        return sum(
            2 * local(parameter).nbytes
            for optimizer in self._trainer.optimizers
            for parameter in optimized(optimizer)
            if parameter.requires_grad and parameter.device == self._device and not optimizer.state.get(parameter)
        )
