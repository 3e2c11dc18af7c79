"""The OpenAI-compatible routes."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from lightning_rollout.chat.replies import Reply
from lightning_rollout.endpoint import schema
from lightning_rollout.endpoint.guard import Refusal
from lightning_rollout.endpoint.replies import Answer
from lightning_rollout.errors import ContextFullError, EngineError, EpisodeOver, InputError

Body = TypeVar("Body", bound=BaseModel)


class Caller(NamedTuple):
    """What an API key stands for: how its requests are answered, and where their replies are recorded."""

    generate: Callable[..., Awaitable[Reply]]  # takes the arguments of a workflow's `generate`
    tokenizer: Any
    record: Callable[[str, Reply], object] = lambda call_id, reply: None


def make_app() -> FastAPI:
    """The app with OpenAI's routes. It must be served behind a `Guard`, which finds each request's `Caller`."""
    app = FastAPI(openapi_url=None)
    for kind in (Refusal, InputError, EpisodeOver, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": "policy", "object": "model", "created": 0, "owned_by": "lightning-rollout"}
        return JSONResponse({"object": "list", "data": [model]})

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read(request, schema.Chat)
        tools = [] if body.tool_choice == "none" else [tool.model_dump() for tool in body.tools or ()]
        return await _answer(request, body, [message.for_model() for message in body.messages], tools)

    @app.post("/v1/completions")
    async def text(request: Request) -> Response:
        body = await read(request, schema.Text)
        return await _answer(request, body, body.prompt, [])

    return app


async def read(request: Request, kind: type[Body]) -> Body:
    """Validates the request's JSON body, and refuses a bad one with a 400 that names the field."""
    try:
        return kind.model_validate_json(await request.body() or "{}")
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise Refusal(400, f"{place or 'The body'}: {first['msg']}", param=place or None) from error


async def _answer(request: Request, body: schema.Chat | schema.Text, prompt: Any, tools: list[Any]) -> Response:
    """Generates a request's choices, and returns them whole or as a stream. It stops if the client goes away."""
    caller: Caller = request.scope["caller"]
    answer = Answer(body, caller.tokenizer)
    limit = body.max_completion_tokens or body.max_tokens
    chunks: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()  # None ends them

    def on_text(index: int, text: str) -> None:
        chunks.put_nowait(answer.text_chunk(index, text))

    def choice(index: int) -> Any:
        return caller.generate(prompt, tools, limit, body.stop, partial(on_text, index) if body.stream else None)

    async def generate() -> list[Reply]:
        try:
            async with asyncio.TaskGroup() as tasks:
                others = [tasks.create_task(choice(index)) for index in range(1, body.n)]
                # Not in a task: in a burst of requests, that would put its reply behind all the others.
                first = await choice(0)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        replies = [first, *(task.result() for task in others)]
        for call_id, reply in zip(answer.choice_ids(), replies, strict=True):
            caller.record(call_id, reply)
        chunks.put_nowait(None)
        return replies

    def cancel_work(disconnect: asyncio.Future[Any]) -> None:
        if not disconnect.cancelled():
            work.cancel()

    work = asyncio.create_task(generate())
    work.add_done_callback(lambda _: chunks.put_nowait(None))
    # The body has been read, so the next message can only say that the client has gone.
    disconnect: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    disconnect.add_done_callback(cancel_work)
    try:
        # Even a stream waits for its first chunk, so that a request which is refused gets the right status.
        first = await chunks.get()
    finally:
        disconnect.cancel()
    if work.cancelled():
        return Response(status_code=499)
    if first is None:
        work.result()  # raises if the generation failed
    if body.stream:
        return StreamingResponse(_events(answer, first, chunks, work), media_type="text/event-stream")
    return JSONResponse(answer.whole(work.result()))


async def _events(
    answer: Answer, chunk: dict[str, Any] | None, chunks: asyncio.Queue[Any], work: asyncio.Task[list[Reply]]
) -> AsyncIterator[str]:
    """The server-sent events of a streamed answer. `chunk` is the first, which has already left `chunks`."""

    def events(*bodies: dict[str, Any]) -> str:
        return "".join(f"data: {json.dumps(body)}\n\n" for body in bodies)

    try:
        yield events(*answer.opening_chunks())
        while chunk is not None:
            yield events(chunk)
            chunk = await chunks.get()
        yield events(*answer.closing_chunks(await work)) + "data: [DONE]\n\n"
    except Exception as error:
        yield events(_as_refusal(error).body)
    finally:
        work.cancel()


async def _refuse(_: Request, error: Exception) -> Response:
    return _as_refusal(error).response()


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail)
    if isinstance(error, InputError | EpisodeOver):
        too_long = isinstance(error, ContextFullError) or isinstance(error.__cause__, ContextFullError)
        return Refusal(400, str(error), "context_length_exceeded" if too_long else None)
    if isinstance(error, EngineError):
        return Refusal(503, str(error))
    return Refusal(500, "The server failed.")
