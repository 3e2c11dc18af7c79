"""Makes one call of a tool, and turns whatever happens into something to tell the model."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from lightning_rollout.errors import WorkflowError
from lightning_rollout.isolation.jobs import pack_call
from lightning_rollout.isolation.workers import Workers
from lightning_rollout.utils.failures import Failures
from lightning_rollout.utils.lookup import is_async
from lightning_rollout.workflows.calling import call
from lightning_rollout.workflows.generate import Limits

Tool = Callable[..., Any]
_MOST_WORKERS = 64
_FAILURES_TO_STOP = 16


class ToolRunner:
    """Calls the tools that the model asks for, under `tool_timeout`, and counts their failures.

    With `isolate`, sync `tools` run in worker processes. An environment's methods never do.
    """

    def __init__(self, tools: Sequence[Tool], limits: Limits, isolate: bool | None) -> None:
        self.tools = list(tools)
        self._seconds = limits.tool_timeout
        self._isolate = isolate
        self.workers = Workers(_MOST_WORKERS)
        self.failures = Failures(
            what="tool calls",
            outcome="the model was told",
            error=WorkflowError,
            max_ratio=limits.max_failure_ratio,
            min_failures=_FAILURES_TO_STOP,
            known_to_work=True,
        )

    async def run(self, request: dict[str, Any], offered: dict[str, Tool]) -> tuple[Any, BaseException | None]:
        """Returns the content of the tool's message, and the error if there was one.

        A wrong name or wrong arguments are the model's failure, and do not count against the tool.
        """
        name = request["name"]
        arguments = request["arguments"]
        try:
            if name not in offered:
                raise NameError(f"There is no tool {name!r}, only {list(offered)}.")
            inspect.signature(offered[name]).bind(**arguments)
        except (NameError, TypeError) as error:
            return _error_text(error), error
        try:
            result = await self._call(offered[name], arguments)
        except (Exception, SystemExit) as error:
            self.failures.note(f"One of {name!r} ended with {_error_text(error)}")
            return _error_text(error), error
        self.failures.note(None)
        return _as_content(result), None

    async def _call(self, tool: Tool, arguments: dict[str, Any]) -> Any:
        is_isolated = self._isolate and tool in self.tools and not is_async(tool)
        limit = asyncio.timeout(None if is_isolated else self._seconds)  # a worker keeps its own time
        try:
            async with limit:
                if is_isolated:
                    return await self.workers.run(pack_call(tool, arguments), self._seconds)
                return await call(tool, **arguments)
        except TimeoutError:
            if is_isolated or limit.expired():
                raise TimeoutError(f"The tool did not answer within {self._seconds} seconds.") from None
            raise


def _error_text(error: BaseException) -> str:
    return _encodable(f"{type(error).__name__}: {error}")


def _as_content(result: Any) -> Any:
    """A list of text and image parts stays one. Any other result becomes text."""
    is_parts = isinstance(result, list) and result and all(map(_is_part, result))
    if not is_parts:
        return _encodable(str(result))
    return [part | {"text": _encodable(part["text"])} if part["type"] == "text" else part for part in result]


def _is_part(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    return kind in ("image", "image_url") or (kind == "text" and isinstance(value.get("text"), str))


def _encodable(text: str) -> str:
    """Replaces lone surrogates, which a file's name may have and no tokenizer takes."""
    return text.encode(errors="replace").decode()
