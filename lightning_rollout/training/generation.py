"""A rank's turn at generating: the engine and the reward models come in, collect, and leave again."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

from lightning.pytorch import Trainer

from lightning_rollout.collector import Collector, Order
from lightning_rollout.engines import Engine
from lightning_rollout.records import Group, Prompt, Sampling
from lightning_rollout.rewards.model import RewardModel
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.training.colocation import ColocatedEngine
from lightning_rollout.training.display import generation_bar
from lightning_rollout.training.frozen import Frozen
from lightning_rollout.training.loaders import Collect
from lightning_rollout.training.policy_setup import Policy
from lightning_rollout.training.strategies import world


@dataclass
class Turn:
    """What one wake of the engine has collected on this rank."""

    collect: Collect
    groups: list[Group] = field(default_factory=list)
    seconds: Counter[str] = field(default_factory=Counter)


class Generation:
    def __init__(self, trainer: Trainer, policy: Policy, engine: Engine, scorer: Scorer, offload: str | None) -> None:
        self._trainer, self._policy, self._engine, self._scorer, self._offload = (
            trainer,
            policy,
            engine,
            scorer,
            offload,
        )
        self._cleanup = ExitStack()
        self.started = False

    def start(self, max_model_len: int, record_routing: bool) -> None:
        """When the model is on its device and a checkpoint has been restored."""
        trainer, policy, keep = self._trainer, self._policy, self._cleanup.enter_context
        policy.ready(bool(self._offload))
        device, funcs = trainer.strategy.root_device, [reward.func for reward in self._scorer.rewards]
        models = {func.model.to(device) for func in funcs if isinstance(func, RewardModel)}
        self._reward_models = [keep(closing(Frozen(model, device, bool(self._offload)))) for model in models]
        self._colocated = keep(closing(ColocatedEngine(self._engine, policy.model, trainer, self._offload)))
        with self._reward_models_present():  # so that the engine leaves room for them
            self._colocated.start(max_model_len, record_routing)
        parts = (self._engine, policy.codec, self._scorer, policy.algorithm, trainer.global_rank)
        self._collector, self.started = keep(closing(Collector(*parts))), True

    @contextmanager
    def turn(self, sampling: Sampling, count: int, seed: int) -> Iterator[Turn]:
        trainer, team_size = self._trainer, self._engine.team_size
        state = SimpleNamespace(
            global_step=trainer.global_step, max_steps=trainer.max_steps, epoch=trainer.current_epoch
        )
        engine, member = divmod(trainer.global_rank, team_size)

        def collect(prompts: dict[int, Prompt]) -> dict[int, Group]:
            """A team's first rank gets all of its engine's share."""
            places = [] if member else list(prompts)[engine :: trainer.world_size // team_size]
            with world(trainer).together(), generation_bar(trainer, len(places) * count) as advance:
                order = Order(sampling, count, (seed, trainer.training, trainer.global_step), state, advance)
                groups, seconds = self._collector.collect([prompts[place] for place in places], order)
            turn.groups += groups
            turn.seconds.update(seconds)
            return dict(zip(places, groups, strict=True))

        turn = Turn(collect)
        with self._reward_models_present(), self._colocated.awake() as engine_seconds:
            yield turn
        turn.seconds.update(engine_seconds)

    def close(self) -> None:
        self._cleanup.close()

    @contextmanager
    def _reward_models_present(self) -> Iterator[None]:
        with ExitStack() as present:
            for model in self._reward_models:
                present.enter_context(model.present())
            yield
