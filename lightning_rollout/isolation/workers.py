"""The trainer's end of the worker processes. It lives on one event loop at a time."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from typing import Any

from lightning_rollout.isolation import worker
from lightning_rollout.isolation.jobs import Job

_PATIENCE = 0.1  # seconds that a call waits for a busy worker before another is started
_START_TIMEOUT = 600.0  # for a worker to start, and to import what a function needs


class ProcessDied(RuntimeError):
    pass


class _Worker:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", worker.__name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # so that all it started can be killed with it
            )
        self.loading = False

    async def run(self, job: bytes, seconds: float | None) -> bytes:
        self.loading = True
        try:
            await self._load(job)
            self.loading = False
            async with asyncio.timeout(seconds):
                return await self._receive()
        except (EOFError, ConnectionError):
            status = self.kill()
            ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise ProcessDied(f"Its process {ending}.") from None

    def kill(self) -> int:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._socket.close()
        return self._process.wait()

    async def _load(self, job: bytes) -> None:
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                await asyncio.get_running_loop().sock_sendall(self._socket, worker.framed(job))
                await self._receive()
        except TimeoutError:
            raise ProcessDied(f"Its process had not imported it after {_START_TIMEOUT:g} s, and was killed.") from None

    async def _receive(self) -> bytes:
        return await self._read(*worker.HEADER.unpack(await self._read(worker.HEADER.size)))

    async def _read(self, size: int) -> bytes:
        found = bytearray()
        while len(found) < size:
            if not (part := await asyncio.get_running_loop().sock_recv(self._socket, min(size - len(found), 1 << 20))):
                raise EOFError
            found += part
        return bytes(found)


class Workers:
    """There are as many as the calls keep busy, up to `most`. If `eager`, no call waits while there could be more."""

    def __init__(self, most: int, eager: bool = False) -> None:
        self._most, self._eager = most, eager
        self._all: set[_Worker] = set()
        self.close()

    @property
    def busy(self) -> int:
        return len(self._all) - len(self._idle)

    async def run(self, job: Job, seconds: float | None) -> Any:
        """Raises TimeoutError, ProcessDied, or an error with the name and the text of the function's own."""
        taken = await self._take()
        try:
            result, logged, failure = pickle.loads(await taken.run(job.pickled, seconds))
        except BaseException:
            self._all.discard(taken)
            taken.kill()
            raise
        else:
            self._idle.append(taken)
        finally:
            self._changed.set()
        if failure:
            name, text, trace = failure
            error = type(name, (Exception,), {"__module__": "builtins"})(text)
            error.add_note(f"In its own process:\n{trace}")
            raise error
        for hook, args, kwargs in logged:
            job.hooks[hook](*args, **kwargs)
        return result

    def close(self) -> None:
        """It can be used again, on another loop."""
        while self._all:
            self._all.pop().kill()
        self._idle: list[_Worker] = []
        self._line, self._changed = asyncio.Lock(), asyncio.Event()

    async def _take(self) -> _Worker:
        async with self._line:
            waited = False
            while not self._idle:
                all_at_work = waited and not any(one.loading for one in self._all)
                if not self._all or ((self._eager or all_at_work) and len(self._all) < self._most):
                    self._all.add(started := _Worker())
                    return started
                self._changed.clear()
                waited = True
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE):
                        waited = not await self._changed.wait()
            return self._idle.pop()
