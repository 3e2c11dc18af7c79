"""A run's settings as plain data, for loggers and checkpoints."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lightning_rollout.algorithms import PolicyGradient
from lightning_rollout.utils.plain_data import describe
from lightning_rollout.utils.redaction import without_secrets

_OF_THE_TRAINER = ("accumulate_grad_batches", "gradient_clip_val", "max_steps", "precision", "world_size")


def run_settings(
    trainer: Trainer, algorithm: PolicyGradient, rollout: dict[str, Any], data: dict[str, Any]
) -> dict[str, Any]:
    """Named as the command names them."""
    groups = {
        "model": {name: one for name, one in trainer.lightning_module.hparams.items() if name != "algorithm"},
        "algorithm": vars(algorithm),
        "rollout": rollout,
        "data": data,
        "trainer": {name: getattr(trainer, name) for name in _OF_THE_TRAINER},
    }
    described = without_secrets(describe(groups))
    return {f"{group}.{name}": value for group, own in described.items() for name, value in own.items()}


def report_change(name: str, before: Any, now: Any) -> None:
    rank_zero_info(f"{name} was {before!r} in the checkpoint, and is now {now!r}.")
