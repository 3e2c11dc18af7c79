"""Keeps `report.html` up to date while a run goes on."""

import time
import warnings
from pathlib import Path

from lightning.pytorch import Trainer

from lightning_rollout.monitoring.report.history import History
from lightning_rollout.monitoring.report.page import write_page
from lightning_rollout.strategies.kinds import local_log_dir
from lightning_rollout.utils.disk import set_aside

_INTERVAL = 60.0


class RunReport:
    def __init__(self) -> None:
        self.history = History()
        self._file: Path | None = None
        self._own: set[Path] = set()

    def open(self, trainer: Trainer, title: str) -> None:
        """On all ranks. The first one writes."""
        folder = local_log_dir(trainer)
        self._file = folder / "report.html" if folder and trainer.is_global_zero else None
        self._title = title
        self._written_at = time.monotonic()

    def refresh(self, trainer: Trainer) -> None:
        if self._file and time.monotonic() > self._written_at + _INTERVAL:
            self._write(self._file, f"Running at step {trainer.global_step}")

    def close(self, trainer: Trainer, exception: BaseException | None) -> None:
        file = self._file
        self._file = None
        if not (file and self.history.rollouts):
            return
        if exception is None:
            self._write(file, f"Finished at step {trainer.global_step}")
        else:
            first_line = f"{type(exception).__name__}: {exception}".partition("\n")[0]
            self._write(file, f"Stopped at step {trainer.global_step}", first_line)

    def _write(self, file: Path, state: str, cause: str = "") -> None:
        """A report that cannot be written must neither end the run nor hide why it ended."""
        try:
            if file not in self._own:
                set_aside(file)
                self._own.add(file)
            write_page(file, self.history, self._title, f"{state}, {time.strftime('%Y-%m-%d %H:%M %Z')}. {cause}")
        except OSError as error:
            warnings.warn(f"{file} could not be written: {error}", stacklevel=1)
        self._written_at = time.monotonic()
