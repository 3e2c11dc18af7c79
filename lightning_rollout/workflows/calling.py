"""Describes and calls the user's functions, sync or async."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache, wraps
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema, parse_google_format_docstring

from lightning_rollout.errors import InputError


def describe(tool: Callable[..., Any]) -> dict[str, Any]:
    """The schema of a function or method, from its type hints and whatever its docstring says."""
    if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
        raise InputError(f"A tool must be a function or a method, not {tool!r}.")
    return _describe(getattr(tool, "__func__", tool))


@lru_cache(1024)
def _describe(function: Callable[..., Any]) -> dict[str, Any]:
    doc = inspect.getdoc(function) or ""
    summary, described, _ = parse_google_format_docstring(doc)
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    documented = wraps(function)(lambda: None)  # a stand-in, so that the user's docstring is not changed
    # Transformers refuses a function without a summary, or with an argument that is not described.
    if not summary or set(names) - described.keys():
        if names:
            arguments = "".join(f"\n    {name}: {described.get(name, name)}" for name in names)
            documented.__doc__ = f"{summary or function.__name__}\n\nArgs:{arguments}"
        else:
            documented.__doc__ = function.__name__
    try:
        return dict(get_json_schema(documented))
    except Exception as error:  # Transformers raises several kinds of its own
        raise InputError(f"The tool {function.__name__!r} cannot be described: {error}") from error


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a sync or async function without blocking the event loop.

    A sync function gets a daemon thread of its own, so one that hangs holds up neither other calls nor the exit.
    """
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            # A future cannot hold StopIteration, and SystemExit or the like would end the event loop.
            is_ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
            outcome.set_exception(error if is_ordinary else RuntimeError(repr(error)))
        else:
            with contextlib.suppress(RuntimeError):  # the run has ended meanwhile
                outcome.set_result(result)

    threading.Thread(target=run, name="rollout-call", daemon=True).start()
    result = await asyncio.wrap_future(outcome)
    return await result if inspect.isawaitable(result) else result


_global_random = threading.Lock()


async def call_alone(function: Callable[..., Any], /, **kwargs: Any) -> Any:
    """Like `call`, but sync functions run one at a time.

    It is for an environment's `reset`, which in many libraries seeds the global random generator and draws from it.
    """

    def locked() -> Any:
        with _global_random:
            return function(**kwargs)

    return await call(locked)
