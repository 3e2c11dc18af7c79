"""Makes a checkpoint safe to write and exact to resume from."""

import os
import shutil
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, Strategy
from typing_extensions import override

from lightning_rollout.utils.disk import naming_full_disk, replace_atomically
from lightning_rollout.utils.ranks import Ranks


def batches_trained(trainer: Trainer) -> int:
    """Since the run began, without those that are still being accumulated."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress
    return int(progress.total.processed) - _accumulating(trainer)


def rewind_to_last_update(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """A checkpoint holds no gradients, so a resumed run must redo the batches that were still being accumulated."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    if unfinished := _accumulating(trainer):
        for counts in (progress["current"], progress["total"]):
            counts.update(dict.fromkeys(counts, counts["processed"] - unfinished))
        progress["is_last_batch"] = False


def move_within_epoch(checkpoint: dict[str, Any], batch: int, ends_epoch: bool) -> None:
    """Makes Lightning resume before that batch of its epoch, or with `ends_epoch` of the next."""
    loop = checkpoint["loops"]["fit_loop"]
    batches, epochs = loop["epoch_loop.batch_progress"], loop["epoch_progress"]
    is_under_way = epochs["current"]["started"] > epochs["current"]["processed"] and batches["current"]["processed"]
    finished = int(bool(is_under_way and (ends_epoch or batches["is_last_batch"])))
    for counts in epochs.values():
        done = counts["processed"] + finished
        counts.update(ready=done + 1, started=done + 1, processed=done, completed=done)
    total = batches["total"]
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] += total["processed"] - total["completed"]
    total.update(dict.fromkeys(total, total["processed"]))
    batches.update(current=dict.fromkeys(total, batch), is_last_batch=False)


def _accumulating(trainer: Trainer) -> int:
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress
    done: int = progress.current.processed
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
        strategy.save_checkpoint = partial(_save, strategy)  # type: ignore[method-assign]


def load_without_a_shared_disk(strategy: Strategy) -> None:
    """DeepSpeed wants to see every rank's optimizer file, though each rank reads only its own."""
    if isinstance(strategy, DeepSpeedStrategy):
        strategy.load_checkpoint = partial(_load_own_part, strategy)  # type: ignore[method-assign]


def _load_own_part(strategy: Any, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
    folder, ranks = Path(checkpoint_path, "checkpoint"), Ranks.in_teams(strategy.world_size)
    here = {file.name for file in folder.glob("*optim_states.pt")}
    elsewhere = set[str]().union(*ranks.gather(here)) - here
    with ExitStack() as stand_ins:
        for name in elsewhere if here and strategy.local_rank == 0 else ():
            with suppress(FileExistsError):  # so that only an empty file of our own is ever removed
                (folder / name).touch(exist_ok=False)
                stand_ins.callback((folder / name).unlink)
        ranks.gather(None)
        checkpoint = type(strategy).load_checkpoint(strategy, checkpoint_path, weights_only)
        ranks.gather(None)
    return checkpoint


def _save(strategy: Any, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
    save = partial(type(strategy).save_checkpoint, strategy, checkpoint, storage_options=storage_options)
    if "://" in os.fspath(filepath):
        return save(filepath)
    target = Path(strategy.broadcast(os.path.abspath(filepath)))
    if target.is_dir() and not any((target / mark).exists() for mark in ("meta.pt", "latest")):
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
            save(scratch / target.name)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        # In turn, since machines may or may not share the disk. A listing is fresh on NFS, where a look-up is not.
        for node in range(getattr(strategy, "num_nodes", 1)):
            strategy.barrier()
            is_its_turn = strategy.local_rank == 0 and getattr(strategy, "node_rank", 0) == node
            if is_its_turn and scratch.name in os.listdir(target.parent):
                if isinstance(strategy, DeepSpeedStrategy) and (scratch / target.name).is_dir():
                    # Every machine reads the tag from there, and only the first is given it.
                    (scratch / target.name / "latest").write_text("checkpoint")
                if (scratch / target.name).exists():
                    replace_atomically(scratch / target.name, target)
                shutil.rmtree(scratch)
