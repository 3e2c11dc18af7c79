"""A run's output folder, which belongs to that run alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_rollout.cli.launch import was_requeued
from lightning_rollout.errors import InputError

_REQUEUE_CHECKPOINTS = "hpc_ckpt_*.ckpt"  # Lightning's name
_RESULTS = ("model/*", "checkpoints/*.ckpt", "exports/*", "episodes/train/*", _REQUEUE_CHECKPOINTS)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Locks the folder against other runs, until the block or the process ends."""
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is using {folder}. Choose another `paths.output_dir`.") from None
    try:
        yield
    finally:
        lock.release()


def checkpoint_to_resume(ckpt_path: str | None, folder: Path, checkpoints: str | None) -> str | None:
    """The `ckpt_path` to give Lightning. Raises if the folder holds another run's results.

    `checkpoints` is where this run saves its own.
    """
    is_remote = "://" in (checkpoints or "")
    own = Path(checkpoints if checkpoints and not is_remote else folder / "checkpoints")
    saved = [one for one in (*own.glob("last*.ckpt"), *folder.glob(_REQUEUE_CHECKPOINTS)) if one.exists()]
    if ckpt_path == "last" or (was_requeued() and saved):
        if saved:
            return str(max(saved, key=lambda one: one.stat().st_mtime))
        if is_remote:  # Lightning looks there
            return ckpt_path
        if was_requeued():
            return None
        raise InputError(
            f"`ckpt_path=last` finds no checkpoint in {own}. Set `paths.output_dir` to the folder of the run to resume."
        )
    resumes_own = False
    if ckpt_path:
        is_local = any(Path(ckpt_path).resolve().is_relative_to(one.resolve()) for one in (folder, own))
        resumes_own = is_local or (is_remote and ckpt_path.startswith(str(checkpoints)))
    has_results = any(any(folder.glob(pattern)) for pattern in _RESULTS)
    if has_results and not (resumes_own or was_requeued()):
        raise InputError(
            f"{folder} holds another run's results. Choose another `paths.output_dir`, "
            "or go on with that run by `ckpt_path=last`."
        )
    return ckpt_path
