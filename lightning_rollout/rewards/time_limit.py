"""Stops a function that runs too long in the main thread.

It uses SIGPROF, because math-verify, which rewards often call, takes SIGALRM for itself.
"""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any


class OutOfTime(BaseException):
    """A call ran past its time limit. It is no `Exception`, which a reward might catch and turn into a score of 0."""


def call_with_time_limit(func: Callable[[], Any], seconds: float | None) -> Any:
    """Calls `func`, and raises `OutOfTime` after `seconds`. Outside the main thread there is no limit."""
    if seconds is None or threading.current_thread() is not threading.main_thread():
        return func()
    deadline = time.monotonic() + seconds
    running = True

    def interrupt(*_: object) -> None:
        if running and time.monotonic() >= deadline:
            raise OutOfTime

    # The timer thread reaches a function that waits. The CPU timer reaches one that holds the GIL, as `re` does.
    previous = signal.signal(signal.SIGPROF, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGPROF))
    try:
        timer.start()
        signal.setitimer(signal.ITIMER_PROF, seconds, 0.5)
        result = func()
    finally:
        running = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGPROF, previous or signal.SIG_IGN)  # by default, a late signal would kill
    if time.monotonic() >= deadline:  # a bare `except` swallowed the interruption
        raise OutOfTime
    return result
