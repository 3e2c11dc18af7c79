"""Lightning restores an optimizer's and a scheduler's settings with their state. This puts changed ones back."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import LambdaLR

from lightning_rollout.errors import InputError
from lightning_rollout.patches.torch import LAST_RATES, inner_schedulers
from lightning_rollout.run.settings import report_change
from lightning_rollout.utils.plain_data import is_plain

Settings = dict[str, list[Any]]


def optimizer_settings(trainer: Trainer) -> Settings:
    """Call it before a checkpoint has restored them."""
    return {
        "groups": [_plain_part(group, "params") for group in _groups(trainer)],
        "schedulers": [_plain_part(vars(scheduler), LAST_RATES) for scheduler in _schedulers(trainer)],
        "kinds": [type(scheduler).__name__ for scheduler in _schedulers(trainer)],
    }


def apply_changes(trainer: Trainer, new: Settings, old: Settings | None) -> None:
    """`old` is what the checkpoint's run was configured with, if that is known."""
    old = old or _inferred(trainer)
    if old["kinds"] != new["kinds"]:
        raise InputError(f"The checkpoint holds the state of {old['kinds']}, which cannot go on as {new['kinds']}.")
    for group, now, before in zip(_groups(trainer), new["groups"], old["groups"], strict=True):
        for name, value in _changed(now, before).items():
            if name == "lr" and "initial_lr" in now:  # the scheduler's, for step 0
                continue
            if name == "initial_lr":
                group["lr"] = group["lr"] * value / before[name] if before[name] else value
            group[name] = value
            report_change(f"The optimizer's {name}", before[name], value)
    for scheduler, now, before in zip(_schedulers(trainer), new["schedulers"], old["schedulers"], strict=True):
        vars(scheduler).update(deepcopy(_changed(now, before)))
    for config in trainer.lr_scheduler_configs:
        curve = config.scheduler
        if isinstance(curve, LambdaLR):  # its functions are this run's
            for group, base, factor in zip(curve.optimizer.param_groups, curve.base_lrs, curve.lr_lambdas, strict=True):
                group["lr"] = base * factor(curve.last_epoch)


def _inferred(trainer: Trainer) -> Settings:
    """From a restored state, the settings that training leaves alone."""
    fixed = ("initial_lr", "weight_decay", "base_lrs")
    settings = optimizer_settings(trainer)
    for part in ("groups", "schedulers"):
        settings[part] = [{name: one[name] for name in fixed if name in one} for one in settings[part]]
    return settings


def _changed(now: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in now.items() if before.get(name, value) != value}


def _plain_part(fields: dict[str, Any], leave_out: str) -> dict[str, Any]:
    return {name: deepcopy(value) for name, value in fields.items() if name != leave_out and is_plain(value)}


def _groups(trainer: Trainer) -> list[dict[str, Any]]:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]


def _schedulers(trainer: Trainer) -> Iterator[Any]:
    """With those inside a SequentialLR or a ChainedScheduler."""
    found: list[Any] = [config.scheduler for config in trainer.lr_scheduler_configs]
    for scheduler in found:
        found.extend(inner_schedulers(scheduler))
        yield scheduler
