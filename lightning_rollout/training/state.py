"""The callback's part of a checkpoint."""

from copy import deepcopy
from typing import Any

from lightning_rollout.errors import InputError
from lightning_rollout.training.loaders import Rollouts
from lightning_rollout.training.reporter import Reporter

FORMAT_VERSION = 4
_ADDED_SINCE_FORMAT_1: dict[str, Any] = {
    "kl_coef": None,
    "unfinished": [],
    "endpoint": None,
    "window": None,
    "curves": {},
}


def save_state(rollouts: Rollouts, reporter: Reporter, global_step: int) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "seed": rollouts.seed,
        "initial_validation": reporter.initial_validation,
        "endpoint": rollouts.serving and rollouts.serving.state_dict(),
        "window": rollouts.window and rollouts.window.state_dict(global_step),
        "curves": deepcopy(reporter.report.history.curves),
    } | rollouts.maker.state_dict()


def load_state(rollouts: Rollouts, reporter: Reporter, saved: dict[str, Any]) -> None:
    if saved["format"] > FORMAT_VERSION:
        raise InputError(f"The checkpoint has format {saved['format']}: upgrade lightning-rollout to open it.")
    state = _ADDED_SINCE_FORMAT_1 | saved
    rollouts.seed, reporter.initial_validation = state["seed"], state["initial_validation"]
    reporter.report.history.curves = deepcopy(state["curves"])
    rollouts.maker.load_state_dict(state)
    if rollouts.serving and state["endpoint"]:
        rollouts.serving.load_state_dict(state["endpoint"])
    if rollouts.window and state["window"]:
        rollouts.window.load_state_dict(state["window"])
