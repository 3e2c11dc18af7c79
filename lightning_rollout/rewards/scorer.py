"""Runs the rewards on a finished group, and sums them."""

import asyncio
import inspect
import warnings
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_rollout.errors import InputError, RewardError
from lightning_rollout.lookup import is_async
from lightning_rollout.records import Episode, Group
from lightning_rollout.rewards.functions import Reward
from lightning_rollout.rewards.time_limit import OutOfTime, call_with_time_limit

RunBlocking = Callable[[Callable[[], Any]], Awaitable[Any]]
_GROUPS_BEFORE_WARNING = 16


class Scorer:
    def __init__(self, rewards: list[Reward], timeout: float | None) -> None:
        self.rewards, self._timeout = rewards, timeout
        self._groups_seen = 0
        self._never_varied = {reward.name for reward in rewards}

    def check(self, source: str, table_name: str, columns: list[str]) -> None:
        rewards = [reward for reward in self.rewards if reward.applies_to(source)]
        if self.rewards and not rewards:
            named = sorted({str(reward.source) for reward in self.rewards})
            raise InputError(f"`reward_funcs` has rewards for the sets {named}, and none for {source or table_name!r}.")
        for reward in rewards:
            reward.check(columns, table_name)

    def keep_to(self, sources: Collection[str]) -> None:
        """Only the rewards of these sets are expected to vary in training."""
        self._never_varied &= {one.name for one in self.rewards if any(map(one.applies_to, sources))}

    async def score(self, group: Group, trainer_state: Any, run_blocking: RunBlocking) -> None:
        weights = {reward.name: reward.weight for reward in self.rewards}
        for episode in group.episodes:
            episode.scores = dict.fromkeys(weights) | episode.scores  # a workflow may have given its own
        group = replace(group, episodes=[episode for episode in group.episodes if episode.failure is None])
        rewards = [reward for reward in self.rewards if group.episodes and reward.applies_to(group.prompt.source)]
        calls = [(reward, *call) for reward in rewards for call in reward.calls(group, trainer_state)]
        finished = await asyncio.gather(*(self._run(*call, group, run_blocking) for call in calls))
        # Without a score that ran out of time, the sum would be a penalty that no reward gave.
        unfinished = {
            id(episode) for call, done in zip(calls, finished, strict=True) if not done for episode in call[1]
        }
        for episode in group.episodes:
            terms = [weights.get(name, 1.0) * score for name, score in episode.scores.items() if score is not None]
            episode.reward = sum(terms) if terms and id(episode) not in unfinished else None

    def warn_if_constant(self, groups: list[Group]) -> None:
        """Once, when enough training groups have been seen."""
        for group in groups:
            self._never_varied = {
                name
                for name in self._never_varied
                if len({episode.scores.get(name) for episode in group.episodes} - {None}) < 2
            }
        self._groups_seen += len(groups)
        if self._groups_seen >= _GROUPS_BEFORE_WARNING:
            for name in sorted(self._never_varied):
                warnings.warn(
                    f"Reward {name!r} has not varied within any of {self._groups_seen} groups, so it teaches nothing.",
                    stacklevel=1,
                )
            self._never_varied = set()

    async def _run(
        self, reward: Reward, episodes: list[Episode], call: Callable[[], Any], group: Group, run_blocking: RunBlocking
    ) -> bool:
        """Returns whether the call finished in time."""
        limit, finished = None, True
        try:
            # An async one needs no help from the trainer's thread, which may be training.
            blocking = partial(call_with_time_limit, call, self._timeout)
            result = call() if is_async(reward.func) else await run_blocking(blocking)
            if inspect.isawaitable(result):
                async with asyncio.timeout(self._timeout) as limit:
                    result = await result
        except (OutOfTime, Exception) as error:
            if not (isinstance(error, OutOfTime) or (limit and limit.expired())):
                raise RewardError(
                    f"Reward {reward.name!r} failed on row {group.prompt.index + 1}: {type(error).__name__}: {error}"
                ) from error
            warnings.warn(
                f"Reward {reward.name!r} was stopped after `reward_timeout`, {self._timeout} s.", stacklevel=1
            )
            finished = False
        scores = reward.scores(result, group) if finished else [None] * len(episodes)
        for episode, score in zip(episodes, scores, strict=True):
            episode.scores[reward.name] = score
        group.metrics.setdefault(f"rewards/{reward.name}/timeout_ratio", []).append(float(not finished))
        return finished
