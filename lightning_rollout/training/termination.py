"""On SIGTERM, all ranks stop between two updates and write a checkpoint."""

import signal
import threading
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_rollout.training.strategies import world

_terminated: list[Trainer] = []


def take_over_sigterm(trainer: Trainer, users_handler: Any) -> None:
    """Until the fit ends. Lightning's handler starts a collective wherever the signal finds a rank."""

    def note(number: int, frame: Any) -> None:
        if not is_terminated(trainer):
            _terminated.append(trainer)
            if trainer.strategy.launcher:
                trainer.strategy.launcher.kill(number)
        if callable(users_handler):
            users_handler(number, frame)

    _terminated.clear()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, note)


def is_terminated(trainer: Trainer) -> bool:
    """On this rank."""
    return trainer in _terminated


def stop_if_terminated(trainer: Trainer) -> None:
    """All ranks call it, and stop if any has had the signal. The rollout that is under way is sampled again."""
    if any(world(trainer).gather(is_terminated(trainer))):
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.save_on_exception = True
        # A launcher that saw another rank fail would end the first while it still writes.
        raise SIGTERMException(128 + signal.SIGTERM if trainer.is_global_zero else 0)
