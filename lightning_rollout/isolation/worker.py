"""A worker process: runs the functions that it is sent, one at a time."""

import ctypes
import os
import pickle
import signal
import struct
import sys
import traceback
from functools import partial
from typing import Any, BinaryIO

import cloudpickle

HEADER = struct.Struct("!Q")
_PR_SET_PDEATHSIG = 1


def framed(message: bytes) -> bytes:
    return HEADER.pack(len(message)) + message


def _answer(job: bytes, replies: BinaryIO) -> bytes:
    """Says when it is ready to call the function, so that imports do not count towards a time limit."""
    logged: list[Any] = []

    def log(hook: str, *args: Any, **kwargs: Any) -> None:
        logged.append((hook, args, kwargs))

    try:
        try:
            function, arguments, hooks = pickle.loads(job)
        finally:
            replies.write(framed(b""))
            replies.flush()
        result = function(**arguments, **{hook: partial(log, hook) for hook in hooks})
        return bytes(cloudpickle.dumps((result, logged, None)))
    except BaseException as error:
        return pickle.dumps((None, [], (type(error).__name__, str(error), traceback.format_exc())))


def serve(descriptor: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.set_inheritable(descriptor, False)
    with open(descriptor, "rb") as jobs, open(descriptor, "wb", closefd=False) as replies:
        while header := jobs.read(HEADER.size):
            replies.write(framed(_answer(jobs.read(*HEADER.unpack(header)), replies)))
            replies.flush()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
