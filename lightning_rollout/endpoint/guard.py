"""What every request must pass before the app sees it, and the shape of errors."""

from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, kind = status, _KINDS.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, {"Retry-After": "1"} if self.status == 429 else None)


class Guard:
    """`caller_for` gives what a key stands for, or None. The app finds that in `scope["caller"]`."""

    def __init__(self, app: ASGIApp, caller_for: Callable[[str], Any], max_body_bytes: int, max_requests: int) -> None:
        self._app, self._caller_for = app, caller_for
        self._max_body_bytes, self._max_requests, self._requests = max_body_bytes, max_requests, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            self._check_size(received := received + len(message.get("body", b"")))
            return message

        # Feedback is never turned away for the queue's sake, since it is what lets training go on.
        queues = scope["path"].endswith("/completions")
        try:
            self._admit(scope, queues)
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        self._requests += queues
        try:
            await self._app(scope, receive_within_limit, send)
        finally:
            self._requests -= queues

    def _admit(self, scope: Scope, queues: bool) -> None:
        headers = dict(scope["headers"])
        scheme, _, key = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
        scope["caller"] = self._caller_for(key.strip()) if scheme.lower() == "bearer" else None
        if scope["caller"] is None and scope["path"] != "/health":
            raise Refusal(401, "The API key is missing or wrong, or its episode has ended.", "invalid_api_key")
        self._check_size(int(headers.get(b"content-length", 0)))
        if queues and self._requests >= self._max_requests:
            raise Refusal(429, f"{self._max_requests} requests are already waiting.", "rate_limit_exceeded")

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise Refusal(413, f"The body is over the limit of {self._max_body_bytes} bytes.", "request_too_large")
