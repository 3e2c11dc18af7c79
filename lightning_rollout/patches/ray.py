"""What we need of Ray beyond its public interface. Ray is optional, so it is imported only where it is used."""

import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning_rollout.patches.replacing import replacing


def on_loopback() -> AbstractContextManager[None]:
    """A Ray that starts within it takes no other address. Its processes need RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0."""
    from ray._private import ray_constants

    return replacing(ray_constants, "ENABLE_RAY_CLUSTER", False)


@contextmanager
def keeping_sigterm_handler() -> Iterator[None]:
    """For `ray.init`, which would install a handler that exits at once, and for `ray.shutdown`."""
    from ray._private import utils

    handler = signal.getsignal(signal.SIGTERM)
    try:
        with replacing(utils, "set_sigterm_handler", lambda _: None):
            yield
    finally:
        # Ray's C++ core changes the handler too, unseen by Python.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def is_rays_handler(handler: Any) -> bool:
    """Whether a signal's handler is the one that `ray.init` installs."""
    return str(getattr(handler, "__module__", "")).startswith("ray._private.")
