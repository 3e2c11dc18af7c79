"""Prompts in, scored groups out. It knows nothing of Lightning."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning_rollout.engines.pool import Pool
from lightning_rollout.records import Completion, Episode, Group, Prompt, Request, Sampling, derive_seed
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.services import ReferenceService
from lightning_rollout.utils.background import BackgroundLoop
from lightning_rollout.workflows.episode_runner import EpisodeRunner

_PROBES = 8
_PROBE_TOKENS = 4


@dataclass(frozen=True)
class Order:
    """What to collect for each prompt."""

    sampling: Sampling
    num_generations: int
    seed: int
    training: bool
    trainer_state: Any  # for seeds, and for TRL rewards that ask


class Collector:
    """Plays and scores groups on the event loop.

    Args:
        needs_rewards: Whether the algorithm learns from them, as distillation does not.
    """

    def __init__(
        self,
        *,
        loop: BackgroundLoop,
        pool: Pool,
        runner: EpisodeRunner,
        scorer: Scorer,
        reference: ReferenceService | None,
        needs_rewards: bool,
    ) -> None:
        self._loop = loop
        self._pool = pool
        self._runner = runner
        self._scorer = scorer
        self._reference = reference
        self._needs_rewards = needs_rewards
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
        """Stops the run if most rewards, episodes or tool calls have failed."""
        only_source = order.training and self._needs_rewards and not self._scorer.rewards
        self._scorer.review()
        self._runner.review(groups, must_score=only_source)

    async def probe(self, order: Order) -> list[Completion]:
        """A few tokens from each engine, which are fresh even if all that will be trained on is not."""
        sampling = replace(order.sampling, max_tokens=min(order.sampling.max_tokens, _PROBE_TOKENS))
        prompt_ids = self._runner.renderer.codec.encode_text("The")[-1:]
        step = order.trainer_state.global_step
        requests = [Request(prompt_ids, sampling, derive_seed(order.seed, step, one)) for one in range(_PROBES)]
        return await self._pool.ask_each(requests)

    async def add_reference(self, group: Group, sampling: Sampling) -> None:
        """The logprobs of a reference that runs elsewhere, if there is one."""
        if self._reference is None:
            return
        whole = sampling.untruncated()
        calls = [self._reference.logprobs(turn, whole) for episode in group.episodes for turn in episode.turns]
        scores = iter(await asyncio.gather(*calls))
        for episode in group.episodes:
            episode.turns = [replace(turn, ref_logprobs=next(scores)) for turn in episode.turns]

    async def close(self) -> None:
        for future in list(self._running):
            future.cancel()
        self._scorer.close()
        await self._runner.close()

    async def _group(self, prompt: Prompt, order: Order) -> Group:
        """Scored as soon as it is complete, while the engine goes on with the others."""
        group = Group(prompt, [])
        row = (prompt.source, prompt.index) if prompt.source else prompt.index
        key = (order.seed, order.training, order.trainer_state.global_step, prompt.epoch, row)
        task_key = key if order.training else (row,)  # every evaluation meets the same tasks
        task_seed = derive_seed(*task_key) % 2**31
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
        if order.training:
            await self.add_reference(group, order.sampling)
        return group
