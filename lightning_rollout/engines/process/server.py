"""The engine process: runs the trainer's calls on a backend, concurrently."""

import asyncio
import contextlib
import gc
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from lightning_rollout.engines.process.messages import PROGRESS, build_backend
from lightning_rollout.engines.protocols import Backend
from lightning_rollout.engines.spec import Result
from lightning_rollout.records import Request

_PULSE_SECONDS = 1.0
_CHECK_SECONDS = 30.0


class BackendServer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._backend: Backend | None = None
        self._generating = 0

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            pulse = tasks.create_task(self._pulse())
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    for call_id, method, args, kwargs in await asyncio.to_thread(self._connection.recv):
                        tasks.create_task(self._answer(call_id, method, args, kwargs))
            pulse.cancel()

    async def _pulse(self) -> None:
        """Tells a long generation from a hung one."""
        while True:
            await asyncio.sleep(_PULSE_SECONDS)
            self._exit_if_dead()
            if self._generating and await self._is_well():
                self._connection.send((None, None, PROGRESS))

    async def _is_well(self) -> bool:
        if self._backend is None:
            return False
        try:
            await asyncio.wait_for(self._backend.check(), _CHECK_SECONDS)
        except Exception:
            self._exit_if_dead()
            return False
        return True

    def _exit_if_dead(self) -> None:
        """A backend that has lost a process of its own cannot recover, and the trainer starts another."""
        if self._backend is not None and self._backend.dead:
            os._exit(1)

    async def _answer(
        self, call_id: int, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        result = None
        failure = None
        try:
            if method is build_backend:
                self._backend = build_backend(*args)
                gc.freeze()  # or each full collection would hold up the replies for 0.3 s
            elif method is Backend.generate:
                result = await self._generate(call_id, *args)
            else:
                result = await getattr(self._backend, method.__name__)(*args, **kwargs)
        except Exception as error:
            traceback.print_exc()
            await self._is_well()  # a dead engine must not pass for a bad call
            failure = f"{type(error).__name__}: {error}"
        self._connection.send((call_id, result, failure))

    async def _generate(self, call_id: int, request: Request, watched: bool) -> Result:
        assert self._backend is not None
        watch = partial(self._show_tokens, call_id) if watched else None
        self._generating += 1
        try:
            return await self._backend.generate(call_id, request, watch)
        finally:
            self._generating -= 1

    def _show_tokens(self, call_id: int, tokens: list[int]) -> None:
        self._connection.send((call_id, tokens, PROGRESS))


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    asyncio.run(BackendServer(Connection(descriptor)).serve())
