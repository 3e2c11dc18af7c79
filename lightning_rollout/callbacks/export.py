"""The callback that writes the model in Hugging Face's format as training goes."""

import os
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_rollout.errors import InputError, require_count
from lightning_rollout.strategies.kinds import world


class ExportModel(Callback):
    """A callback that saves the model in Hugging Face's format, through the module's `save_pretrained`.

    Args:
        dirpath: The model goes here when training ends. A new run refuses a folder that holds an export.
        every_n_train_steps: Also writes `step-<n>` folders inside it. 0 is never.
        options: Passed to `save_pretrained`, such as `merge=False`.

    Example::

        export = ExportModel("trained", every_n_train_steps=100)
        L.Trainer(callbacks=[RolloutCallback("math"), export], max_steps=500).fit(model, datamodule=data)
    """

    def __init__(self, dirpath: str | os.PathLike[str], every_n_train_steps: int = 0, **options: Any) -> None:
        require_count("every_n_train_steps", every_n_train_steps, minimum=0)
        self.dirpath = Path(dirpath)
        self.every_n_train_steps = every_n_train_steps
        self.options = options

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not hasattr(pl_module, "save_pretrained"):
            raise InputError(f"ExportModel needs {type(pl_module).__name__} to have a `save_pretrained(folder)`.")
        if self.dirpath.is_file():
            raise InputError(f"ExportModel needs a folder, and {self.dirpath} is a file.")

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        patterns = ("*model*.safetensors", "step-*")
        with world(trainer).together():
            if trainer.global_step == 0 and any(any(self.dirpath.glob(pattern)) for pattern in patterns):
                raise InputError(f"{self.dirpath} holds an earlier export. Give ExportModel another folder.")

    @override
    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._step_before = trainer.global_step

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        step = trainer.global_step
        interval = self.every_n_train_steps
        has_stepped = step != self._step_before  # not while gradients accumulate
        if interval and has_stepped and step % interval == 0:
            pl_module.save_pretrained(self.dirpath / f"step-{step}", **self.options)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.save_pretrained(self.dirpath, **self.options)
