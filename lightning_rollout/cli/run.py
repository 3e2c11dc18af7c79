"""What a run from the command line adds to a plain `Trainer.fit`."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only
from transformers.utils.logging import disable_progress_bar as hide_transformers_bars
from typing_extensions import override

from lightning_rollout.patches.torch import cpu_has_bf16
from lightning_rollout.utils.disk import set_aside


def calm_console() -> None:
    """A warning is its message, without the line of code that gave it."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    for harmless in ("You defined a `validation_step` but", r"`isinstance\(treespec, LeafSpec\)`"):  # both Lightning's
        warnings.filterwarnings("ignore", harmless)
    hide_transformers_bars()
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_about_the_run)


def _is_about_the_run(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(("💡 Tip", "TPU available"))


def fastest_precision(accelerator: str) -> str:
    """Without hardware for bf16, it is many times slower than fp32."""
    if accelerator != "cpu" and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return "bf16-mixed" if cpu_has_bf16() else "32-true"


class MetricsFile(CSVLogger):
    """Writes `metrics.csv` straight into the folder. Lightning would delete an earlier run's, so that is renamed."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name=None, version="", flush_logs_every_n_steps=1)
        self._is_first_use = True

    @property
    @override
    def experiment(self) -> Any:
        if self._is_first_use:
            self._is_first_use = False
            rank_zero_only(set_aside)(Path(self.log_dir, "metrics.csv"))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Experiment logs directory")
            return super().experiment


class ValidateAtEnd(Callback):
    """Lightning validates when it is asked to stop, but not when it reaches `max_steps` between two validations."""

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True


def summary(trainer: Trainer, before: dict[str, float], output_dir: Path) -> str:
    lines = [""]
    moments: dict[str, Any] = {
        "before training": before,
        f"after {trainer.global_step} steps": trainer.callback_metrics,
    }
    for moment, metrics in moments.items():
        if "val/reward" in metrics:
            lines.append(f"val/reward {moment}: {float(metrics['val/reward']):.3f}")
    files = {"Model": "model", "Metrics": "metrics.csv", "Report": "report.html"}
    lines += [f"{label}: {output_dir / name}" for label, name in files.items()]
    return "\n".join(lines)
