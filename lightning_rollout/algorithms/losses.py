"""Policy losses, importance ratios and the value loss. Every tensor has one entry for each sampled token."""

from collections.abc import Callable

import torch
from torch import Tensor

PolicyLoss = Callable[[Tensor, Tensor, Tensor], Tensor]  # of the ratio, the logprobs and the advantages
RATIO_LEVELS = ("token", "sequence", "sequence_product")
CORRECTIONS = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask", None)
_LARGEST_LOG_RATIO = 30.0  # an infinite ratio would turn a clipped token's zero gradient into NaN


def over_sequence(values: Tensor, sample_index: Tensor) -> Tensor:
    """For each token, the sum over its completion."""
    return torch.zeros_like(values).index_add(0, sample_index, values)[sample_index]


def policy_ratio(log_ratio: Tensor, sample_index: Tensor, level: str) -> Tensor:
    """Of the token, or the geometric mean or the product over its completion."""
    if level != "token":
        log_ratio = over_sequence(log_ratio, sample_index)
    if level == "sequence":
        log_ratio = log_ratio / over_sequence(torch.ones_like(log_ratio), sample_index)
    return log_ratio.clamp(max=_LARGEST_LOG_RATIO).exp()


def clipped(ratio: Tensor, logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def cispo(ratio: Tensor, logprobs: Tensor, advantages: Tensor, high: float) -> Tensor:
    """Caps the weight and not the update, so that no token loses its gradient."""
    return -ratio.detach().clamp(max=1 + high) * advantages * logprobs


def sapo(ratio: Tensor, logprobs: Tensor, advantages: Tensor, positive: float, negative: float) -> Tensor:
    """A smooth gate in place of the clip, with a temperature for each sign of the advantage."""
    temperature = torch.where(advantages > 0, positive, negative)
    return -(temperature * (ratio - 1)).sigmoid() * 4 / temperature * advantages


def mismatch_weights(old: Tensor, sampled: Tensor, sample_index: Tensor, mode: str, low: float, high: float) -> Tensor:
    """Corrects for the engine's rounding. A token whose engine logprob is not finite gets no correction."""
    level, _, treatment = mode.partition("_")
    difference = torch.where(sampled.isfinite(), old - sampled, 0.0)
    weights = policy_ratio(difference, sample_index, "token" if level == "token" else "sequence_product")
    bounded = weights.clamp(low, high)
    return bounded if treatment == "truncate" else torch.where(bounded == weights, weights, 0.0)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    near_old = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns).square(), (near_old - returns).square())
