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
from itertools import count

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 2.0
_NAP_SECONDS = 0.05
_NAPS_BETWEEN_LOOKS = 200
_SHARED = "/dev/shm/"
_SHARED_PREFIXES = ("psm_", "sem.mp-", "vllm_")  # multiprocessing's and vLLM's, and none of a user's own files


def _mapped_shared_files(group: int) -> set[int]:
    """Their inodes, since a semaphore is mapped under another name than it keeps."""
    inodes = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.getpgid(int(pid)) == group:
                with open(f"/proc/{pid}/maps", errors="replace") as maps:
                    inodes |= {int(line.split()[4]) for line in maps if f" {_SHARED}" in line}
    return inodes


def _remove_shared_files(inodes: set[int]) -> None:
    if not inodes:
        return
    for entry in os.scandir(_SHARED):
        if entry.name.startswith(_SHARED_PREFIXES) and entry.inode() in inodes:
            with contextlib.suppress(OSError):
                os.unlink(entry)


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
    command = [sys.executable, "-P", "-u", "-m", "lightning_rollout.engines.process.server", str(descriptor)]
    server = subprocess.Popen(command, pass_fds=[descriptor], process_group=0)
    os.close(descriptor)
    shared: set[int] = set()
    for naps in count():
        ended = bool(stop_requests) or os.getppid() != trainer_pid or server.poll() is not None
        if ended or naps % _NAPS_BETWEEN_LOOKS == 0:  # on the way too, for a process that dies by itself
            shared |= _mapped_shared_files(server.pid)
        if ended:
            break
        time.sleep(_NAP_SECONDS)
    if server.returncode:
        print(f"The engine's process ended with status {server.returncode}.", flush=True)
    for stop_signal in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, stop_signal)
        _reap(_GRACE_SECONDS)
    _remove_shared_files(shared)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    supervise(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
