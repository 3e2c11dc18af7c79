"""Advantages that need more than a group's rewards: a KL penalty in the reward, a critic, or whitening."""

from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from lightning_rollout.algorithms.advantages import gae
from lightning_rollout.algorithms.policy_gradient import PolicyGradient
from lightning_rollout.records import Episode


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


def assign_credit(algorithm: PolicyGradient, group: list[Trace], kl_coef: float) -> None:
    """Gives each trained trace its tokens' rewards, advantages and returns."""
    penalties = [
        -kl_coef * algorithm.kl(trace.log_ratio)
        if trace.trained and kl_coef and algorithm.kl_in == "reward"
        else torch.zeros(trace.episode.num_tokens)
        for trace in group
    ]
    rewards = [trace.reward for trace in group]
    if algorithm.gamma is None:  # the whole episode is one action, so its penalty goes in before the baseline
        rewards = [None if one is None else one + float(kl.sum()) for one, kl in zip(rewards, penalties, strict=True)]
    for trace, token_rewards, estimate in zip(group, penalties, algorithm.advantages(rewards), strict=True):
        if not trace.trained:
            continue
        if algorithm.gamma is None:
            token_rewards[-1] += trace.reward or 0.0
            trace.tokens["advantages"] = torch.full_like(token_rewards, estimate)
        else:
            token_rewards[-1] += estimate
            if algorithm.advantage == "raw":  # any other estimate is of the episode's sum alone
                _move_to_their_turns(token_rewards, trace.episode)
            values = trace.tokens.get("values", torch.zeros_like(token_rewards))
            trace.tokens["advantages"] = gae(token_rewards, values, algorithm.gamma, algorithm.lam)
            trace.tokens["returns"] = trace.tokens["advantages"] + values
        trace.tokens["rewards"] = token_rewards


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
