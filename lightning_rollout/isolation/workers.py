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
from lightning_rollout.isolation.jobs import PackedCall

_PATIENCE = 0.1  # seconds that a call waits for a busy worker before another is started
_START_TIMEOUT = 600.0  # for a worker to start, and to import what a function needs


class ProcessDied(RuntimeError):
    """A worker ended, or was killed, before it answered."""


class _Worker:
    """One worker process, and the socket to it."""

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

    async def run(self, call: bytes, seconds: float | None) -> bytes:
        self.loading = True
        try:
            await self._load(call)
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

    async def _load(self, call: bytes) -> None:
        """Sends a call, and waits until the worker has unpickled it."""
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                await asyncio.get_running_loop().sock_sendall(self._socket, worker.framed(call))
                await self._receive()
        except TimeoutError:
            raise ProcessDied(f"Its process had not imported it after {_START_TIMEOUT:g} s, and was killed.") from None

    async def _receive(self) -> bytes:
        (size,) = worker.HEADER.unpack(await self._read(worker.HEADER.size))
        return await self._read(size)

    async def _read(self, size: int) -> bytes:
        found = bytearray()
        while len(found) < size:
            part = await asyncio.get_running_loop().sock_recv(self._socket, min(size - len(found), 1 << 20))
            if not part:
                raise EOFError
            found += part
        return bytes(found)


class Workers:
    """A pool of worker processes, which grows as the calls need it.

    Args:
        most: The largest number of workers.
        eager: Whether a call that finds all workers busy starts another at once. If not, it first waits a moment.
    """

    def __init__(self, most: int, eager: bool = False) -> None:
        self._most = most
        self._eager = eager
        self._all: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._line = asyncio.Lock()  # held by the call whose turn it is to get a worker
        self._changed = asyncio.Event()  # set when a worker becomes idle or is killed

    @property
    def busy(self) -> int:
        return len(self._all) - len(self._idle)

    async def run(self, call: PackedCall, seconds: float | None) -> Any:
        """Runs a call in a worker, and returns its result.

        Raises TimeoutError, ProcessDied, or an error with the name and the text of the function's own.
        """
        taken = await self._take()
        try:
            result, logged, failure = pickle.loads(await taken.run(call.pickled, seconds))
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
            call.hooks[hook](*args, **kwargs)
        return result

    def close(self) -> None:
        """Kills the workers. The pool can then be used again, on another event loop."""
        while self._all:
            self._all.pop().kill()
        self._idle = []
        self._line = asyncio.Lock()
        self._changed = asyncio.Event()

    async def _take(self) -> _Worker:
        """An idle worker, or a new one. Calls get theirs in the order in which they came."""
        async with self._line:
            out_of_patience = False
            while not self._idle:
                # A worker that is still importing may be free soon, and a new one would take as long.
                all_at_work = out_of_patience and not any(one.loading for one in self._all)
                should_grow = (self._eager or all_at_work) and len(self._all) < self._most
                if not self._all or should_grow:
                    started = _Worker()
                    self._all.add(started)
                    return started
                self._changed.clear()
                out_of_patience = True
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE):
                        await self._changed.wait()
                        out_of_patience = False
            return self._idle.pop()
