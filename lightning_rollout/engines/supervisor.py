"""Runs an engine's server, and removes all that it started when either the server or the trainer is gone.

A process of its own, because a killed trainer cleans up nothing and a stuck engine notices nothing.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 2.0


def _reap(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.01)


def supervise(trainer_pid: int, descriptor: int, scratch: str) -> None:
    stop_requests: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stop_requests.append(number))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    command = [sys.executable, "-P", "-u", "-m", "lightning_rollout.engines.server", str(descriptor)]
    server = subprocess.Popen(command, pass_fds=[descriptor], process_group=0)
    os.close(descriptor)
    while not stop_requests and os.getppid() == trainer_pid and server.poll() is None:
        time.sleep(0.05)
    if server.returncode:
        print(f"The engine's process ended with status {server.returncode}.", flush=True)
    # SIGTERM first: multiprocessing's resource tracker survives it, and then unlinks the others' shared memory.
    for stop_signal in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, stop_signal)
        _reap(_GRACE_SECONDS)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    supervise(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
