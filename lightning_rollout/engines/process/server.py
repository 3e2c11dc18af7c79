"""The engine process: runs the trainer's calls on a backend, concurrently."""

import asyncio
import contextlib
import gc
import os
import pkgutil
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from lightning_rollout.engines.spec import PROGRESS

_PULSE_SECONDS, _CHECK_SECONDS = 1.0, 30.0


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._backend: Any = None
        self._generating = 0

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            pulse = tasks.create_task(self._pulse())
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    for call in await asyncio.to_thread(self._connection.recv):
                        tasks.create_task(self._answer(*call))
            pulse.cancel()

    async def _pulse(self) -> None:
        """Tells a long generation from a hung one."""
        while True:
            await asyncio.sleep(_PULSE_SECONDS)
            self._exit_if_dead()
            if self._generating and await self._is_well():
                self._connection.send((None, None, PROGRESS))

    async def _is_well(self) -> bool:
        try:
            await asyncio.wait_for(self._backend.check(), _CHECK_SECONDS)
        except Exception:
            self._exit_if_dead()
            return False
        return True

    def _exit_if_dead(self) -> None:
        """A backend that has lost a process of its own cannot recover, and the trainer starts another."""
        if self._backend and self._backend.dead:
            os._exit(1)

    async def _answer(self, call_id: int, method: str, args: tuple[Any, ...]) -> None:
        result = failure = None
        self._generating += method == "generate"
        try:
            if method == "start":
                self._backend = pkgutil.resolve_name(args[0])(*args[1:])
                gc.freeze()  # or each full collection would hold up the replies for 0.3 s
            elif method == "generate":
                request, watched = args
                watch = (lambda tokens: self._connection.send((call_id, tokens, PROGRESS))) if watched else None
                result = await self._backend.generate(call_id, request, watch)
            else:
                result = await getattr(self._backend, method)(*args)
        except Exception as error:
            traceback.print_exc()
            await self._is_well()  # a dead engine must not pass for a bad call
            failure = f"{type(error).__name__}: {error}"
        self._generating -= method == "generate"
        self._connection.send((call_id, result, failure))


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    asyncio.run(Server(Connection(descriptor)).serve())
