"""Prompts in, scored groups out. It knows nothing of Lightning."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_rollout.algorithms import PolicyGradient
from lightning_rollout.background import BackgroundLoop
from lightning_rollout.engines.pool import Pool
from lightning_rollout.records import Episode, Group, Prompt, Sampling, derive_seed
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.workflows.player import Player


@dataclass(frozen=True)
class Order:
    """What to collect for each prompt."""

    sampling: Sampling
    num_generations: int
    seed: int
    training: bool
    trainer_state: Any  # for seeds, and for TRL rewards that ask


def set_advantages(group: Group, algorithm: PolicyGradient, max_length: int) -> None:
    advantages = algorithm.advantages([algorithm.shaped_reward(episode, max_length) for episode in group.episodes])
    for episode, advantage in zip(group.episodes, advantages, strict=True):
        episode.advantage = float(advantage)


class Collector:
    def __init__(
        self, loop: BackgroundLoop, pool: Pool, player: Player, scorer: Scorer, algorithm: PolicyGradient
    ) -> None:
        self._loop, self._pool, self._player, self._scorer, self._algorithm = loop, pool, player, scorer, algorithm
        self._generated_at = 0.0

    def collect(
        self, prompts: Sequence[Prompt], order: Order, on_episode: Callable[[], object]
    ) -> tuple[list[Group], dict[str, float]]:
        """Also returns the seconds spent generating, and those spent waiting for rewards after that."""
        began = self._generated_at = time.perf_counter()
        self._on_episode = on_episode
        groups = self._loop.run(self._collect(prompts, order))
        only_source = order.training and not self._scorer.rewards and self._algorithm.advantage != "ignored"
        self._player.review(groups, must_score=only_source)
        return groups, {"generate": self._generated_at - began, "reward": time.perf_counter() - self._generated_at}

    async def _collect(self, prompts: Sequence[Prompt], order: Order) -> list[Group]:
        return await asyncio.gather(*(self._group(prompt, order) for prompt in prompts))

    async def _group(self, prompt: Prompt, order: Order) -> Group:
        """Scored as soon as it is complete, while the engine goes on with the others."""
        group, row = Group(prompt, []), (prompt.source, prompt.index) if prompt.source else prompt.index
        key = (order.seed, order.training, order.trainer_state.global_step, prompt.epoch, row)
        # Every evaluation meets the same tasks.
        task_seed = derive_seed(*(key if order.training else [row])) % 2**31
        sample = partial(self._pool.generate, route=key, evaluation=not order.training)

        async def play(number: int) -> Episode:
            episode = await self._player.play(group, sample, order.sampling, (*key, number), task_seed)
            self._generated_at = time.perf_counter()
            self._on_episode()
            return episode

        group.episodes = await asyncio.gather(*map(play, range(order.num_generations)))
        await self._scorer.score(group, order.trainer_state, self._loop.run_in_caller)
        self._player.release(group)
        set_advantages(group, self._algorithm, order.sampling.max_tokens)
        return group
