"""Makes one call of a tool, and turns whatever happens into something to tell the model."""

import asyncio
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from lightning_rollout.errors import WorkflowError
from lightning_rollout.isolation.jobs import pack_job
from lightning_rollout.isolation.workers import Workers
from lightning_rollout.utils.failures import Failures
from lightning_rollout.utils.lookup import is_async
from lightning_rollout.workflows.calling import call
from lightning_rollout.workflows.generate import Limits

Tool = Callable[..., Any]
_MOST_WORKERS = 64
_FAILURES_TO_STOP = 16


class ToolRunner:
    """With `isolate`, sync `tools` run in other processes. An environment's methods never do."""

    def __init__(self, tools: Sequence[Tool], limits: Limits, isolate: bool | None) -> None:
        self.tools, self._seconds, self._isolate = list(tools), limits.tool_timeout, isolate
        self.workers = Workers(_MOST_WORKERS)
        rule = (WorkflowError, limits.max_failure_ratio, _FAILURES_TO_STOP)
        self.failures = Failures("tool calls", "the model was told", *rule, proven=True)

    async def run(self, request: dict[str, Any], offered: dict[str, Tool]) -> tuple[Any, BaseException | None]:
        """A wrong name or wrong arguments are the model's failure, and do not count against the tool."""
        name, arguments = request["name"], request["arguments"]
        try:
            if name not in offered:
                raise NameError(f"There is no tool {name!r}, only {list(offered)}.")
            inspect.signature(offered[name]).bind(**arguments)
        except (NameError, TypeError) as error:
            return _told(error), error
        try:
            result = await self._call(offered[name], arguments)
        except (Exception, SystemExit) as error:
            self.failures.note(f"One of {name!r} ended with {_told(error)}")
            return _told(error), error
        self.failures.note(None)
        return _as_content(result), None

    async def _call(self, tool: Tool, arguments: dict[str, Any]) -> Any:
        isolated = self._isolate and tool in self.tools and not is_async(tool)
        job = pack_job(tool, arguments) if isolated else None
        limit = asyncio.timeout(None if job else self._seconds)
        try:
            async with limit:
                return await (self.workers.run(job, self._seconds) if job else call(tool, **arguments))
        except TimeoutError:
            if job or limit.expired():
                raise TimeoutError(f"The tool did not answer within {self._seconds} seconds.") from None
            raise


def _told(error: BaseException) -> str:
    return _whole(f"{type(error).__name__}: {error}")


def _as_content(result: Any) -> Any:
    if not (isinstance(result, list) and result and all(map(_is_part, result))):
        return _whole(str(result))
    return [part | {"text": _whole(part["text"])} if part["type"] == "text" else part for part in result]


def _is_part(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    return kind in ("image", "image_url") or (kind == "text" and isinstance(value.get("text"), str))


def _whole(text: str) -> str:
    """Without halves of characters, which a file's name may have and no tokenizer takes."""
    return text.encode(errors="replace").decode()
