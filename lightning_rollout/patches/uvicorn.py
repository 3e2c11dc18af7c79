"""What we need of Uvicorn beyond its public interface, to accept its connections ourselves."""

import asyncio
from typing import Any

import uvicorn


def new_connection(server: uvicorn.Server) -> asyncio.Protocol:
    """What serves HTTP on one socket, as if the server had accepted it. Its config must be loaded."""
    protocol_class: Any = server.config.http_protocol_class
    return protocol_class(config=server.config, server_state=server.server_state, app_state={})


def count_connections(server: uvicorn.Server) -> int:
    return len(server.server_state.connections)


def close_connections(server: uvicorn.Server) -> None:
    """One that has a request answers it first."""
    for connection in list(server.server_state.connections):
        connection.shutdown()
