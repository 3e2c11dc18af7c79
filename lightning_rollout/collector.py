"""Prompts in, scored groups out. It knows nothing of Lightning."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import count
from typing import Any

from lightning_rollout.algorithms import PolicyGradient
from lightning_rollout.background import BackgroundLoop
from lightning_rollout.chat.codec import Codec
from lightning_rollout.engines import Engine
from lightning_rollout.records import Completion, Episode, Group, Prompt, Sampling
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.workflows.single_turn import single_turn


@dataclass(frozen=True)
class Order:
    """What to collect for each prompt."""

    sampling: Sampling
    num_generations: int
    seed_key: tuple[object, ...]  # differs between runs and steps
    trainer_state: Any = None  # for TRL rewards that ask
    on_episode: Callable[[], object] = lambda: None


def derive_seed(*key: object) -> int:
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=7).digest())


class Collector:
    def __init__(
        self, engine: Engine, codec: Codec, scorer: Scorer, algorithm: PolicyGradient, engine_index: int
    ) -> None:
        self._engine, self._codec, self._scorer, self._algorithm = engine, codec, scorer, algorithm
        self._engine_index = engine_index
        self._loop = BackgroundLoop()
        self._generated_at = 0.0

    def collect(self, prompts: Sequence[Prompt], order: Order) -> tuple[list[Group], dict[str, float]]:
        """Also returns the seconds spent generating, and those spent waiting for rewards after that."""
        began = self._generated_at = time.perf_counter()
        groups = self._loop.run(self._collect(prompts, order))
        return groups, {"generate": self._generated_at - began, "reward": time.perf_counter() - self._generated_at}

    def close(self) -> None:
        self._loop.close()

    async def _collect(self, prompts: Sequence[Prompt], order: Order) -> list[Group]:
        return await asyncio.gather(*(self._group(prompt, order) for prompt in prompts))

    async def _group(self, prompt: Prompt, order: Order) -> Group:
        """Scored as soon as it is complete, while the engine goes on with the others."""
        episodes = await asyncio.gather(
            *(self._episode(prompt, sample, order) for sample in range(order.num_generations))
        )
        group = Group(prompt, episodes)
        await self._scorer.score(group, order.trainer_state, self._loop.run_in_caller)
        algorithm, limit = self._algorithm, order.sampling.max_tokens
        advantages = algorithm.advantages([algorithm.shaped_reward(episode, limit) for episode in episodes])
        for episode, advantage in zip(episodes, advantages, strict=True):
            episode.advantage = float(advantage)
        return group

    async def _episode(self, prompt: Prompt, sample: int, order: Order) -> Episode:
        turns = count()

        async def generate(prompt_ids: Sequence[int]) -> Completion:
            row = (prompt.source, prompt.index) if prompt.source else prompt.index
            seed = derive_seed(*order.seed_key, prompt.epoch, row, sample, next(turns))
            return replace(await self._engine.generate(prompt_ids, order.sampling, seed), engine=self._engine_index)

        episode = await single_turn(prompt, generate, self._codec)
        self._generated_at = time.perf_counter()
        order.on_episode()
        return episode
