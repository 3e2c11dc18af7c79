"""Packs a call for a worker process."""

import site
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from lightning_rollout.utils.lookup import USER_FILE

_HOOKS = ("log_metric", "log_extra")  # of a reward
_LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages())


class Job(NamedTuple):
    pickled: bytes
    hooks: dict[str, Callable[..., Any]]  # the worker's calls of these are made again here


def pack_job(function: Callable[..., Any], arguments: dict[str, Any]) -> Job:
    """It is packed anew each time, since a constant may be rebound."""
    hooks = {name: value for name, value in arguments.items() if name in _HOOKS and callable(value)}
    data = {name: value for name, value in arguments.items() if name not in hooks}
    with ExitStack() as by_value:
        # So that the worker need not import the user's module, with all that it imports and does.
        for name in _users_modules(function) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            by_value.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return Job(cloudpickle.dumps((function, data, list(hooks))), hooks)


def _users_modules(function: Callable[..., Any]) -> set[str]:
    """A library's function goes by its name."""
    home = getattr(function.func if isinstance(function, partial) else function, "__module__", None) or ""
    file = getattr(sys.modules.get(home), "__file__", None)
    if not home.startswith(USER_FILE) and (home.startswith("lightning_rollout.") or not file):
        return set()
    if file and file.startswith(_LIBRARY_FOLDERS):
        return set()
    return {home} | {name for name in list(sys.modules) if name.startswith(USER_FILE)}
