"""Puts a file or a folder in the place of another, so that a crash leaves one of the two whole."""

import ctypes
import os
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def replace_atomically(new: Path, target: Path) -> None:
    """If a folder was there, it ends up at `new`, for the caller to remove."""
    for path in (new, *new.rglob("*")):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    if not os.path.lexists(target) or not (new.is_dir() or target.is_dir()):
        new.replace(target)
    elif ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE):
        # NFS cannot swap. Between these renames the old one is whole, under a name that says so.
        previous = target.rename(target.with_name(f"{target.name}.previous"))
        new.rename(target)
        previous.rename(new)
