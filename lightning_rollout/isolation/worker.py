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
    """The message with its length before it."""
    return HEADER.pack(len(message)) + message


def _answer(call: bytes, replies: BinaryIO) -> bytes:
    """Runs a pickled call, and returns its result, its calls of the hooks and its error, pickled.

    It first sends an empty reply once the call is unpickled, so that imports do not count towards a time limit.
    """
    logged: list[Any] = []

    def log(hook: str, *args: Any, **kwargs: Any) -> None:
        logged.append((hook, args, kwargs))

    try:
        try:
            function, arguments, hooks = pickle.loads(call)
        finally:
            replies.write(framed(b""))
            replies.flush()
        result = function(**arguments, **{hook: partial(log, hook) for hook in hooks})
        return bytes(cloudpickle.dumps((result, logged, None)))
    except BaseException as error:
        return pickle.dumps((None, [], (type(error).__name__, str(error), traceback.format_exc())))


def serve(descriptor: int) -> None:
    """Answers the calls that come over a socket, until it closes."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # die with the trainer
    os.set_inheritable(descriptor, False)
    with open(descriptor, "rb") as calls, open(descriptor, "wb", closefd=False) as replies:
        while header := calls.read(HEADER.size):
            (size,) = HEADER.unpack(header)
            reply = _answer(calls.read(size), replies)
            replies.write(framed(reply))
            replies.flush()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
