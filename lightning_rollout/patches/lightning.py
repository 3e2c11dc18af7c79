"""What we need of Lightning beyond its public interface."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.trainer.states import TrainerFn

# What a sharded checkpoint's folder holds, unless DeepSpeed wrote it.
SHARDED_CHECKPOINT_FILE = "meta.pt"


def batch_progress(trainer: Trainer) -> Any:
    """The fit loop's counts of batches: `current` within the epoch, and `total` over all epochs."""
    return trainer.fit_loop.epoch_loop.batch_progress


def batch_index(trainer: Trainer) -> int:
    """The `batch_idx` of the training step that is under way."""
    return trainer.fit_loop.epoch_loop.batch_idx


def batches_in_checkpoint(checkpoint: dict[str, Any]) -> int:
    """How many training batches had been processed, over all epochs."""
    return int(checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"])


def saved_batch_progress(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """`is_last_batch`, and `current` and `total`, which each count the ready, started, processed and completed."""
    return checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]


def saved_epoch_progress(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """`current` and `total`, which each count the ready, started, processed and completed epochs."""
    return checkpoint["loops"]["fit_loop"]["epoch_progress"]


def advance_logger_step(checkpoint: dict[str, Any], steps: int) -> None:
    """Changes the step at which a run that resumes from it goes on logging."""
    checkpoint["loops"]["fit_loop"]["epoch_loop.state_dict"]["_batches_that_stepped"] += steps


def attached_trainer(module: LightningModule) -> Trainer | None:
    """None where `module.trainer` would raise."""
    return module._trainer


def attach_as_for_fit(trainer: Trainer, module: LightningModule, data: LightningDataModule) -> None:
    """Links the three as `Trainer.fit` does, and starts nothing."""
    trainer.strategy.connect(module)
    module.trainer = trainer
    data.trainer = trainer
    trainer.datamodule = data  # type: ignore[attr-defined]
    trainer.state.fn = TrainerFn.FITTING


def cluster_environment(trainer: Trainer) -> ClusterEnvironment:
    """Also on one device, whose strategy has none."""
    return trainer._accelerator_connector.cluster_environment


def hide_val_dataloader(data: LightningDataModule) -> None:
    """Lightning then sees a DataModule without validation, though its class has the method."""
    data.val_dataloader = partial(LightningDataModule.val_dataloader, data)  # type: ignore[method-assign]


def zero_gradients_before_the_step(module: Any, batch_idx: int) -> None:
    """Calls the module's `optimizer_zero_grad` now, and skips the call that Lightning makes after `training_step`."""
    vars(module).pop("optimizer_zero_grad", None)  # left by a step that raised
    module.optimizer_zero_grad(module.current_epoch, batch_idx, module.trainer.optimizers[0])

    def skip_once(*_: Any) -> None:
        del module.optimizer_zero_grad

    module.optimizer_zero_grad = skip_once


def wrap_save_checkpoint(strategy: Strategy, around: Callable[..., None]) -> None:
    """The strategy then calls `around(strategy, its own method, ...)`. A second wrapper replaces the first."""
    own = partial(type(strategy).save_checkpoint, strategy)
    strategy.save_checkpoint = partial(around, strategy, own)  # type: ignore[method-assign]


def wrap_load_checkpoint(strategy: Strategy, around: Callable[..., Any]) -> None:
    """As `wrap_save_checkpoint`."""
    own = partial(type(strategy).load_checkpoint, strategy)
    strategy.load_checkpoint = partial(around, strategy, own)  # type: ignore[method-assign]
