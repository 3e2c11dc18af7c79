"""A rank's turn at generating: the engines and the reward models come in, collect, and leave again."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_rollout.engines import Engine
from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.services import RunContext, Service
from lightning_rollout.errors import EngineError
from lightning_rollout.monitoring.display import generation_bar
from lightning_rollout.records import Completion, Group, Prompt, Sampling
from lightning_rollout.rewards.model import RewardModel
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.rollout.collector import Collector, Order
from lightning_rollout.rollout.trainer_state import trainer_state
from lightning_rollout.strategies.host import TrainerHost
from lightning_rollout.strategies.kinds import local_log_dir, world
from lightning_rollout.strategies.signals import is_terminated, stop_if_terminated
from lightning_rollout.training.policy import Policy
from lightning_rollout.training.reference import Frozen
from lightning_rollout.utils.background import BackgroundLoop
from lightning_rollout.utils.memory import sparing_old_objects
from lightning_rollout.workflows.episode_runner import EpisodeRunner

Choose = Callable[[set[int]], list[int] | None]  # of all ranks' finished places: those to take, or None to wait
_TICK = 0.02


@dataclass
class Turn:
    """One wake of the engines, and what it has collected on this rank."""

    generation: "Generation"
    order: Order
    groups: list[Group] = field(default_factory=list)
    probes: list[Completion] = field(default_factory=list)
    seconds: Counter[str] = field(default_factory=Counter)

    def collect(self, prompts: dict[int, Prompt]) -> dict[int, Group]:
        """All ranks give the same prompts, by their places. Each gets the groups of those that fell to it."""
        return self.finish(self.start(prompts))[1]

    def start(self, prompts: dict[int, Prompt]) -> dict[int, Future[Group]]:
        places = self.generation.engines.own_share(list(prompts))
        started = self.generation.collector.start([prompts[place] for place in places], self.order)
        return dict(zip(places, started, strict=True))

    def finish(
        self, running: dict[int, Future[Group]], choose: Choose | None = None
    ) -> tuple[list[int], dict[int, Group]]:
        """Waits for all, or for those that `choose` names. Returns their places, and this rank's groups among them."""
        generation, began = self.generation, time.perf_counter()
        collector, ranks = generation.collector, world(generation.trainer)
        episodes = sum(not one.done() for one in running.values()) * self.order.num_generations
        with generation_bar(generation.trainer, episodes) as advance, collector.counting(advance):
            chosen = generation.wait(running, choose)
        groups = {place: running[place].result() for place in chosen if place in running}
        with ranks.together():
            collector.review(list(groups.values()), self.order)
        self.groups += groups.values()
        generated = max(began, collector.generated_at)
        self.seconds.update({"generate": generated - began, "reward": time.perf_counter() - generated})
        return chosen, groups


@dataclass
class Generation:
    trainer: Trainer
    policy: Policy
    engine: Engine
    runner: EpisodeRunner
    scorer: Scorer
    max_model_len: int
    offload: str | None
    record_routing: bool
    sequences: int  # that each engine generates at once
    started: bool = False
    _cleanup: ExitStack = field(default_factory=ExitStack)

    def start(self) -> None:
        """When the model is on its device and a checkpoint has been restored."""
        trainer, policy, keep = self.trainer, self.policy, self._cleanup.enter_context
        policy.ready(bool(self.offload))
        device, funcs = trainer.strategy.root_device, [reward.func for reward in self.scorer.rewards]
        models = {func.model.to(device) for func in funcs if isinstance(func, RewardModel)}
        self._reward_models = [keep(closing(Frozen(model, device, bool(self.offload)))) for model in models]
        self.loop, self.pool = keep(closing(BackgroundLoop())), Pool()
        devices = getattr(trainer.strategy, "parallel_devices", None) or [device]
        context = RunContext(device, devices, self.loop, local_log_dir(trainer), policy.codec.tokenizer)
        self.engines = self.engine.place(TrainerHost(trainer, policy.model, self.offload), self.pool, context)
        keep(closing(self.engines))
        with world(trainer).together():
            for part in {id(part): part for part in (policy.reference_service, *funcs)}.values():
                if self._collects and isinstance(part, Service):
                    keep(closing(part)).start(context)
        with self._reward_models_present():  # so that the engine leaves room for them
            processor = policy.codec.vision and policy.codec.vision.processor
            self.engines.start(self.max_model_len, self.record_routing, processor, self.sequences)
        parts = (self.runner, self.scorer, policy.algorithm, policy.reference_service)
        self.collector, self.started = Collector(self.loop, self.pool, *parts), True
        keep(sparing_old_objects(device))
        self._cleanup.callback(lambda: wait([self.loop.submit(self.collector.close())], timeout=5))

    @contextmanager
    def turn(self, sampling: Sampling, count: int, seed: int, probe: bool = False) -> Iterator[Turn]:
        """With `probe`, each engine also samples a few tokens under the new weights, for the logprob check."""
        trainer = self.trainer
        turn = Turn(self, Order(sampling, count, seed, trainer.training, trainer_state(trainer)))
        with self._reward_models_present(), self.engines.awake() as engine_seconds:
            probes = self.loop.submit(self.collector.probe(turn.order)) if probe and self._collects else None
            yield turn
            with world(trainer).together():
                turn.probes = probes.result() if probes else []
        turn.seconds.update(engine_seconds)

    def wait(self, running: dict[int, Future[Any]], choose: Choose | None = None, tick: float = _TICK) -> list[int]:
        """All ranks wait together, and run their sync rewards meanwhile. Engines that die are brought back."""
        ranks, finished, failures = world(self.trainer), set[int](), list[BaseException]()

        def note(place: int, future: Future[Any]) -> None:
            if failure := EngineError("The work was cancelled.") if future.cancelled() else future.exception():
                failures.append(failure)
            finished.add(place)
            self.loop.wake_helper()

        def must_meet() -> bool:
            return (
                len(finished) == len(running) or bool(failures) or self.engines.stalled or is_terminated(self.trainer)
            )

        for place, future in running.items():
            future.add_done_callback(partial(note, place))
        seconds = 0.0 if choose else None
        while True:
            self.loop.help(must_meet, seconds)
            report = (set(finished), self.engines.stalled, is_terminated(self.trainer))
            by_rank, stalled, terminated = zip(*ranks.gather(report), strict=True)
            if any(terminated):  # before any failure, which the same signal may have caused
                stop_if_terminated(self.trainer)
            with ranks.together():
                for failure in failures:
                    raise failure
            done, seconds = set[int]().union(*by_rank), tick if choose else None
            if any(stalled):
                self.engines.revive()
            elif (chosen := choose(done) if choose else sorted(done)) is not None:
                return chosen

    def close(self) -> None:
        self._cleanup.close()

    @property
    def _collects(self) -> bool:
        return bool(self.engines.own_share(list(range(self.trainer.world_size))))

    @contextmanager
    def _reward_models_present(self) -> Iterator[None]:
        with ExitStack() as present:
            for model in self._reward_models:
                present.enter_context(model.present())
            yield
