"""A rank's turn at generating: the engine and the reward models come in, collect, and leave again."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

from lightning.pytorch import Trainer

from lightning_rollout.background import BackgroundLoop
from lightning_rollout.collector import Collector, Order
from lightning_rollout.engines import Engine
from lightning_rollout.engines.pool import Pool
from lightning_rollout.records import Group, Prompt, Sampling
from lightning_rollout.rewards.model import RewardModel
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.training.colocation import ColocatedEngine
from lightning_rollout.training.display import generation_bar
from lightning_rollout.training.frozen import Frozen
from lightning_rollout.training.policy_setup import Policy
from lightning_rollout.training.strategies import world
from lightning_rollout.workflows.player import Player


@dataclass
class Turn:
    """One wake of the engine, and what it has collected on this rank."""

    generation: "Generation"
    order: Order
    groups: list[Group] = field(default_factory=list)
    seconds: Counter[str] = field(default_factory=Counter)

    def collect(self, prompts: dict[int, Prompt]) -> dict[int, Group]:
        """All ranks give the same prompts, by their places. Each gets the groups of those that fell to its engine."""
        generation = self.generation
        trainer, places = generation.trainer, generation.own_share(list(prompts))
        with world(trainer).together(), generation_bar(trainer, len(places) * self.order.num_generations) as advance:
            groups, seconds = generation.collector.collect([prompts[place] for place in places], self.order, advance)
        self.groups += groups
        self.seconds.update(seconds)
        return dict(zip(places, groups, strict=True))


@dataclass
class Generation:
    trainer: Trainer
    policy: Policy
    engine: Engine
    player: Player
    scorer: Scorer
    offload: str | None
    started: bool = False
    _cleanup: ExitStack = field(default_factory=ExitStack)

    @property
    def other_engines(self) -> range:
        """The ranks after the first that own one."""
        return range(0, self.trainer.world_size, self.engine.team_size)[1:]

    def own_share(self, places: list[int]) -> list[int]:
        """A team's first rank gets all of its engine's share."""
        engine, member = divmod(self.trainer.global_rank, self.engine.team_size)
        return [] if member else places[engine :: 1 + len(self.other_engines)]

    def start(self, max_model_len: int, record_routing: bool) -> None:
        """When the model is on its device and a checkpoint has been restored."""
        trainer, policy, keep = self.trainer, self.policy, self._cleanup.enter_context
        policy.ready(bool(self.offload))
        device, funcs = trainer.strategy.root_device, [reward.func for reward in self.scorer.rewards]
        models = {func.model.to(device) for func in funcs if isinstance(func, RewardModel)}
        self._reward_models = [keep(closing(Frozen(model, device, bool(self.offload)))) for model in models]
        self._colocated = keep(closing(ColocatedEngine(self.engine, policy.model, trainer, self.offload)))
        with self._reward_models_present():  # so that the engine leaves room for them
            self._colocated.start(max_model_len, record_routing, policy.codec.vision and policy.codec.vision.processor)
        self.loop, self.pool = keep(closing(BackgroundLoop())), Pool({trainer.global_rank: self.engine})
        self._cleanup.callback(lambda: wait([self.loop.submit(self.player.close())], timeout=5))
        self.collector, self.started = Collector(self.loop, self.pool, self.player, self.scorer, policy.algorithm), True

    @contextmanager
    def turn(self, sampling: Sampling, count: int, seed: int) -> Iterator[Turn]:
        trainer = self.trainer
        state = SimpleNamespace(
            global_step=trainer.global_step, max_steps=trainer.max_steps, epoch=trainer.current_epoch
        )
        turn, own = Turn(self, Order(sampling, count, seed, trainer.training, state)), [trainer.global_rank]
        with self._reward_models_present(), self._colocated.awake() as engine_seconds:
            self.loop.submit(self.pool.resume(own)).result()
            yield turn
            self.loop.submit(self.pool.pause(own)).result()
        turn.seconds.update(engine_seconds)

    def close(self) -> None:
        self._cleanup.close()

    @contextmanager
    def _reward_models_present(self) -> Iterator[None]:
        with ExitStack() as present:
            for model in self._reward_models:
                present.enter_context(model.present())
            yield
