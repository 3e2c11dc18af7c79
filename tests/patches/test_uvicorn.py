"""What patches/uvicorn.py assumes."""

import asyncio
import socket
from functools import partial

import uvicorn

from lightning_rollout.patches import uvicorn as patches


def test_connections_that_we_accept_are_served_counted_and_closed_after_their_answer():
    async def app(scope, receive, send):
        asked.set()
        await may_answer.wait()
        await send({"type": "http.response.start", "status": 204})
        await send({"type": "http.response.body"})

    async def connect():
        ours, theirs = socket.socketpair()
        await asyncio.get_running_loop().connect_accepted_socket(partial(patches.new_connection, server), ours)
        return await asyncio.open_connection(sock=theirs)

    async def run():
        idle, idle_writer = await connect()
        busy, busy_writer = await connect()
        busy_writer.write(b"GET / HTTP/1.1\r\nHost: here\r\n\r\n")
        await asked.wait()
        assert patches.count_connections(server) == 2
        patches.close_connections(server)
        assert await idle.read() == b""
        assert patches.count_connections(server) == 1
        may_answer.set()
        assert (await busy.read()).startswith(b"HTTP/1.1 204")
        assert patches.count_connections(server) == 0
        idle_writer.close()
        busy_writer.close()

    asked, may_answer = asyncio.Event(), asyncio.Event()
    config = uvicorn.Config(app, lifespan="off", ws="none", log_config=None, timeout_keep_alive=600)
    config.load()
    server = uvicorn.Server(config)
    asyncio.run(asyncio.wait_for(run(), 20))
