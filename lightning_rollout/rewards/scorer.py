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
from lightning_rollout.isolation.jobs import pack_call
from lightning_rollout.isolation.workers import Workers
from lightning_rollout.records import WORKFLOW_SCORE, Episode, Group
from lightning_rollout.rewards.calling import BuiltinReward, Reward, Rows
from lightning_rollout.rewards.model import RewardModel
from lightning_rollout.rewards.time_limit import OutOfTime, call_with_time_limit
from lightning_rollout.utils.failures import Failures
from lightning_rollout.utils.lookup import is_async

RunBlocking = Callable[[Callable[[], Any]], Awaitable[Any]]  # calls a function in the trainer's thread
_GROUPS_BEFORE_WARNING = 16
_FAILURES_TO_STOP = 3
_OF_ACCURACY = ("math", "exact_match", "accuracy_reward", "reasoning_accuracy_reward")  # the last two are TRL's


class Scorer:
    """Calls a run's rewards on each group, and gives every episode its scores and their weighted sum.

    An async reward runs on the event loop. A sync one runs in a worker process or in the trainer's thread.

    Args:
        rewards: Those of all data sets.
        timeout: The seconds that one call may take.
        isolate: Whether sync rewards run in workers. By default only the built-in ones do.
        max_failure_ratio: The run stops if a larger share of one reward's calls fails.
        workers: How many sync rewards run at a time. Giving it puts all of them in workers.
    """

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
        self.rewards = rewards
        self._timeout = timeout
        self._isolate = True if workers else isolate
        self._workers = Workers(workers or 1, eager=True)  # sync rewards may count on running one at a time
        # Held during a call in the trainer's thread, so that a fatal failure is seen before the next call begins.
        self._in_trainer = asyncio.Lock()
        self._awaited: Counter[str] = Counter()  # by reward: its async calls that are under way
        self._fatal_error: RewardError | None = None  # once it is set, every call raises it
        self._failures = {
            reward.name: Failures(
                what=f"calls of reward {reward.name!r}",
                outcome="their episodes are unscored",
                error=RewardError,
                max_ratio=max_failure_ratio,
                min_failures=_FAILURES_TO_STOP,
            )
            for reward in rewards
        }
        self._groups_seen = 0
        self._never_varied = {reward.name for reward in rewards}
        self._slots: dict[int, asyncio.Semaphore] = {}  # by function, which several data sets may share
        self.choose_main_reward(None, has_workflow=False)

    def choose_main_reward(
        self, choice: str | Mapping[str, str] | None, has_workflow: bool, pass_reward: float = 1.0
    ) -> None:
        """Sets which reward decides pass@k and dynamic sampling: one for all data sets, or one for each by its name.

        Without a `choice`, `check` picks one.
        """
        self._choice = choice
        self._has_workflow = has_workflow
        self._passes_by_sum = pass_reward > 1  # no reward of accuracy reaches that alone
        self._main: dict[str, str | None] = {}  # by data set

    def check(self, source: str, table_name: str, columns: list[str], rows: Rows | None = None) -> None:
        """Checks the rewards of the data set `source` against its columns and rows, and finds its main reward."""
        rewards = [reward for reward in self.rewards if reward.applies_to(source)]
        if self.rewards and not rewards:
            named = sorted({str(reward.source) for reward in self.rewards})
            raise InputError(f"`reward_funcs` has rewards for the sets {named}, and none for {source or table_name!r}.")
        for reward in rewards:
            reward.check(columns, table_name, rows)
        self._main[source] = self._main_reward(source, rewards)

    def keep_to(self, sources: Collection[str]) -> None:
        """Limits the warning about constant rewards to those of these data sets, which are the ones trained on."""
        self._never_varied &= {one.name for one in self.rewards if any(map(one.applies_to, sources))}

    async def score(self, group: Group, trainer_state: Any, run_blocking: RunBlocking) -> None:
        """Sets `scores`, `reward` and `main_reward` on the group's episodes. Those that failed get no reward."""
        weights = {reward.name: reward.weight for reward in self.rewards}
        for episode in group.episodes:
            episode.scores = dict.fromkeys(weights) | episode.scores  # a workflow may have given its own
        group = replace(group, episodes=[episode for episode in group.episodes if episode.failure is None])
        if not group.episodes:
            return
        calls = [
            (reward, episodes, arguments)
            for reward in self.rewards
            if reward.applies_to(group.prompt.source)
            for episodes, arguments in reward.calls(group, trainer_state)
        ]
        runs = [self._run(reward, episodes, arguments, group, run_blocking) for reward, episodes, arguments in calls]
        succeeded = await asyncio.gather(*runs)
        # An episode with a failed call gets no sum: the missing score would act as a penalty that no reward gave.
        incomplete: set[int] = set()
        for (_, episodes, _), has_scores in zip(calls, succeeded, strict=True):
            if not has_scores:
                incomplete.update(map(id, episodes))
        main = self._main.get(group.prompt.source)
        for episode in group.episodes:
            terms = [weights.get(name, 1.0) * score for name, score in episode.scores.items() if score is not None]
            episode.reward = sum(terms) if terms and id(episode) not in incomplete else None
            # A main reward that the user did not choose counts only where it gave a score. Elsewhere the sum does.
            if main and (self._choice or episode.scores.get(main) is not None):
                episode.main_reward = main

    def review(self) -> None:
        """Stops the run if most calls of a reward have failed."""
        for failures in self._failures.values():
            failures.review()

    def close(self) -> None:
        self._workers.close()
        # Semaphores and locks belong to one event loop, and the next run has another.
        self._slots = {}
        self._in_trainer = asyncio.Lock()
        self._fatal_error = None

    def is_isolated(self, reward: Reward) -> bool:
        """Whether it runs in a worker process."""
        if isinstance(reward.func, RewardModel) or is_async(reward.func):
            return False
        return isinstance(reward, BuiltinReward) if self._isolate is None else self._isolate

    def warn_if_constant(self, groups: list[Group]) -> None:
        """Warns once, after enough training groups, of each reward that has not varied within any group."""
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
        """The name of a data set's main reward, or None if the sum decides."""
        # Full names, by the short names that a user writes.
        names = {reward.name.removeprefix(f"{reward.source}/"): reward.name for reward in rewards}
        if self._has_workflow:
            names[WORKFLOW_SCORE] = WORKFLOW_SCORE
        choice = self._choice.get(source) if isinstance(self._choice, Mapping) else self._choice
        if choice:
            if choice not in names:
                where = f" for the set {source!r}" if source else ""
                raise InputError(
                    f"`main_reward` must be one of {list(names)}{where}, not {choice!r}.{did_you_mean(choice, names)}"
                )
            return names[choice]
        if len(names) < 2 or self._passes_by_sum:
            return None
        for name in _OF_ACCURACY:
            if name in names:
                return names[name]
        others = [names[name] for name in names if name != "format"]
        if len(others) == 1:
            return others[0]
        warnings.warn(
            f"pass@k and dynamic sampling go by the sum of {list(names)}. Set `main_reward` to the one that counts.",
            stacklevel=1,
        )
        return None

    def _slot(self, reward: Reward) -> Any:
        """Holds a reward to its `max_calls` at once. The wait here does not count towards the timeout."""
        max_calls = getattr(reward.func, "max_calls", None)
        if max_calls is None:
            return nullcontext()
        return self._slots.setdefault(id(reward.func), asyncio.Semaphore(max_calls))

    async def _run(
        self, reward: Reward, episodes: list[Episode], arguments: Any, group: Group, run_blocking: RunBlocking
    ) -> bool:
        """Makes one call of a reward, and records its scores or its failure. Returns whether it gave scores."""
        failure = None
        timed_out = False
        try:
            async with self._slot(reward):
                result = await self._call(reward, arguments, run_blocking)
        except OutOfTime:
            failure = f"it was stopped after `reward_timeout`, {self._timeout} s."
            timed_out = True
        except (Exception, SystemExit) as error:
            trace = "".join(traceback.format_exception(error, limit=-4))
            failure = f"{type(error).__name__}: {error}\n{trace}"
        if self._fatal_error:
            raise self._fatal_error

        scores = [None] * len(episodes) if failure else reward.scores(result, episodes, group)
        for episode, score in zip(episodes, scores, strict=True):
            episode.scores[reward.name] = score
        raised = failure is not None and not timed_out
        group.metrics.setdefault(f"rewards/{reward.name}/timeout_ratio", []).append(float(timed_out))
        group.metrics.setdefault(f"rewards/{reward.name}/error_ratio", []).append(float(raised))
        if failure is None:
            self._failures[reward.name].note(None)
            return True
        self._failures[reward.name].note(f"On row {group.prompt.index + 1}: {failure}")
        self._stop_if_failing(reward)
        return False

    def _stop_if_failing(self, reward: Reward) -> None:
        """Does not wait for the rollout's end, since waiting out all the calls that hang would take hours."""
        running = self._workers.busy if self.is_isolated(reward) else self._awaited[reward.name]
        try:
            self._failures[reward.name].review_early(running)
        except RewardError as error:
            self._fatal_error = error
            raise

    async def _call(self, reward: Reward, arguments: dict[str, Any], run_blocking: RunBlocking) -> Any:
        if self.is_isolated(reward):
            try:
                return await self._workers.run(pack_call(reward.func, arguments), self._timeout)
            except TimeoutError:
                raise OutOfTime from None
        call = partial(reward.func, **arguments)
        if is_async(reward.func):  # it needs no help from the trainer's thread, which may be training
            result = call()
        else:
            async with self._in_trainer:
                if self._fatal_error:
                    raise self._fatal_error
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
    """Makes a call under its time limit, in the trainer's thread."""
    try:
        return call_with_time_limit(call, seconds)
    except (SystemExit, StopIteration) as error:  # one would end the run, and a future cannot hold the other
        raise RuntimeError(repr(error)) from error
