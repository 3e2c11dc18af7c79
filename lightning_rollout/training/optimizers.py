"""Builds PolicyModule's optimizer: AdamW, or what a user's function makes of the parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Parameter
from torch.optim import Optimizer

from lightning_rollout.errors import InputError

OptimizerFactory = Callable[[list[Parameter]], Optimizer]


def adamw(
    policy: list[Parameter], critic: list[Parameter], learning_rate: float, critic_rate: float, weight_decay: float
) -> Optimizer:
    # Fused for each group alone: Lightning's mixed precision refuses to clip for an optimizer that is built fused.
    groups: list[dict[str, Any]] = [{"params": policy, "fused": True}]
    if critic:
        groups.append({"params": critic, "fused": True, "lr": critic_rate})
    return torch.optim.AdamW(groups, learning_rate, weight_decay=weight_decay)


def users_optimizer(
    factory: OptimizerFactory, policy: list[Parameter], critic: list[Parameter], critic_rate: float | None
) -> Optimizer:
    """The critic's parameters go to the function too, unless they have a rate of their own."""
    is_apart = bool(critic) and critic_rate is not None
    optimizer = factory(list(policy) if is_apart else policy + critic)
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"`optimizer` must return a torch.optim.Optimizer, not {optimizer!r:.80}.")
    if is_apart:
        optimizer.add_param_group({"params": critic, "lr": critic_rate})
    stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if left_out := sum(parameter not in stepped for parameter in policy + critic):
        raise InputError(
            f"`optimizer` leaves out {left_out} of the parameters that train. "
            "To keep them as they are, call `requires_grad_(False)` on them."
        )
    return optimizer


def require_setting(optimizer: Optimizer, key: str, value: float, argument: str) -> None:
    """For an argument of PolicyModule that a user's optimizer would otherwise overrule in silence."""
    found = [group.get(key) for group in optimizer.param_groups]
    if value not in found:
        raise InputError(
            f"`{argument}` is {value!r}, and the `optimizer` function chose {found[0]!r}. Set it in that function."
        )
