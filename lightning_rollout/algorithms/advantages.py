"""Advantage estimators. Those for a group take its rewards, where None marks an episode that could not be scored."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

Rewards = Sequence[float | None]
Estimator = Callable[[Rewards], list[float]]


def centred(rewards: Rewards) -> list[float]:
    """Unscored episodes stay out of the baseline, and get no advantage."""
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    mean = math.fsum(scored) / len(scored)
    return [0.0 if reward is None else reward - mean for reward in rewards]


def standardised(rewards: Rewards) -> list[float]:
    differences = centred(rewards)
    deviation = math.sqrt(math.fsum(difference**2 for difference in differences) / _others(rewards))
    return [difference / (deviation + 1e-4) for difference in differences]


def leave_one_out(rewards: Rewards) -> list[float]:
    others = _others(rewards)
    return [difference * (others + 1) / others for difference in centred(rewards)]


def raw(rewards: Rewards) -> list[float]:
    return [reward or 0.0 for reward in rewards]


def ignored(rewards: Rewards) -> list[float]:
    return [0.0] * len(rewards)


ESTIMATORS = {estimator.__name__: estimator for estimator in (standardised, centred, leave_one_out, raw, ignored)}


def _others(rewards: Rewards) -> int:
    return max(1, sum(reward is not None for reward in rewards) - 1)


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantages for one episode's tokens. With zero values and `lam` 1, they are discounted returns."""
    errors = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    backwards = accumulate(reversed(errors.tolist()), lambda later, error: error + gamma * lam * later)
    return torch.tensor(list(backwards)[::-1], dtype=torch.float32)


def overlong_penalty(length: int, max_length: int, buffer: float) -> float:
    """DAPO's: it falls from 0 to -1 over the last `buffer` share of the length limit."""
    return min(0.0, ((1 - buffer) * max_length - length) / (buffer * max_length)) if buffer else 0.0
