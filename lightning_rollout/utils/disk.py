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
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def replace_atomically(new: Path, target: Path) -> None:
    """Syncs a file or folder to disk, and moves it to `target`.

    If a folder was at `target`, it ends up at `new`, for the caller to remove.
    """
    for path in (new, *new.rglob("*")):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    if not os.path.lexists(target) or not (new.is_dir() or target.is_dir()):
        new.replace(target)
        return
    status = ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE)
    if status != 0:
        # NFS cannot swap two paths. A crash between these renames leaves the old one whole, as `<name>.previous`.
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
    if not file.exists():
        return
    candidates = (file.with_stem(f"{file.stem}-{number}") for number in count(1))
    file.rename(next(path for path in candidates if not path.exists()))


def is_full_disk(error: BaseException) -> bool:
    """Whether an error that is not yet a `DiskFullError` comes from a full disk.

    It goes by the text, since safetensors and torch wrap the system's error in kinds of their own.
    """
    if isinstance(error, DiskFullError):
        return False
    text = "".join(traceback.format_exception(error))
    return any(os.strerror(code) in text for code in (errno.ENOSPC, errno.EDQUOT))


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Turns an error in the block that comes from a full disk into a `DiskFullError` that names `path`."""
    try:
        yield
    except BaseException as error:  # torch's CheckpointException is no Exception
        if is_full_disk(error):
            raise DiskFullError(f"The disk is full, so {path} could not be written. {DISK_REMEDY}") from error
        raise
