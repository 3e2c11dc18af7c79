"""An event loop in a thread of its own, which lends blocking work back to the thread that waits for it.

A notebook's main thread already runs a loop, and async rewards keep clients that are bound to one loop. Sync rewards
go the other way: time limits that use signals, like math-verify's, work only in the main thread.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_LONGEST_NAP = 0.5


class BackgroundLoop:
    """Runs coroutines in a thread of its own. They can hand blocking work back, with `run_in_caller`.

    That work is done by the thread that waits in `run` or `help`.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="rollout-loop", daemon=True)
        self._thread.start()

    def help(self, until: Callable[[], bool], seconds: float | None = None) -> None:
        """Does the work that coroutines hand back, until `until()` is true or `seconds` have passed."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while not until():
            left = deadline - time.monotonic()
            if left <= 0:
                return
            try:
                job = self._jobs.get(timeout=min(left, _LONGEST_NAP))
            except Empty:
                continue
            if job is None:  # from `wake_helper`
                continue
            func, future = job
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(func())
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:
                future.set_exception(error)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine to its end, and meanwhile does the work that is handed back."""
        future = self.submit(coroutine)
        future.add_done_callback(lambda _: self.wake_helper())
        self.help(future.done)
        return future.result()

    def wake_helper(self) -> None:
        """Makes `help` check its condition now."""
        self._jobs.put(None)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def call(self, func: Callable[[], T]) -> T:
        """Calls a function in the loop's thread, and waits for its result."""

        async def on_loop() -> T:
            return func()

        return self.submit(on_loop()).result()

    async def run_in_caller(self, func: Callable[[], T]) -> T:
        """Calls a function in the thread that waits in `run` or `help`."""
        future: Future[T] = Future()
        self._jobs.put((func, future))
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Stops the loop, and cancels whatever is unfinished."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(timeout=5)  # an async reward that blocks the loop must not block the exit too

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
