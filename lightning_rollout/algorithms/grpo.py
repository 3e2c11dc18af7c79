"""Group relative policy optimisation, with one update per batch and the loss averaged over tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_rollout.errors import InputError
from lightning_rollout.records import MicroBatch


def group_advantages(rewards: Sequence[float | None], scale: bool) -> list[float]:
    """Unscored episodes stay out of the baseline, and get no advantage."""
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    mean = math.fsum(scored) / len(scored)
    deviation = math.sqrt(math.fsum((reward - mean) ** 2 for reward in scored) / (len(scored) - 1))
    return [0.0 if reward is None else (reward - mean) / (deviation + 1e-4 if scale else 1) for reward in rewards]


def truncated_importance_weights(logprobs: Tensor, sampling_logprobs: Tensor, clip_max: float) -> Tensor:
    """Corrects for the engine's rounding. A token whose engine logprob is not finite gets no correction."""
    difference = torch.where(sampling_logprobs.isfinite(), logprobs.detach() - sampling_logprobs, 0.0)
    return difference.exp().clamp(max=clip_max)


@dataclass(frozen=True)
class GRPO:
    """
    Args:
        scale_rewards: "group" divides advantages by the group's standard deviation, and "none" does not.
        importance_sampling_clip_max: The largest weight that the engine/trainer correction gives a token.
    """

    scale_rewards: str = "group"
    importance_sampling_clip_max: float = 3.0

    def __post_init__(self) -> None:
        if self.scale_rewards not in ("group", "none"):
            raise InputError(f"`scale_rewards` must be 'group' or 'none', not {self.scale_rewards!r}.")
        if not self.importance_sampling_clip_max >= 1:
            raise InputError(
                f"`importance_sampling_clip_max` must be at least 1, not {self.importance_sampling_clip_max}."
            )

    def advantages(self, rewards: Sequence[float | None]) -> list[float]:
        return group_advantages(rewards, scale=self.scale_rewards == "group")

    def loss(self, logprobs: Tensor, microbatch: MicroBatch) -> Tensor:
        # The weights that sampled are the weights being trained: the ratio is 1, so nothing is clipped,
        # and the old logprobs need no pass of their own.
        ratio = (logprobs - logprobs.detach()).exp()
        weights = truncated_importance_weights(
            logprobs, microbatch.sampling_logprobs, self.importance_sampling_clip_max
        )
        return -(ratio * weights * microbatch.advantages * microbatch.loss_weights).sum()
