"""Makes a checkpoint safe to write and exact to resume from."""

import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, Strategy
from typing_extensions import override

from lightning_rollout.patches import deepspeed
from lightning_rollout.patches.lightning import (
    SHARDED_CHECKPOINT_FILE,
    advance_logger_step,
    batch_progress,
    saved_batch_progress,
    saved_epoch_progress,
    wrap_load_checkpoint,
    wrap_save_checkpoint,
)
from lightning_rollout.utils.disk import naming_full_disk, replace_atomically
from lightning_rollout.utils.ranks import Ranks


def batches_trained(trainer: Trainer) -> int:
    """Since the run began, without those that are still being accumulated."""
    return int(batch_progress(trainer).total.processed) - _accumulating(trainer)


def rewind_to_last_update(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """A checkpoint holds no gradients, so a resumed run must redo the batches that were still being accumulated."""
    progress = saved_batch_progress(checkpoint)
    if unfinished := _accumulating(trainer):
        for counts in (progress["current"], progress["total"]):
            counts.update(dict.fromkeys(counts, counts["processed"] - unfinished))
        progress["is_last_batch"] = False


def move_within_epoch(checkpoint: dict[str, Any], batch: int, ends_epoch: bool) -> None:
    """Makes Lightning resume before that batch of its epoch, or with `ends_epoch` of the next."""
    batches = saved_batch_progress(checkpoint)
    epochs = saved_epoch_progress(checkpoint)
    has_begun = epochs["current"]["started"] > epochs["current"]["processed"] and batches["current"]["processed"] > 0
    finishes_epoch = has_begun and (ends_epoch or batches["is_last_batch"])
    for counts in epochs.values():
        done = counts["processed"] + 1 if finishes_epoch else counts["processed"]
        counts.update(ready=done + 1, started=done + 1, processed=done, completed=done)
    total = batches["total"]
    advance_logger_step(checkpoint, total["processed"] - total["completed"])
    total.update(dict.fromkeys(total, total["processed"]))
    batches["current"] = dict.fromkeys(total, batch)
    batches["is_last_batch"] = False


def _accumulating(trainer: Trainer) -> int:
    done: int = batch_progress(trainer).current.processed
    return done % trainer.accumulate_grad_batches if done < trainer.num_training_batches else 0


class _Streaming(TorchCheckpointIO):
    """Lightning's own builds the file twice in memory and once in the temporary folder."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in os.fspath(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        with open(path, "wb") as file:
            torch.save(checkpoint, file)


def save_atomically(strategy: Strategy) -> None:
    """Lightning writes sharded checkpoints over the old ones, and moves single files in from another file system.

    The sharded strategies take no CheckpointIO plugin, so this stands in front of the strategy's method.
    """
    if type(strategy.checkpoint_io) is TorchCheckpointIO:
        strategy.checkpoint_io = _Streaming()
        wrap_save_checkpoint(strategy, _save)


def load_without_a_shared_disk(strategy: Strategy) -> None:
    """DeepSpeed wants to see every rank's optimizer file, though each rank reads only its own."""
    if isinstance(strategy, DeepSpeedStrategy):
        wrap_load_checkpoint(strategy, _load_own_part)


def _load_own_part(
    strategy: Any, load: Callable[..., Any], checkpoint_path: Any, weights_only: bool | None = None
) -> Any:
    """Empty files stand in for those that are on other machines."""
    ranks = Ranks.in_teams(strategy.world_size)
    here = {file.name for file in deepspeed.optimizer_files(Path(checkpoint_path))}
    everywhere = {name for of_a_rank in ranks.gather(here) for name in of_a_rank}
    with ExitStack() as stand_ins:
        if here and strategy.local_rank == 0:
            for name in everywhere - here:
                file = Path(checkpoint_path, deepspeed.TAG, name)
                with suppress(FileExistsError):  # so that only an empty file of our own is ever removed
                    file.touch(exist_ok=False)
                    stand_ins.callback(file.unlink)
        ranks.gather(None)
        checkpoint = load(checkpoint_path, weights_only)
        ranks.gather(None)
    return checkpoint


def _save(
    strategy: Any, save: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
) -> None:
    if "://" in os.fspath(filepath):
        return save(checkpoint, filepath, storage_options=storage_options)
    target = Path(strategy.broadcast(os.path.abspath(filepath)))
    if target.is_dir() and not any((target / mark).exists() for mark in (SHARDED_CHECKPOINT_FILE, deepspeed.TAG_FILE)):
        raise IsADirectoryError(f"{target} is a folder that holds no checkpoint, so it is not replaced by one.")
    scratch = target.with_name(f".{target.name}.saving")
    with naming_full_disk(target):
        if strategy.local_rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)  # left by a crash
        strategy.barrier()
        if strategy.local_rank == 0:
            scratch.mkdir(parents=True, exist_ok=True)
        strategy.barrier()
        try:
            save(checkpoint, scratch / target.name, storage_options=storage_options)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        # In turn, since machines may or may not share the disk. A listing is fresh on NFS, where a look-up is not.
        for node in range(getattr(strategy, "num_nodes", 1)):
            strategy.barrier()
            is_its_turn = strategy.local_rank == 0 and getattr(strategy, "node_rank", 0) == node
            if is_its_turn and scratch.name in os.listdir(target.parent):
                _move_into_place(strategy, scratch / target.name, target)
                shutil.rmtree(scratch)


def _move_into_place(strategy: Strategy, written: Path, target: Path) -> None:
    if isinstance(strategy, DeepSpeedStrategy) and written.is_dir():
        # Every machine reads the tag from there, and only the first is given it.
        (written / deepspeed.TAG_FILE).write_text(deepspeed.TAG)
    if written.exists():
        replace_atomically(written, target)
