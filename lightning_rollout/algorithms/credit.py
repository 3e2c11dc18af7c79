"""Advantages that need more than a group's rewards: a KL penalty in the reward, a critic, or whitening."""

from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from lightning_rollout.algorithms.advantages import gae
from lightning_rollout.algorithms.policy_gradient import PolicyGradient
from lightning_rollout.records import Episode, Group


@dataclass(eq=False)
class Trace:
    """An episode on its way to the loss."""

    episode: Episode
    reward: float | None  # with the algorithm's own penalties
    trained: bool
    tokens: dict[str, Tensor] = field(default_factory=dict)  # by the name of the micro-batch's field

    @property
    def engine(self) -> int:
        return self.episode.turns[0].engine

    @property
    def log_ratio(self) -> Tensor:
        return self.tokens["old_logprobs"] - self.tokens["ref_logprobs"]


def assign_credit(algorithm: PolicyGradient, group: Group, traces: list[Trace], kl_coef: float) -> None:
    """Gives each trained trace of a group its tokens' rewards, advantages and returns."""
    penalties = [_kl_penalties(algorithm, trace, kl_coef) for trace in traces]
    if algorithm.kl_enters_baseline:
        rewards = [
            None if trace.reward is None else trace.reward + float(penalty.sum())
            for trace, penalty in zip(traces, penalties, strict=True)
        ]
        algorithm.assign_advantages(group, rewards)
    for trace, token_rewards in zip(traces, penalties, strict=True):
        if not trace.trained:
            continue
        estimate = trace.episode.advantage
        if algorithm.gamma is None:
            token_rewards[-1] += trace.reward or 0.0
            trace.tokens["advantages"] = torch.full_like(token_rewards, estimate)
        else:
            token_rewards[-1] += estimate
            if algorithm.estimator == "raw":  # any other estimate is of the episode's sum alone
                _move_to_their_turns(token_rewards, trace.episode)
            values = trace.tokens.get("values", torch.zeros_like(token_rewards))
            trace.tokens["advantages"] = gae(token_rewards, values, algorithm.gamma, algorithm.lam)
            trace.tokens["returns"] = trace.tokens["advantages"] + values
        trace.tokens["rewards"] = token_rewards


def _kl_penalties(algorithm: PolicyGradient, trace: Trace, kl_coef: float) -> Tensor:
    if trace.trained and kl_coef and algorithm.kl_in == "reward":
        return -kl_coef * algorithm.kl(trace.log_ratio)
    return torch.zeros(trace.episode.num_tokens)


def _move_to_their_turns(token_rewards: Tensor, episode: Episode) -> None:
    ends = list(accumulate(len(turn.token_ids) for turn in episode.turns))
    for turn, reward in episode.step_rewards.items():
        token_rewards[ends[turn] - 1] += reward
        token_rewards[-1] -= reward


def moments(traces: list[Trace]) -> Tensor:
    """The count, sum and sum of squares of the tokens' advantages. They add up across ranks."""
    advantages = torch.cat([torch.zeros(0), *(trace.tokens["advantages"] for trace in traces)]).double()
    return torch.stack([advantages.new_tensor(len(advantages)), advantages.sum(), advantages.square().sum()])


def whitened(advantages: Tensor, overall: Tensor) -> Tensor:
    count, total, squares = overall
    variance = (squares - total.square() / count).clamp(min=0) / (count - 1).clamp(min=1)
    return ((advantages.double() - total / count) * (variance + 1e-8).rsqrt()).float()
