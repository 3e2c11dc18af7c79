"""Calls to an engine's actors, and waiting for their answers."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_rollout.engines.protocols import BackendMethod, P, T
from lightning_rollout.errors import EngineError

_LATE = "An engine on Ray did not answer in time."
_POLL_SECONDS = 0.2


def call_backend(actor: Any, method: BackendMethod[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Any:
    """Returns Ray's reference to the answer of the backend behind that actor."""
    return actor.call.remote(method, *args, **kwargs)


class Answers:
    """Turns Ray's references into results, or into an EngineError."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._closed = threading.Event()

    def first(self, calls: list[Any], deadline: float, late: str = _LATE) -> Any:
        """The first of those calls to end. `deadline` is a time on the monotonic clock."""
        while True:
            ready, _ = self._ray.wait(calls, timeout=_POLL_SECONDS)
            if ready:
                return ready[0]
            if self._closed.is_set() or time.monotonic() > deadline:
                raise EngineError(late)

    def get(self, call: Any, deadline: float, late: str = _LATE) -> Any:
        with self._actor_errors():
            return _unless_error(self._ray.get(self.first([call], deadline, late)))

    async def get_async(self, call: Any) -> Any:
        with self._actor_errors():
            return _unless_error(await call)

    def close(self) -> None:
        """Every thread that waits gives up."""
        self._closed.set()

    @contextmanager
    def _actor_errors(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            raise EngineError(f"The engine's actor failed: {error}") from None


def _unless_error(result: Any) -> Any:
    if isinstance(result, EngineError):
        raise result
    return result
