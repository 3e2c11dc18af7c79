"""Builds PolicyModule's optimizer: AdamW, its compact form, or what a user's function makes of the parameters."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch.nn import Parameter
from torch.optim import Optimizer

from lightning_rollout.errors import InputError
from lightning_rollout.patches.lightning import attached_trainer
from lightning_rollout.policy.split_loading import cast
from lightning_rollout.strategies.compact_adamw import CompactAdamW, compact_bytes
from lightning_rollout.strategies.kinds import uses_deepspeed
from lightning_rollout.strategies.sharding import is_sharded

OptimizerFactory = Callable[[list[Parameter]], Optimizer]

ADAMW_8BIT = "adamw_8bit"


def require_optimizer(optimizer: object) -> None:
    if optimizer == ADAMW_8BIT:
        if find_spec("bitsandbytes") is None:
            raise InputError(f"`optimizer={ADAMW_8BIT!r}` needs bitsandbytes. Install the `adamw-8bit` extra.")
    elif optimizer is not None and not callable(optimizer):
        raise InputError(
            "`optimizer` must be a function of the parameters, such as `partial(torch.optim.SGD, lr=1e-4)`, "
            f"or {ADAMW_8BIT!r}, not {optimizer!r:.80}."
        )


def _is_compact(module: LightningModule) -> bool:
    return getattr(module, "has_compact_optimizer", False)


def state_bytes(module: LightningModule, shape: torch.Size, dtype: torch.dtype) -> int:
    """Of the optimizer's state for a whole parameter that trains. A user's optimizer is taken to be like AdamW."""
    if _is_compact(module):
        return compact_bytes(shape, dtype)
    return 2 * shape.numel() * dtype.itemsize


def has_known_state(optimizer: Optimizer) -> bool:
    """Whether it is sure to take as much memory as `optimizer_bytes_to_come` says."""
    return type(optimizer) in (torch.optim.AdamW, torch.optim.Adam, CompactAdamW)


def require_compact_support(trainer: Trainer, module: LightningModule) -> None:
    if not _is_compact(module):
        return
    if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
        raise InputError(
            f"`optimizer={ADAMW_8BIT!r}` needs the weights' rows, which {type(trainer.strategy).__name__} flattens. "
            "Use one device, DDP or FSDP2 (`ModelParallelStrategy`)."
        )
    if trainer.precision in ("16-true", "64-true"):
        raise InputError(f"`optimizer={ADAMW_8BIT!r}` cannot train in {trainer.precision!r}. Use 'bf16-mixed'.")


def cast_for_compact_optimizer(module: LightningModule) -> None:
    """Under a bf16 precision, whole models train in bf16. An adapter is small, and stays in fp32."""
    trainer = attached_trainer(module)
    if trainer is None:
        return
    is_bf16 = str(trainer.precision).startswith("bf16")
    for model in (module.model, module.critic):
        if not isinstance(model, torch.nn.Module) or is_sharded(model):
            continue
        dtype = torch.bfloat16 if is_bf16 and not hasattr(model, "peft_config") else torch.float32
        for parameter in model.parameters():
            if parameter.requires_grad:
                cast(parameter, dtype)


def loses_small_updates(trainer: Trainer, trained: list[Parameter]) -> bool:
    """DeepSpeed keeps fp32 weights in its optimizer, and CompactAdamW what is missing of them."""
    if uses_deepspeed(trainer) or all(isinstance(optimizer, CompactAdamW) for optimizer in trainer.optimizers):
        return False
    return any(parameter.dtype.itemsize < 4 for parameter in trained)


def adamw(
    policy: list[Parameter],
    critic: list[Parameter],
    learning_rate: float,
    critic_rate: float,
    weight_decay: float,
    is_compact: bool,
) -> Optimizer:
    groups: list[dict[str, Any]] = [{"params": policy}]
    if critic:
        groups.append({"params": critic, "lr": critic_rate})
    if is_compact:
        return CompactAdamW(groups, learning_rate, weight_decay)
    # Fused for each group alone: Lightning's mixed precision refuses to clip for an optimizer that is built fused.
    return torch.optim.AdamW([group | {"fused": True} for group in groups], learning_rate, weight_decay=weight_decay)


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
