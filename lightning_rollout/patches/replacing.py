"""Replaces an attribute of another library's object for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replacing(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Raises AttributeError if there is nothing to replace, so that a renamed attribute is noticed."""
    original = getattr(owner, name)
    was_its_own = name in vars(owner)  # and not its class's
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if was_its_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
