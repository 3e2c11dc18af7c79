"""Packs a call for a worker process."""

import site
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from lightning_rollout.utils.lookup import USER_FILE

_HOOKS = ("log_metric", "log_extra")  # a reward's arguments that are functions of the trainer
_LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages())


class PackedCall(NamedTuple):
    """A function and its arguments, ready to be sent to a worker."""

    pickled: bytes
    hooks: dict[str, Callable[..., Any]]  # the worker records its calls of these, and the trainer replays them


def pack_call(function: Callable[..., Any], arguments: dict[str, Any]) -> PackedCall:
    """Pickles a call. The function is pickled anew each time, since a global that it reads may have changed."""
    hooks = {name: value for name, value in arguments.items() if name in _HOOKS and callable(value)}
    data = {name: value for name, value in arguments.items() if name not in hooks}
    with ExitStack() as by_value:
        # So that the worker need not import the user's module, with all that it imports and does.
        for name in _users_modules(function) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            by_value.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return PackedCall(cloudpickle.dumps((function, data, list(hooks))), hooks)


def _users_modules(function: Callable[..., Any]) -> set[str]:
    """The user's modules that must be pickled by value. There are none for a library's function."""
    if isinstance(function, partial):
        function = function.func
    home = getattr(function, "__module__", None) or ""
    file = getattr(sys.modules.get(home), "__file__", None)
    if not home.startswith(USER_FILE) and (home.startswith("lightning_rollout.") or not file):
        return set()
    if file and file.startswith(_LIBRARY_FOLDERS):
        return set()
    return {home} | {name for name in list(sys.modules) if name.startswith(USER_FILE)}
