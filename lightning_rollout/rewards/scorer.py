"""Runs the rewards on a finished group, and sums them."""

import asyncio
import inspect
import traceback
import warnings
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from lightning_rollout.errors import InputError, RewardError, did_you_mean, require_count, require_positive
from lightning_rollout.isolation.jobs import pack_job
from lightning_rollout.isolation.workers import Workers
from lightning_rollout.records import WORKFLOW_SCORE, Episode, Group
from lightning_rollout.rewards.calling import BuiltinReward, Reward, Rows
from lightning_rollout.rewards.model import RewardModel
from lightning_rollout.rewards.time_limit import OutOfTime, call_with_time_limit
from lightning_rollout.utils.failures import Failures
from lightning_rollout.utils.lookup import is_async

RunBlocking = Callable[[Callable[[], Any]], Awaitable[Any]]
_GROUPS_BEFORE_WARNING = 16
_FAILURES_TO_STOP = 3
_OF_ACCURACY = ("math", "exact_match", "accuracy_reward", "reasoning_accuracy_reward")  # the last two are TRL's


class Scorer:
    def __init__(
        self,
        rewards: list[Reward],
        timeout: float | None,
        isolate: bool | None = None,
        max_failure_ratio: float = 0.5,
        workers: int | None = None,
    ) -> None:
        require_positive("reward_timeout", timeout)
        if workers is not None:
            require_count("reward_workers", workers)
            if isolate is False:
                raise InputError("`reward_workers` asks for worker processes, and `isolate=False` forbids them.")
        self.rewards, self._timeout = rewards, timeout
        self._isolate = True if workers else isolate
        self._workers = Workers(workers or 1, eager=True)  # sync rewards may count on running one at a time
        self._in_trainer = asyncio.Lock()  # so that each call there is judged before the next begins
        self._awaited: Counter[str] = Counter()  # by reward: its async calls that are under way
        self._verdict: RewardError | None = None
        rule = ("their episodes are unscored", RewardError, max_failure_ratio, _FAILURES_TO_STOP)
        self._failures = {one.name: Failures(f"calls of reward {one.name!r}", *rule) for one in rewards}
        self._groups_seen = 0
        self._never_varied = {reward.name for reward in rewards}
        self._slots: dict[int, asyncio.Semaphore] = {}  # by function, which several data sets may share
        self.choose_main_reward(None, has_workflow=False)

    def choose_main_reward(
        self, choice: str | Mapping[str, str] | None, has_workflow: bool, pass_reward: float = 1.0
    ) -> None:
        """The one that decides pass@k and dynamic sampling: for all data sets, or for each by its name."""
        self._choice, self._has_workflow = choice, has_workflow
        self._passes_by_sum = pass_reward > 1  # no reward of accuracy reaches that alone
        self._main: dict[str, str | None] = {}  # by data set

    def check(self, source: str, table_name: str, columns: list[str], rows: Rows | None = None) -> None:
        rewards = [reward for reward in self.rewards if reward.applies_to(source)]
        if self.rewards and not rewards:
            named = sorted({str(reward.source) for reward in self.rewards})
            raise InputError(f"`reward_funcs` has rewards for the sets {named}, and none for {source or table_name!r}.")
        for reward in rewards:
            reward.check(columns, table_name, rows)
        self._main[source] = self._main_reward(source, rewards)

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
        # Without the score of a call that failed, the sum would be a penalty that no reward gave.
        unfinished = {
            id(episode) for call, done in zip(calls, finished, strict=True) if not done for episode in call[1]
        }
        main = self._main.get(group.prompt.source)
        for episode in group.episodes:
            terms = [weights.get(name, 1.0) * score for name, score in episode.scores.items() if score is not None]
            episode.reward = sum(terms) if terms and id(episode) not in unfinished else None
            # The default gives way to the sum on a row to which it does not apply, such as a coding task's.
            if main and (self._choice or episode.scores.get(main) is not None):
                episode.main_reward = main

    def review(self) -> None:
        """Stops the run if most calls of a reward have failed."""
        for failures in self._failures.values():
            failures.review()

    def close(self) -> None:
        self._workers.close()
        self._slots, self._in_trainer = {}, asyncio.Lock()  # they belong to one event loop
        self._verdict = None

    def is_isolated(self, reward: Reward) -> bool:
        """Whether it runs in a worker process."""
        if isinstance(reward.func, RewardModel) or is_async(reward.func):
            return False
        return isinstance(reward, BuiltinReward) if self._isolate is None else self._isolate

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

    def _main_reward(self, source: str, rewards: list[Reward]) -> str | None:
        names = {reward.name.removeprefix(f"{reward.source}/"): reward.name for reward in rewards}
        if self._has_workflow:
            names[WORKFLOW_SCORE] = WORKFLOW_SCORE
        if choice := self._choice.get(source) if isinstance(self._choice, Mapping) else self._choice:
            if choice not in names:
                where = f" for the set {source!r}" if source else ""
                raise InputError(
                    f"`main_reward` must be one of {list(names)}{where}, not {choice!r}.{did_you_mean(choice, names)}"
                )
            return names[choice]
        if len(names) < 2 or self._passes_by_sum:
            return None
        if accuracy := next((names[name] for name in _OF_ACCURACY if name in names), None):
            return accuracy
        if len(others := [names[name] for name in names if name != "format"]) == 1:
            return others[0]
        warnings.warn(
            f"pass@k and dynamic sampling go by the sum of {list(names)}. Set `main_reward` to the one that counts.",
            stacklevel=1,
        )
        return None

    def _slot(self, reward: Reward) -> Any:
        """A reward that takes only so many calls at once has them wait here, before their time begins to run."""
        if (most := getattr(reward.func, "max_calls", None)) is None:
            return nullcontext()
        return self._slots.setdefault(id(reward.func), asyncio.Semaphore(most))

    async def _run(
        self, reward: Reward, episodes: list[Episode], arguments: Any, group: Group, run_blocking: RunBlocking
    ) -> bool:
        """Returns whether the call gave scores."""
        failure, late = None, False
        try:
            async with self._slot(reward):
                result = await self._call(reward, arguments, run_blocking)
        except OutOfTime:
            failure, late = f"it was stopped after `reward_timeout`, {self._timeout} s.", True
        except (Exception, SystemExit) as error:
            failure = f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error, limit=-4))}"
        if self._verdict:
            raise self._verdict
        scores = [None] * len(episodes) if failure else reward.scores(result, episodes, group)
        for episode, score in zip(episodes, scores, strict=True):
            episode.scores[reward.name] = score
        for name, happened in (("timeout_ratio", late), ("error_ratio", failure and not late)):
            group.metrics.setdefault(f"rewards/{reward.name}/{name}", []).append(float(bool(happened)))
        self._failures[reward.name].note(failure and f"On row {group.prompt.index + 1}: {failure}")
        if failure:
            self._judge(reward)
        return not failure

    def _judge(self, reward: Reward) -> None:
        """At once, since a rollout's worth of calls that hang would take hours."""
        running = self._workers.busy if self.is_isolated(reward) else self._awaited[reward.name]
        try:
            self._failures[reward.name].review_early(running)
        except RewardError as error:
            self._verdict = error
            raise

    async def _call(self, reward: Reward, arguments: dict[str, Any], run_blocking: RunBlocking) -> Any:
        if self.is_isolated(reward):
            try:
                return await self._workers.run(pack_job(reward.func, arguments), self._timeout)
            except TimeoutError:
                raise OutOfTime from None
        call = partial(reward.func, **arguments)
        if is_async(reward.func):  # it needs no help from the trainer's thread, which may be training
            result = call()
        else:
            async with self._in_trainer:
                if self._verdict:
                    raise self._verdict
                result = await run_blocking(partial(_in_trainer, call, self._timeout))
        if not inspect.isawaitable(result):
            return result
        self._awaited[reward.name] += 1
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return await result
        except Exception:
            if limit.expired():
                raise OutOfTime from None
            raise
        finally:
            self._awaited[reward.name] -= 1


def _in_trainer(call: Callable[[], Any], seconds: float | None) -> Any:
    try:
        return call_with_time_limit(call, seconds)
    except (SystemExit, StopIteration) as error:  # one would end the run, and a future cannot hold the other
        raise RuntimeError(repr(error)) from error
