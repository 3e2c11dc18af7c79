"""Writing so that neither a crash nor a full disk harms what was there."""

import ctypes
import errno
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from lightning_rollout.errors import DiskFullError

DISK_REMEDY = (
    "Earlier checkpoints and exports are whole. Free some space or choose another folder, and resume with `ckpt_path`. "
    "A new checkpoint needs room beside the one that it replaces."
)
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


@contextmanager
def writing_whole(file: Path) -> Iterator[Path]:
    """Yields a hidden path beside the file, which takes its place if the block ends well."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}")
    try:
        yield partial
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def set_aside(file: Path) -> None:
    """Renames an earlier run's file to the first free `<name>-<n>`."""
    if file.exists():
        file.rename(next(path for n in count(1) if not (path := file.with_stem(f"{file.stem}-{n}")).exists()))


def is_full_disk(error: BaseException) -> bool:
    """By its text, since safetensors and torch pass the system's error on in kinds of their own."""
    text = "".join(traceback.format_exception(error))
    return not isinstance(error, DiskFullError) and any(
        os.strerror(code) in text for code in (errno.ENOSPC, errno.EDQUOT)
    )


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # which torch's CheckpointException is
        if is_full_disk(error):
            raise DiskFullError(f"The disk is full, so {path} could not be written. {DISK_REMEDY}") from error
        raise
