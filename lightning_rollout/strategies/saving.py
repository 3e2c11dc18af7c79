"""Exports a LightningModule's policy under any strategy."""

import os
from pathlib import Path
from typing import Any

from torch import distributed

from lightning_rollout.chat.codec import Codec
from lightning_rollout.chat.renderer import ChatFormat, Renderer
from lightning_rollout.patches.lightning import attached_trainer
from lightning_rollout.strategies.kinds import shards_weights
from lightning_rollout.utils.disk import naming_full_disk
from lightning_rollout.weights.export import unwrap
from lightning_rollout.weights.saving import save_model


def save_pretrained(module: Any, folder: str | os.PathLike[str], merge: bool = True) -> None:
    """Writes a LightningModule's policy as a folder that Transformers and vLLM load.

    It works under every strategy. Call it on every rank.

    Args:
        module: Its `model` is written, and its `tokenizer` if it has one.
        folder: Weights of an earlier export in it are replaced.
        merge: For a model with a LoRA adapter. The adapter is merged in, and also written to `folder/adapter`.
            If False, only the adapter is written.

    Example::

        trainer.fit(module, datamodule=data)
        lightning_rollout.save_pretrained(module, "trained")
    """
    trainer = attached_trainer(module)
    writes = module.global_rank == 0
    if trainer is not None and shards_weights(trainer) and distributed.is_initialized():
        device = trainer.strategy.root_device
    else:
        device = next(module.model.parameters()).device
    tokenizer = getattr(module, "tokenizer", None)
    end_ids = () if tokenizer is None else Renderer(Codec(tokenizer, unwrap(module.model)), ChatFormat()).end_ids
    read_with = module.hparams.get("model_init_kwargs") or {}
    with naming_full_disk(Path(folder)):
        save_model(module.model, Path(folder), device, writes, merge, end_ids=end_ids, read_with=read_with)
        if writes and tokenizer is not None:
            tokenizer.save_pretrained(folder)
