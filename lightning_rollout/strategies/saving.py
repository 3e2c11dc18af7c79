"""Exports a LightningModule's policy under any strategy."""

import os
from pathlib import Path
from typing import Any

from torch import distributed

from lightning_rollout.strategies.kinds import shards_weights
from lightning_rollout.utils.disk import naming_full_disk
from lightning_rollout.weights.saving import save_model


def save_pretrained(module: Any, folder: str | os.PathLike[str], merge: bool = True) -> None:
    """Writes `module.model`, and `module.tokenizer` if there is one."""
    trainer, writes = module._trainer, module.global_rank == 0
    sharded = trainer is not None and shards_weights(trainer) and distributed.is_initialized()
    device = trainer.strategy.root_device if sharded else next(module.model.parameters()).device
    with naming_full_disk(Path(folder)):
        save_model(module.model, Path(folder), device, writes, merge)
        if writes and getattr(module, "tokenizer", None) is not None:
            module.tokenizer.save_pretrained(folder)
