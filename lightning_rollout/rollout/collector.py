"""Prompts in, scored groups out. It knows nothing of Lightning."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning_rollout.algorithms import PolicyGradient
from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.services import ReferenceService
from lightning_rollout.records import Completion, Episode, Group, Prompt, Request, Sampling, derive_seed
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.utils.background import BackgroundLoop
from lightning_rollout.workflows.episode_runner import EpisodeRunner

_PROBES, _PROBE_TOKENS = 8, 4


@dataclass(frozen=True)
class Order:
    """What to collect for each prompt."""

    sampling: Sampling
    num_generations: int
    seed: int
    training: bool
    trainer_state: Any  # for seeds, and for TRL rewards that ask


class Collector:
    def __init__(
        self,
        loop: BackgroundLoop,
        pool: Pool,
        runner: EpisodeRunner,
        scorer: Scorer,
        algorithm: PolicyGradient,
        reference: ReferenceService | None,
    ) -> None:
        self._loop, self._pool, self._runner, self._scorer = loop, pool, runner, scorer
        self._algorithm, self._reference = algorithm, reference
        self._on_episode: Callable[[], object] | None = None
        self._running: set[Future[Group]] = set()
        self.generated_at = 0.0  # when the latest episode ended

    def start(self, prompts: Sequence[Prompt], order: Order) -> list[Future[Group]]:
        """All in one turn of the loop, so that the engines batch them alike in every run."""
        started = self._loop.call(lambda: [self._loop.submit(self._group(prompt, order)) for prompt in prompts])
        for future in started:
            self._running.add(future)
            future.add_done_callback(self._running.discard)
        return started

    @contextmanager
    def counting(self, on_episode: Callable[[], object]) -> Iterator[None]:
        self._on_episode = on_episode
        try:
            yield
        finally:
            self._on_episode = None

    def review(self, groups: list[Group], order: Order) -> None:
        only_source = order.training and not self._scorer.rewards and self._algorithm.advantage != "ignored"
        self._scorer.review()
        self._runner.review(groups, must_score=only_source)

    async def probe(self, order: Order) -> list[Completion]:
        """A few tokens from each engine, which are fresh even if all that will be trained on is not."""
        sampling = replace(order.sampling, max_tokens=min(order.sampling.max_tokens, _PROBE_TOKENS))
        prompt_ids, step = self._runner.renderer.codec.encode_text("The")[-1:], order.trainer_state.global_step
        requests = [Request(prompt_ids, sampling, derive_seed(order.seed, step, one)) for one in range(_PROBES)]
        return await self._pool.ask_each(requests)

    async def complete(self, group: Group, sampling: Sampling, training: bool = True) -> None:
        """Adds to a scored group what training needs."""
        algorithm, episodes = self._algorithm, group.episodes
        advantages = algorithm.advantages([algorithm.shaped_reward(one, sampling.max_tokens) for one in episodes])
        for episode, advantage in zip(episodes, advantages, strict=True):
            episode.advantage = float(advantage)
        if self._reference and training:
            whole = replace(sampling, top_k=0, top_p=1.0)
            calls = [self._reference.logprobs(turn, whole) for episode in episodes for turn in episode.turns]
            scores = iter(await asyncio.gather(*calls))
            for episode in episodes:
                episode.turns = [replace(turn, ref_logprobs=next(scores)) for turn in episode.turns]

    async def close(self) -> None:
        for future in list(self._running):
            future.cancel()
        self._scorer.close()
        await self._runner.close()

    async def _group(self, prompt: Prompt, order: Order) -> Group:
        """Scored as soon as it is complete, while the engine goes on with the others."""
        group, row = Group(prompt, []), (prompt.source, prompt.index) if prompt.source else prompt.index
        key = (order.seed, order.training, order.trainer_state.global_step, prompt.epoch, row)
        # Every evaluation meets the same tasks.
        task_seed = derive_seed(*(key if order.training else [row])) % 2**31
        sample = partial(self._pool.generate, route=key, evaluation=not order.training)

        async def play(number: int) -> Episode:
            episode = await self._runner.play(group, sample, order.sampling, (*key, number), task_seed)
            self.generated_at = time.perf_counter()
            if self._on_episode:
                self._on_episode()
            return episode

        group.episodes = await asyncio.gather(*map(play, range(order.num_generations)))
        self._runner.settle(group, is_only_source=not self._scorer.rewards)
        await self._scorer.score(group, order.trainer_state, self._loop.run_in_caller)
        self._runner.release(group)
        await self.complete(group, order.sampling, order.training)
        return group
