"""Finds the reward functions that a run names, and tells the kind of each."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lightning_rollout.errors import InputError, did_you_mean
from lightning_rollout.records import WORKFLOW_SCORE
from lightning_rollout.rewards.builtin import BY_NAME, math_answer
from lightning_rollout.rewards.calling import (
    VERL_RESPONSES,
    BuiltinReward,
    ConversationReward,
    MathReward,
    Reward,
    VerlBatchReward,
    VerlReward,
)
from lightning_rollout.rewards.model import RewardModel
from lightning_rollout.utils.lookup import find

RewardFunc = str | Callable[..., Any]
RewardFuncs = RewardFunc | Sequence[RewardFunc] | Mapping[str, RewardFunc | Sequence[RewardFunc]]
RewardWeights = Sequence[float] | Mapping[str, Sequence[float]]


def make_rewards(funcs: RewardFuncs | None, weights: RewardWeights | None) -> list[Reward]:
    """Makes the rewards of `reward_funcs` and `reward_weights`. Both may be mappings by the name of a data set."""
    if not isinstance(funcs, Mapping):
        if isinstance(weights, Mapping):
            raise InputError("`reward_weights` can name data sets only if `reward_funcs` does.")
        return [] if funcs is None else _rewards(funcs, weights)
    if weights is not None and not (isinstance(weights, Mapping) and weights.keys() <= funcs.keys()):
        raise InputError(f"`reward_weights` must map some of {list(funcs)} to their weights, not {weights}.")
    rewards = []
    for source, own in funcs.items():
        for reward in _rewards(own, (weights or {}).get(source)):
            reward.name = f"{source}/{reward.name}"
            reward.source = source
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
        name = _name_of(plain)
        if name in rewards or name == WORKFLOW_SCORE:
            name = f"{name}_{len(rewards) + 1}"
        rewards[name] = _kind(plain)(name, func, weight)
    return list(rewards.values())


def _name_of(func: Callable[..., Any]) -> str:
    for short_name, builtin in BY_NAME.items():
        if builtin is func:
            return short_name
    return getattr(func, "__name__", type(func).__name__).strip("<>")


def _kind(func: Callable[..., Any]) -> type[Reward]:
    """The class that knows how to call the function, by what it is and what its parameters are named."""
    if any(func is builtin for builtin in BY_NAME.values()):
        return MathReward if func is math_answer else BuiltinReward
    if getattr(func, "reads_conversation", False):
        return ConversationReward
    parameters = inspect.signature(func).parameters
    if "solution_strs" in parameters:
        return VerlBatchReward
    if "completions" not in parameters and parameters.keys() & VERL_RESPONSES:
        return VerlReward
    return Reward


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
