"""Calls a reward function the way TRL or verl would, and reads what it returns."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from lightning_rollout.errors import InputError, RewardError, did_you_mean
from lightning_rollout.records import Episode, Group
from lightning_rollout.rewards import views
from lightning_rollout.rewards.answers import ANSWER_COLUMNS, answer_column, answer_of
from lightning_rollout.rewards.maths import unreadable_answers

Calls = Iterable[tuple[list[Episode], dict[str, Any]]]  # each call's episodes and arguments
Rows = Mapping[int, Mapping[str, Any]]  # by place in their source
VERL_RESPONSES = ("solution_str", "model_output", "predict_str")  # what verl's own scorers call the response
_ROWS_NAMED = 10


class Reward:
    """A reward function, and how to call it. Subclasses call other kinds of function.

    This class calls it as TRL does: once for each group, with a list for every argument.
    """

    # The arguments that it may take beside the row's columns.
    supplied: tuple[str, ...] = (
        "prompts",
        "completions",
        "completion_ids",
        "trainer_state",
        "log_metric",
        "log_extra",
        "environments",
    )

    def __init__(self, name: str, func: Callable[..., Any], weight: float) -> None:
        self.name = name
        self.func = func
        self.weight = weight
        self.source: str | None = None  # the one data set that it scores, if not all
        self._parameters = dict(inspect.signature(func).parameters)
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        answer = self._parameters.get("answer")
        self._needs_answer = answer is not None and answer.default is answer.empty

    def applies_to(self, source: str) -> bool:
        return self.source in (None, source)

    def check(self, columns: Sequence[str], source: str, rows: Rows | None = None) -> None:
        """Raises `InputError` if the function needs an argument that the data set `source` cannot give."""
        available = [*self.supplied, *columns]
        if answer_column(columns):
            available.append("answer")
        for name, parameter in self._parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_variadic or parameter.default is not parameter.empty:
                continue
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise InputError(
                    f"Reward {self.name!r} is called with keywords, so {name!r} cannot be positional-only."
                )
            if name not in available:
                hint = " `answer_key` names the column that holds the answers." if name == "answer" else ""
                raise InputError(
                    f"Reward {self.name!r} needs {name!r}, which is neither a column of {source} ({list(columns)}) "
                    f"nor one of {list(self.supplied)}.{did_you_mean(name, [*columns, *self.supplied])}{hint}"
                )

    def calls(self, group: Group, trainer_state: Any) -> Calls:
        """The calls that score a group: for each, its episodes and its arguments."""
        episodes = group.episodes
        prompt = group.prompt

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for episode, value in zip(episodes, values, strict=True):
                episode.extras[column] = value

        columns = {name: [value] * len(episodes) for name, value in prompt.columns.items()}
        if self._needs_answer:
            columns["answer"] = [answer_of(prompt.columns)] * len(episodes)
        if "environments" in self._parameters or any(episode.environment is not None for episode in episodes):
            columns.setdefault("environments", [episode.environment for episode in episodes])
        arguments = columns | {
            "prompts": [views.trl_prompt(prompt, episode) for episode in episodes],
            "completions": [views.trl_completion(prompt, episode) for episode in episodes],
            "completion_ids": [episode.response_ids for episode in episodes],
            "trainer_state": trainer_state,
            "log_metric": _metric_logger(group),
            "log_extra": log_extra,
        }
        return [(episodes, self._wanted(arguments))]

    def scores(self, result: Any, episodes: list[Episode], group: Group) -> list[float | None]:
        """Reads one score for each episode from a call's result, or raises `RewardError`."""
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(episodes):
            raise RewardError(
                f"Reward {self.name!r} must return a list with one score for each of its {len(episodes)} "
                f"completions, not {result!r:.200}."
            )
        return [self._score(value, group) for value in values]

    def _wanted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Those arguments that the function takes."""
        bound = getattr(self.func, "keywords", ())  # a column must not replace what `partial` has bound
        return {
            name: value
            for name, value in arguments.items()
            if (self._takes_any or name in self._parameters) and name not in bound
        }

    def _score(self, value: Any, group: Group) -> float | None:
        if value is None:
            return None
        try:
            score = math.inf if isinstance(value, str) else float(value)
        except (TypeError, ValueError):
            score = math.inf
        if math.isinf(score):
            raise RewardError(f"Reward {self.name!r} returned {value!r:.200}, which is not a finite number or None.")
        return None if math.isnan(score) else score


class BuiltinReward(Reward):
    """A built-in reward. It gets the last reply as text with `<think>` tags, so it can always find the thinking."""

    def calls(self, group: Group, trainer_state: Any) -> Calls:
        row = group.prompt.columns
        episodes = group.episodes
        named = {name: value for name, value in row.items() if name in self._parameters}
        if self._needs_answer:
            named["answer"] = answer_of(row)
        arguments = {name: [value] * len(episodes) for name, value in named.items()}
        others = {"completions": list(map(views.last_reply, episodes)), "log_metric": _metric_logger(group)}
        return [(episodes, self._wanted(arguments | others))]


class MathReward(BuiltinReward):
    """The "math" reward, which warns before the run of answers that it cannot read."""

    def check(self, columns: Sequence[str], source: str, rows: Rows | None = None) -> None:
        super().check(columns, source)
        answers = {index: answer_of(row) for index, row in (rows or {}).items()}
        if unreadable := unreadable_answers(answers):
            named = ", ".join(f"row {index + 1} ({answers[index]!r:.60})" for index in unreadable[:_ROWS_NAMED])
            warnings.warn(
                f"{len(unreadable)} of {len(answers)} answers in {source} cannot be read as mathematics: {named}"
                f"{' and more' if len(unreadable) > _ROWS_NAMED else ''}. Reward {self.name!r} gives no score where "
                "the answer is missing or has no final answer, and compares the others as text.",
                stacklevel=1,
            )


class ConversationReward(Reward):
    """A reward model or a judge. It reads the conversation that the policy had."""

    def check(self, columns: Sequence[str], source: str, rows: Rows | None = None) -> None:
        candidates = [column for column in ANSWER_COLUMNS if column in columns]
        if "answer" in self._parameters and candidates and not answer_column(columns):
            raise InputError(f"Choose the reference for {self.name!r} among {candidates} in {source}: `answer_key`.")

    def calls(self, group: Group, trainer_state: Any) -> Calls:
        size = getattr(self.func, "episodes_per_call", len(group.episodes))
        for start in range(0, len(group.episodes), size):
            episodes = group.episodes[start : start + size]
            conversations = [views.conversation(group.prompt, episode) for episode in episodes]
            arguments = {
                "prompts": [prompt for prompt, _ in conversations],
                "completions": [completion for _, completion in conversations],
                "tools": [episode.tools for episode in episodes],
                "answer": [answer_of(group.prompt.columns)] * len(episodes),
                "log_metric": _metric_logger(group),
            }
            yield episodes, self._wanted(arguments)


class VerlReward(Reward):
    """verl's `compute_score`: called once for each completion."""

    supplied: tuple[str, ...] = ("data_source", *VERL_RESPONSES, "ground_truth", "extra_info")

    def check(self, columns: Sequence[str], source: str, rows: Rows | None = None) -> None:
        super().check(columns, source)
        has_truth = "reward_model" in columns or "ground_truth" in columns or answer_column(columns) is not None
        if self._parameters.keys() & {"ground_truth", "ground_truths"} and not has_truth:
            raise InputError(
                f"Reward {self.name!r} needs a 'reward_model', 'ground_truth' or 'answer' column, "
                f"and {source} has {list(columns)}."
            )

    def calls(self, group: Group, trainer_state: Any) -> Calls:
        named = {name: value for name, value in group.prompt.columns.items() if name in self._parameters}
        response = next(name for name in VERL_RESPONSES if name in self._parameters)
        for episode in group.episodes:
            arguments = _verl_arguments(group, episode)
            arguments[response] = arguments.pop("solution_str")
            yield [episode], self._wanted(named | arguments)

    def scores(self, result: Any, episodes: list[Episode], group: Group) -> list[float | None]:
        return [self._score(result, group)]

    def _score(self, value: Any, group: Group) -> float | None:
        if isinstance(value, tuple | list) and value:  # the score, and then details
            value = value[0]
        if not isinstance(value, Mapping):
            return super()._score(value, group)
        if "score" not in value:
            raise RewardError(f"Reward {self.name!r} returned a dict without a 'score': {value!r:.200}.")
        for key, number in value.items():
            if key != "score" and isinstance(number, int | float):
                _metric_logger(group)(f"rewards/{self.name}/{key}", number)
        return super()._score(value["score"], group)


class VerlBatchReward(VerlReward):
    """For verl's batch reward manager: called once for each group, with a list for every argument."""

    supplied = ("data_sources", "solution_strs", "ground_truths", "extra_infos")

    def calls(self, group: Group, trainer_state: Any) -> Calls:
        each = [_verl_arguments(group, episode) for episode in group.episodes]
        as_lists = {f"{name}s": [arguments[name] for arguments in each] for name in each[0]}
        return [(group.episodes, self._wanted(as_lists))]

    scores = Reward.scores


def _verl_arguments(group: Group, episode: Episode) -> dict[str, Any]:
    row = group.prompt.columns
    holder = row["reward_model"] if isinstance(row.get("reward_model"), Mapping) else row
    added = {"num_turns": views.verl_turns(episode), "rollout_reward_scores": {}}
    return {
        "data_source": row.get("data_source"),
        "solution_str": views.verl_response(episode),
        "ground_truth": holder.get("ground_truth", answer_of(row)),
        "extra_info": dict(row.get("extra_info") or {}) | added,
    }


def _metric_logger(group: Group) -> Callable[[str, float], None]:
    return lambda name, value: group.metrics.setdefault(name, []).append(float(value))
