"""What we need of Lightning beyond its public interface."""

from typing import Any

from lightning.pytorch import Trainer


def batch_progress(trainer: Trainer) -> Any:
    """The fit loop's counts of batches: `current` within the epoch, and `total` over all epochs."""
    return trainer.fit_loop.epoch_loop.batch_progress


def batches_in_checkpoint(checkpoint: dict[str, Any]) -> int:
    """How many training batches had been processed, over all epochs."""
    return int(checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"])
