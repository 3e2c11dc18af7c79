"""What the ranks of a run tell each other."""

from typing import Any, TypeVar

import torch.distributed as distributed
from lightning.pytorch import Trainer

T = TypeVar("T")


def gather(trainer: Trainer, value: T) -> list[T]:
    """Every rank's value, on every rank. All ranks must call it."""
    if trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * trainer.world_size
    distributed.all_gather_object(values, value)
    return values
