"""Finds a reward function, and calls it the way TRL or verl would."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from lightning_rollout.errors import InputError, RewardError, did_you_mean
from lightning_rollout.lookup import find
from lightning_rollout.records import Episode, Group
from lightning_rollout.rewards.builtin import BY_NAME
from lightning_rollout.rewards.model import RewardModel

RewardFunc = str | Callable[..., Any]
RewardFuncs = RewardFunc | Sequence[RewardFunc] | Mapping[str, RewardFunc | Sequence[RewardFunc]]
RewardWeights = Sequence[float] | Mapping[str, Sequence[float]]


class Reward:
    """A TRL function: called once for each group, with a list for every argument."""

    supplied: tuple[str, ...] = (
        *("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "environments"),
    )

    def __init__(self, name: str, func: Callable[..., Any], weight: float) -> None:
        self.name, self.func, self.weight = name, func, weight
        self.source: str | None = None  # the one data set that it scores, if not all
        self._parameters = dict(inspect.signature(func).parameters)
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        answer = self._parameters.get("answer")
        self._needs_answer = answer is not None and answer.default is answer.empty

    def applies_to(self, source: str) -> bool:
        return self.source in (None, source)

    def check(self, columns: Sequence[str], source: str) -> None:
        for name, parameter in self._parameters.items():
            if parameter.default is not parameter.empty or parameter.kind in (
                parameter.VAR_POSITIONAL,
                parameter.VAR_KEYWORD,
            ):
                continue
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise InputError(
                    f"Reward {self.name!r} is called with keywords, so {name!r} cannot be positional-only."
                )
            if name not in (*self.supplied, *columns, _answer_column(columns) and "answer"):
                raise InputError(
                    f"Reward {self.name!r} needs {name!r}, which is neither a column of {source} ({list(columns)}) "
                    f"nor one of {list(self.supplied)}.{did_you_mean(name, [*columns, *self.supplied])}"
                    + (" `answer_key` names the column that holds the answers." if name == "answer" else "")
                )

    def calls(self, group: Group, trainer_state: Any) -> Iterable[tuple[list[Episode], dict[str, Any]]]:
        """Each call's episodes and arguments."""
        episodes, content = group.episodes, group.prompt.content

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for episode, value in zip(episodes, values, strict=True):
                episode.extras[column] = value

        columns = {name: [value] * len(episodes) for name, value in group.prompt.columns.items()}
        if self._needs_answer:
            columns["answer"] = [answer_of(group.prompt.columns)] * len(episodes)
        if "environments" in self._parameters or any(episode.environment is not None for episode in episodes):
            columns.setdefault("environments", [episode.environment for episode in episodes])
        arguments = columns | {
            "prompts": [content] * len(episodes),
            "completions": [_completion(episode, content) for episode in episodes],
            "completion_ids": [episode.token_ids for episode in episodes],
            "trainer_state": trainer_state,
            "log_metric": lambda name, value: group.metrics.setdefault(name, []).append(float(value)),
            "log_extra": log_extra,
        }
        return [(episodes, self._wanted(arguments))]

    def scores(self, result: Any, group: Group) -> list[float | None]:
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(group.episodes):
            raise RewardError(
                f"Reward {self.name!r} must return a list with one score for each of its {len(group.episodes)} "
                f"completions, not {result!r:.200}."
            )
        return [self._score(value) for value in values]

    def _wanted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        options = getattr(self.func, "keywords", ())  # a column must not replace what `partial` has bound
        wanted = (name for name in arguments if (self._takes_any or name in self._parameters) and name not in options)
        return {name: arguments[name] for name in wanted}

    def _score(self, value: Any) -> float | None:
        if value is None:
            return None
        try:
            score = math.inf if isinstance(value, str) else float(value)
        except (TypeError, ValueError):
            score = math.inf
        if math.isinf(score):
            raise RewardError(f"Reward {self.name!r} returned {value!r:.200}, which is not a finite number or None.")
        return None if math.isnan(score) else score


def _answer_column(columns: Collection[str]) -> str | None:
    """Failing "answer", where verl's, TRL's or OpenRLHF's data sets keep it, if only one of those is there."""
    if "answer" in columns:
        return "answer"
    found = {"reward_model", "ground_truth", "solution", "label"}.intersection(columns)
    return found.pop() if len(found) == 1 else None


def answer_of(row: dict[str, Any]) -> Any:
    value = row[column] if (column := _answer_column(row)) else None
    return value.get("ground_truth") if column == "reward_model" and isinstance(value, Mapping) else value


def _completion(episode: Episode, prompt: Any) -> Any:
    """In the prompt's form, text or messages."""
    if isinstance(prompt, str):
        return episode.text
    return episode.messages or [{"role": "assistant", "content": episode.text}]


class VerlReward(Reward):
    """verl's `compute_score`: called once for each completion."""

    supplied = ("data_source", "solution_str", "ground_truth", "extra_info")

    def check(self, columns: Sequence[str], source: str) -> None:
        super().check(columns, source)
        has_truth = {"reward_model", "ground_truth"} & set(columns) or _answer_column(columns)
        if "ground_truth" in self._parameters and not has_truth:
            raise InputError(
                f"Reward {self.name!r} needs a 'reward_model', 'ground_truth' or 'answer' column, "
                f"and {source} has {list(columns)}."
            )

    def calls(self, group: Group, trainer_state: Any) -> Iterable[tuple[list[Episode], dict[str, Any]]]:
        row = group.prompt.columns
        truth = (row.get("reward_model") or row).get("ground_truth", answer_of(row))
        named = {name: value for name, value in row.items() if name in self._parameters}
        for episode in group.episodes:
            arguments = named | {
                "data_source": row.get("data_source"),
                "solution_str": episode.text,
                "ground_truth": truth,
                "extra_info": dict(row.get("extra_info") or {}),
            }
            yield [episode], self._wanted(arguments)

    def scores(self, result: Any, group: Group) -> list[float | None]:
        if not isinstance(result, Mapping):
            return [self._score(result)]
        if "score" not in result:
            raise RewardError(f"Reward {self.name!r} returned a dict without a 'score': {result!r:.200}.")
        for key, value in result.items():
            if key != "score" and isinstance(value, int | float):
                group.metrics.setdefault(f"rewards/{self.name}/{key}", []).append(float(value))
        return [self._score(result["score"])]


def make_rewards(funcs: RewardFuncs | None, weights: RewardWeights | None) -> list[Reward]:
    """For all data sets, or from mappings for each set by its name."""
    if not isinstance(funcs, Mapping):
        if isinstance(weights, Mapping):
            raise InputError("`reward_weights` can name data sets only if `reward_funcs` does.")
        return [] if funcs is None else _rewards(funcs, weights)
    if weights is not None and not (isinstance(weights, Mapping) and weights.keys() <= funcs.keys()):
        raise InputError(f"`reward_weights` must map some of {list(funcs)} to their weights, not {weights}.")
    rewards = []
    for source, own in funcs.items():
        for reward in _rewards(own, (weights or {}).get(source)):
            reward.name, reward.source = f"{source}/{reward.name}", source
            rewards.append(reward)
    return rewards


def _rewards(funcs: RewardFunc | Sequence[RewardFunc], weights: Sequence[float] | None) -> list[Reward]:
    funcs = [funcs] if isinstance(funcs, str) or callable(funcs) else list(funcs)
    weights = [1.0] * len(funcs) if weights is None else list(weights)
    if not funcs:
        raise InputError("`reward_funcs` needs at least one reward.")
    if len(weights) != len(funcs) or not all(isinstance(one, int | float) and math.isfinite(one) for one in weights):
        raise InputError(f"`reward_weights` must be {len(funcs)} finite numbers, one for each reward, not {weights}.")
    rewards: dict[str, Reward] = {}
    for entry, weight in zip(funcs, weights, strict=True):
        func = _find(entry) if isinstance(entry, str) else entry
        if not callable(func):
            raise InputError(f"A reward must be a function or a name, not {entry!r}.")
        plain = func.func if isinstance(func, partial) else func
        name = next((short for short, builtin in BY_NAME.items() if builtin is plain), None)
        name = name or getattr(plain, "__name__", type(plain).__name__).strip("<>")
        if name in rewards or name == "workflow":
            name = f"{name}_{len(rewards) + 1}"
        kind = VerlReward if "solution_str" in inspect.signature(func).parameters else Reward
        rewards[name] = kind(name, func, weight)
    return list(rewards.values())


def _find(name: str) -> Any:
    if name in BY_NAME:
        return BY_NAME[name]
    if ":" not in name and "/" in name and not name.endswith(".py"):
        return RewardModel(name)
    if ":" not in name:
        raise InputError(
            f"There is no reward {name!r}. Use one of {list(BY_NAME)}, 'file.py:function', 'module:function', "
            "or a reward model's hub name or path." + did_you_mean(name, BY_NAME)
        )
    return find(name, "reward")
