"""Finds the function that a name in a config stands for, and tells its kind."""

import inspect
import pkgutil
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from lightning_rollout.errors import InputError

USER_FILE = "user_file_"  # begins the module name of a file that is loaded here


def find(name: Any, kind: str) -> Any:
    """`name` is "file.py:function" or "module:function". Anything but text is returned as it is."""
    if not isinstance(name, str):
        return name
    place, _, function = name.rpartition(":")
    try:
        return (
            getattr(_load(Path(place).expanduser()), function) if place.endswith(".py") else pkgutil.resolve_name(name)
        )
    except (ImportError, AttributeError, OSError, ValueError) as error:
        raise InputError(f"The {kind} {name!r} could not be loaded: {error}") from error


def is_async(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _load(file: Path) -> Any:
    """Once, so that tools and rewards from one file share its state."""
    name = USER_FILE + file.stem
    identity = (file.resolve(), file.read_bytes())
    if getattr(sys.modules.get(name), "__loaded_from__", None) != identity:
        spec: Any = spec_from_file_location(name, file)
        module: Any = module_from_spec(spec)
        sys.modules[name] = module
        spec.loader.exec_module(module)
        module.__loaded_from__ = identity
    return sys.modules[name]
