"""Tries again after an error that can pass."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from lightning_rollout.errors import PassingError

T = TypeVar("T")
ATTEMPTS = 6
_FIRST_DELAY = 0.25


async def with_retries(attempt: Callable[[], Awaitable[T]]) -> T:
    """Awaits `attempt()`, up to `ATTEMPTS` times while it raises `PassingError`.

    The waits are random, so that requests which failed together are not made again together.
    """
    for number in range(ATTEMPTS - 1):
        try:
            return await attempt()
        except PassingError as error:
            await asyncio.sleep(error.retry_after + random.uniform(0, _FIRST_DELAY * 2**number))
    return await attempt()
