"""Runs the app on the event loop that it is started from."""

import asyncio
import contextlib
import os
import resource
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lightning_rollout.endpoint.guard import Guard
from lightning_rollout.endpoint.settings import Endpoint
from lightning_rollout.errors import InputError
from lightning_rollout.patches.uvicorn import close_connections, count_connections, new_connection

_PATIENCE = 2.0  # seconds that a client waits for room before idle connections are closed for it
_NAP = 0.02


class Server:
    """Listens at once. Connections wait until `start`, and whenever the process could run out of files."""

    def __init__(self, settings: Endpoint) -> None:
        self._settings = settings
        host = settings.host
        is_v6 = ":" in host
        try:
            family = socket.AF_INET6 if is_v6 else socket.AF_INET
            backlog = max(settings.max_requests, socket.SOMAXCONN)
            self._socket = socket.create_server((host, settings.port), family=family, backlog=backlog)
        except (OSError, OverflowError) as error:
            raise InputError(f"The endpoint cannot listen on {host}, port {settings.port}: {error}") from error
        # Connections inherit it. Without it, the second part of a reply would wait 40 ms for an acknowledgement.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setblocking(False)
        port = self._socket.getsockname()[1]
        self.url = f"http://[{host}]:{port}" if is_v6 else f"http://{host}:{port}"
        self._task: asyncio.Task[None] | None = None

    def start(self, app: FastAPI, caller_for: Callable[[str], Any]) -> None:
        settings = self._settings
        config = uvicorn.Config(
            partial(self._answer, Guard(app, caller_for, settings.max_body_bytes, settings.max_requests)),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=600,  # longer than any client's, which would otherwise reuse a connection as it closes
            timeout_graceful_shutdown=2,
        )
        config.load()
        # Each may have a second in this process: to a remote engine, or its own client's.
        free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - len(os.listdir("/proc/self/fd"))
        self._most_connections = max(1, free * 2 // 5)
        self._uvicorn = uvicorn.Server(config)
        self._task = asyncio.create_task(self._uvicorn.serve(sockets=[]))
        self._accepting = asyncio.create_task(self._accept())

    async def stop(self) -> None:
        if self._task:
            self._accepting.cancel()
            await asyncio.wait([self._accepting])
            self._uvicorn.should_exit = True
            await self._task
        self.close()

    def close(self) -> None:
        self._socket.close()

    @property
    def _is_full(self) -> bool:
        return count_connections(self._uvicorn) >= self._most_connections

    async def _accept(self) -> None:
        """Uvicorn would accept every connection, even those that it then refuses."""
        loop = asyncio.get_running_loop()
        protocol = partial(new_connection, self._uvicorn)
        while True:
            try:
                with contextlib.ExitStack() as unserved:
                    connection, _ = await loop.sock_accept(self._socket)
                    unserved.enter_context(connection)
                    await self._wait_for_room()
                    await loop.connect_accepted_socket(protocol, connection)
                    unserved.pop_all()
            except OSError:  # the client has gone, or something else has taken the files
                await asyncio.sleep(_NAP)

    async def _wait_for_room(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._is_full:
            if time.monotonic() > deadline:
                deadline += _PATIENCE
                close_connections(self._uvicorn)
            await asyncio.sleep(_NAP)

    async def _answer(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_make_room(message: Message) -> None:
            if message["type"] == "http.response.start" and self._is_full:
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await send(message)

        await app(scope, receive, send_and_make_room)
