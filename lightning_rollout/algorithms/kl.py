"""Estimates of KL(policy || reference) at sampled tokens, and the coefficient that adapts to them."""

from collections.abc import Callable

from torch import Tensor

KLEstimator = Callable[[Tensor], Tensor]  # of the policy's logprob less the reference's
_LARGEST_EXPONENT = 30.0


def k1(log_ratio: Tensor) -> Tensor:
    return log_ratio


def k2(log_ratio: Tensor) -> Tensor:
    return log_ratio.square() / 2


def k3(log_ratio: Tensor) -> Tensor:
    return (-log_ratio).clamp(max=_LARGEST_EXPONENT).expm1() + log_ratio


KL_ESTIMATORS = {"k1": k1, "k2": k2, "k3": k3}


def adapted(coefficient: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The controller of Ziegler et al. 2019, after a rollout whose episodes had a mean KL of `kl`."""
    return coefficient * (1 + min(0.2, max(-0.2, kl / target - 1)) * min(1, episodes / horizon))
