"""Runs the app on the event loop that it is started from."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from fastapi import FastAPI

from lightning_rollout.errors import InputError
from lightning_rollout.proxy.endpoint import Endpoint
from lightning_rollout.proxy.guard import Guard


class Server:
    """Listens at once. Connections wait until `start`."""

    def __init__(self, settings: Endpoint) -> None:
        self._settings, host, is_v6 = settings, settings.host, ":" in settings.host
        try:
            family = socket.AF_INET6 if is_v6 else socket.AF_INET
            self._socket = socket.create_server((host, settings.port), family=family, backlog=settings.max_requests)
        except (OSError, OverflowError) as error:
            raise InputError(f"The endpoint cannot listen on {host}, port {settings.port}: {error}") from error
        # Connections inherit it. Without it, the second part of a reply would wait 40 ms for an acknowledgement.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if is_v6 else host}:{self._socket.getsockname()[1]}"
        self._task: asyncio.Task[None] | None = None

    def start(self, app: FastAPI, caller_for: Callable[[str], Any]) -> None:
        settings = self._settings
        config = uvicorn.Config(
            Guard(app, caller_for, settings.max_body_bytes, settings.max_requests),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=settings.max_requests,
            timeout_keep_alive=600,  # longer than any client's, which would otherwise reuse a connection as it closes
            timeout_graceful_shutdown=2,
        )
        self._uvicorn = uvicorn.Server(config)
        self._task = asyncio.create_task(self._uvicorn.serve([self._socket]))

    async def stop(self) -> None:
        if self._task:
            self._uvicorn.should_exit = True
            await self._task
        self.close()

    def close(self) -> None:
        self._socket.close()
