"""The trainer's end of an engine process: starts it, calls it and stops it."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from lightning_rollout.engines.health import NAP_SECONDS, Silence
from lightning_rollout.engines.process.log import EngineLog
from lightning_rollout.engines.process.messages import PROGRESS, Call, build_backend
from lightning_rollout.engines.protocols import Backend, BackendMethod, P, T
from lightning_rollout.engines.spec import ModelSpec, Result, Watch
from lightning_rollout.errors import EngineError, EngineLostError
from lightning_rollout.records import Request

# With these, an engine would join the trainer's process group or copy its allocator settings.
_TRAINER_ONLY = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_", "MASTER_", "TORCHELASTIC_", "SLURM_", "OMPI_", "PMI_", "PMIX_"),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
)


def engine_environment(trainer_environment: Mapping[str, str], devices: Sequence[torch.device]) -> dict[str, str]:
    """The engine sees only the GPUs of its own ranks, in their order."""
    environment = {name: value for name, value in trainer_environment.items() if not name.startswith(_TRAINER_ONLY)}
    indices = [device.index for device in devices if device.type == "cuda"]
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed:
        visible = ",".join(listed.split(",")[index].strip() for index in indices)
    else:
        visible = ",".join(str(index) for index in indices)
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return environment | {"CUDA_VISIBLE_DEVICES": visible, "PYTHONPATH": search_path}


class EngineProcess:
    """It is killed if it owes an answer and gives no sign of life for `patience` seconds."""

    def __init__(self, environment: dict[str, str], log_path: Path | None, patience: float | None = None) -> None:
        self.silence = Silence(patience)
        self._fate = "The engine's process is gone."
        scratch = tempfile.mkdtemp(prefix="rollout-")
        log_path = log_path or Path(scratch, "engine.log")
        log_path.parent.mkdir(parents=True, exist_ok=True)
        self._socket, theirs = socket.socketpair()
        with theirs, log_path.open("ab") as log:
            self._log = EngineLog(log_path)
            supervisor = Path(__file__).with_name("supervisor.py")
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", supervisor, str(os.getpid()), str(theirs.fileno()), scratch],
                env=environment | {"TMPDIR": scratch},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is the trainer's to handle
            )
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._ids = count()
        self._pending: dict[int, Future[Any]] = {}
        self._watchers: dict[int, Watch] = {}
        self._outbox: list[Call] = []
        self._death: EngineError | None = None
        self._state_lock = threading.Lock()
        self._send_lock = threading.Lock()
        self._reader = threading.Thread(target=self._read_replies, name="engine-replies", daemon=True)
        self._reader.start()
        threading.Thread(target=self._kill_if_hung, name="engine-watchdog", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._supervisor.pid

    def start(self, factory: Callable[[ModelSpec], Backend], spec: ModelSpec) -> Future[None]:
        """Makes the backend. A class that the process could not import, such as one in `__main__`, goes by value."""
        _, future = self._enqueue(build_backend, cloudpickle.dumps(factory), spec)
        self._flush()
        return future

    def submit(self, method: BackendMethod[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Calls the backend's own version of that method, as in `submit(Backend.sleep, 2)`."""
        _, future = self._enqueue(method, *args, **kwargs)
        self._flush()
        return future

    def call(self, method: BackendMethod[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.submit(method, *args, **kwargs).result()

    async def generate(self, request: Request, watch: Watch | None) -> Result:
        """Calls from one turn of the event loop travel together, so the engine batches them alike in every run."""
        loop = asyncio.get_running_loop()

        def show(tokens: list[int]) -> None:
            if watch and not future.done() and watch(tokens):
                self.submit(Backend.interrupt, [call_id])

        call_id, future = self._enqueue(Backend.generate, request, watch is not None)
        if watch:
            self._watchers[call_id] = lambda tokens: loop.call_soon_threadsafe(show, tokens)
        loop.call_soon(self._flush)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self.submit(Backend.interrupt, [call_id])
            raise
        finally:
            self._watchers.pop(call_id, None)

    def wait_until_idle(self) -> None:
        self._flush()
        with self._state_lock:
            pending = list(self._pending.values())
        wait(pending)

    def close(self) -> None:
        self._supervisor.terminate()
        self._socket.shutdown(socket.SHUT_RDWR)  # frees the reader even if the server has lost its supervisor
        self._reader.join()
        for resource in (self._connection, self._socket, self._log):
            resource.close()

    def _enqueue(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[int, Future[Any]]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # the engine answers even if the caller gives up
        with self._state_lock:
            call_id = next(self._ids)
            if self._death:
                future.set_exception(self._death)
                return call_id, future
            self._pending[call_id] = future
            self._outbox.append((call_id, method, args, kwargs))
        return call_id, future

    def _flush(self) -> None:
        with self._state_lock:
            calls = self._outbox
            self._outbox = []
        if calls:
            with self._send_lock, contextlib.suppress(OSError):  # the reader reports a dead engine
                self._connection.send(calls)

    def _read_replies(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                call_id, result, failure = self._connection.recv()
                self._take_reply(call_id, result, failure)
        self._supervisor.wait()
        with self._state_lock:
            self._death = self._with_log(EngineLostError(self._fate))
            orphans = self._pending
            self._pending = {}
        for future in orphans.values():
            future.set_exception(self._death)

    def _take_reply(self, call_id: int, result: Any, failure: str | int | None) -> None:
        self.silence.reset()
        if failure == PROGRESS:
            watcher = self._watchers.get(call_id)
            if watcher:
                watcher(result)
            return
        with self._state_lock:
            future = self._pending.pop(call_id)
        if failure is None:
            future.set_result(result)
        else:
            future.set_exception(self._with_log(EngineError(f"The engine failed: {failure}")))

    def _kill_if_hung(self) -> None:
        while not self._death:
            self._reader.join(NAP_SECONDS)
            if self._pending:
                self.silence.note_nap()
            else:
                self.silence.reset()
            if self.silence.is_too_long:
                self._fate = f"The engine gave no sign of life for {self.silence.limit:g} s, and was killed."
                self._supervisor.terminate()

    def _with_log(self, error: EngineError) -> EngineError:
        error.add_note(self._log.explanation())
        return error
