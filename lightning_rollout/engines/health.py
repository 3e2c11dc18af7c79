"""When an engine counts as hung, and how often it is started again."""

import asyncio
from collections.abc import Coroutine
from typing import Any

NAP_SECONDS = 0.25


class Silence:
    """How long an engine has owed an answer.

    It counts its watcher's naps and not the clock, so a job that was suspended does not lose its engines.
    """

    def __init__(self, limit: float | None) -> None:
        self.limit = limit
        self._seconds = 0.0

    def note_nap(self) -> None:
        self._seconds += NAP_SECONDS

    def reset(self) -> None:
        self._seconds = 0.0

    @property
    def is_too_long(self) -> bool:
        return self.limit is not None and self._seconds > self.limit


async def await_answer(question: Coroutine[Any, Any, None], seconds: float) -> None:
    """Raises TimeoutError after a silence of that length."""
    silence = Silence(seconds)
    answer = asyncio.ensure_future(question)
    try:
        while not silence.is_too_long:
            await asyncio.wait([answer], timeout=NAP_SECONDS)
            if answer.done():
                return answer.result()
            silence.note_nap()
    finally:
        answer.cancel()
    raise TimeoutError


class RestartBudget:
    """Counts one engine's failures in a row."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self.failures = 0

    def note_failure(self) -> None:
        self.failures += 1

    def reset(self) -> None:
        self.failures = 0

    @property
    def is_spent(self) -> bool:
        return self.failures > self._max_restarts
