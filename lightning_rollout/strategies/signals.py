"""On SIGTERM or SLURM's signal to requeue, all ranks stop between two updates and write a checkpoint."""

import signal
import threading
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_rollout.patches.lightning import cluster_environment
from lightning_rollout.patches.ray import is_rays_handler
from lightning_rollout.strategies.kinds import world

Handlers = dict[int, Any]
_received: dict[Trainer, set[int]] = {}  # by this rank, in the latest fit


class Requeue(SIGTERMException):
    """The run stops, for SLURM to start it again."""


def users_handlers(trainer: Trainer) -> Handlers:
    """For the signals that end a run. Call it before Lightning installs its own."""
    numbers = [signal.SIGTERM]
    environment = cluster_environment(trainer)
    if isinstance(environment, SLURMEnvironment) and environment.auto_requeue and environment.requeue_signal:
        numbers.append(environment.requeue_signal)
    return {number: _users_handler(number) for number in numbers}


def _users_handler(number: int) -> Any:
    """A script that has called `ray.init` has Ray's handler, which would exit before the checkpoint is written."""
    handler = signal.getsignal(number)
    return signal.SIG_DFL if is_rays_handler(handler) else handler


def take_over_signals(trainer: Trainer, users: Handlers) -> Handlers:
    """Until the fit ends. Lightning's handlers, which it returns, start collectives wherever a signal finds a rank."""
    received: set[int] = set()

    def note(number: int, frame: Any) -> None:
        if not received and trainer.strategy.launcher:
            trainer.strategy.launcher.kill(number)
        received.add(number)
        if callable(users[number]):
            users[number](number, frame)

    _received.clear()
    _received[trainer] = received
    if threading.current_thread() is not threading.main_thread():
        return {}
    # Lightning does not requeue on a signal that the user handles.
    taken = [number for number, handler in users.items() if signal.getsignal(number) != handler]
    return {number: signal.signal(number, note) for number in taken}


def is_terminated(trainer: Trainer) -> bool:
    """On this rank."""
    return bool(_received.get(trainer))


def stop_if_terminated(trainer: Trainer) -> None:
    """All ranks call it, and stop if any has had a signal. The rollout that is under way is sampled again."""
    own = set(_received.get(trainer, ()))
    received = {number for of_a_rank in world(trainer).gather(own) for number in of_a_rank}
    # A launcher that saw another rank fail would end the first while it still writes.
    status = 128 + signal.SIGTERM if trainer.is_global_zero else 0
    if received - {signal.SIGTERM}:
        raise Requeue(status)
    if received:
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.save_on_exception = True
        raise SIGTERMException(status)


def save_and_requeue(lightnings: Handlers) -> None:
    """On all ranks, once what was offloaded is back."""
    for number, handler in lightnings.items():
        if number != signal.SIGTERM:
            handler(number, None)
