"""Values as the plain data that loggers and checkpoints can hold."""

import os
from collections.abc import Collection, Mapping
from enum import Enum
from functools import partial
from typing import Any


def described_arguments(variables: dict[str, Any], leave_out: Collection[str] = ()) -> dict[str, Any]:
    """A constructor's arguments as plain data. `variables` are its `locals()`, taken before it sets any others."""
    return {name: describe(one) for name, one in variables.items() if name not in ("self", "__class__", *leave_out)}


def describe(value: Any) -> Any:
    """A value as plain data. Any other object appears by its name alone, since its fields may hold an API key."""
    if isinstance(value, Enum):
        return describe(value.value)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)  # NumPy's subclasses would not load with `weights_only`
    if value is None:
        return None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(name): describe(one) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    if isinstance(value, partial):
        return describe(value.func)
    return str(getattr(value, "__name__", type(value).__name__))


def is_plain(value: Any) -> bool:
    """Whether a checkpoint that is loaded with `weights_only` can hold it."""
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
