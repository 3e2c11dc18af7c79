"""Finds the function that a name in a config stands for, and tells its kind."""

import inspect
import os
import pkgutil
import sys
from importlib import import_module, invalidate_caches
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from lightning_rollout.errors import InputError

# A user's file is a module in a package whose name spells out its folder. It can then import its neighbours, and a
# process that it spawns can import it: Python finds the package through this module.
USER_FILE = f"{__name__}.folder_"
__path__: list[str] = []


class _FolderFinder:
    """Imports the package `USER_FILE` + a folder's path in hexadecimal, whose modules are that folder's files."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        encoded = name.removeprefix(USER_FILE)
        if encoded == name or "." in encoded:
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [os.fsdecode(bytes.fromhex(encoded))]
        return spec


sys.meta_path.append(_FolderFinder)


def find(name: Any, kind: str) -> Any:
    """Loads what "file.py:function" or "module:function" names. Anything but text is returned as it is.

    `kind`, such as "reward", names it in the error.
    """
    if not isinstance(name, str):
        return name
    place, _, function = name.rpartition(":")
    try:
        if place.endswith(".py"):
            return getattr(_load(Path(place).expanduser()), function)
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, OSError, ValueError) as error:
        raise InputError(f"The {kind} {name!r} could not be loaded: {error}") from error


def is_async(function: Any) -> bool:
    """Whether it is an async function, or an object whose `__call__` is one."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _load(file: Path) -> Any:
    """Imports a file, and again only if it has changed, so that tools and rewards from one file share its state."""
    folder = str(file.resolve().parent)
    package = import_module(USER_FILE + os.fsencode(folder).hex())
    name = f"{package.__name__}.{file.stem}"
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a `math_verify.py` there does not hide the library
    invalidate_caches()
    identity = (file.resolve(), file.read_bytes())
    if getattr(sys.modules.get(name), "__loaded_from__", None) != identity:
        spec: Any = spec_from_file_location(name, file)
        module: Any = module_from_spec(spec)
        sys.modules[name] = module
        spec.loader.exec_module(module)
        module.__loaded_from__ = identity
    return sys.modules[name]
