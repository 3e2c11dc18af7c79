"""What every request must pass before the app sees it, and the shape of errors."""

from collections.abc import Callable
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refusal(Exception):
    """An error that goes to the client, with an HTTP status and a body in OpenAI's shape."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _KINDS.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, {"Retry-After": "1"} if self.status == 429 else None)


class Guard:
    """ASGI middleware that checks a request's key, its size and the length of the queue.

    `caller_for` gives the `Caller` that a key stands for, or None. The app finds that in `scope["caller"]`.
    """

    def __init__(self, app: ASGIApp, caller_for: Callable[[str], Any], max_body_bytes: int, max_requests: int) -> None:
        self._app = app
        self._caller_for = caller_for
        self._max_body_bytes = max_body_bytes
        self._max_requests = max_requests
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._check_size(received)
            return message

        # Only completions count towards `max_requests`. Feedback must get through, since it lets training go on.
        is_completion = scope["path"].endswith("/completions")
        try:
            self._admit(scope, is_completion)
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        if is_completion:
            self._requests += 1
        try:
            await self._app(scope, receive_within_limit, send)
        finally:
            if is_completion:
                self._requests -= 1

    def _admit(self, scope: Scope, is_completion: bool) -> None:
        headers = dict(scope["headers"])
        scheme, _, key = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
        scope["caller"] = self._caller_for(key.strip()) if scheme.lower() == "bearer" else None
        if scope["caller"] is None and scope["path"] != "/health":
            raise Refusal(401, "The API key is missing or wrong, or its episode has ended.", "invalid_api_key")
        self._check_size(int(headers.get(b"content-length", 0)))
        if is_completion and self._requests >= self._max_requests:
            raise Refusal(429, f"{self._max_requests} requests are already waiting.", "rate_limit_exceeded")

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise Refusal(413, f"The body is over the limit of {self._max_body_bytes} bytes.", "request_too_large")
