"""Decides whether a call goes to a worker process, and packs it."""

import marshal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

from lightning_rollout.isolation.statelessness import Parts, stateless_parts
from lightning_rollout.lookup import USER_FILE, is_async

_HOOKS = ("log_metric", "log_extra")  # of a reward


class Job(NamedTuple):
    pickled: bytes
    hooks: dict[str, Callable[..., Any]]  # the worker's calls of these are made again here


def pack_job(function: Callable[..., Any], arguments: dict[str, Any], isolate: bool | None) -> Job | None:
    """None for a call that stays in this process. It is packed anew each time, since a constant may be rebound."""
    if isolate is False or is_async(function):
        return None
    hooks = {name: value for name, value in arguments.items() if name in _HOOKS and callable(value)}
    data = {name: value for name, value in arguments.items() if name not in hooks}
    parts = stateless_parts(function)
    if not isolate and (parts is None or not _is_plain(data)):
        return None
    parts = parts or Parts()
    with ExitStack() as by_value:
        # So that the worker need not import the user's module, with all that it imports and does.
        own = {one.__module__ for one in parts.functions}
        own |= {name for name in list(sys.modules) if name.startswith(USER_FILE)} if isolate else set()
        for name in own - cloudpickle.list_registry_pickle_by_value():
            if module := sys.modules.get(name):
                cloudpickle.register_pickle_by_value(module)
                by_value.callback(cloudpickle.unregister_pickle_by_value, module)
        return Job(cloudpickle.dumps((function, data, list(hooks), parts.imports)), hooks)


def _is_plain(arguments: dict[str, Any]) -> bool:
    """Numbers, text and containers of them, and no object whose methods could change it."""
    try:
        marshal.dumps([vars(one) if type(one) is SimpleNamespace else one for one in arguments.values()])
    except ValueError:
        return False
    return True
