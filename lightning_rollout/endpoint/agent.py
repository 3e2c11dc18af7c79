"""The workflow that runs an unmodified agent against an endpoint of its own."""

import asyncio
import inspect
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_rollout.endpoint.settings import Endpoint
from lightning_rollout.errors import InputError
from lightning_rollout.utils.background import BackgroundLoop
from lightning_rollout.utils.lookup import find
from lightning_rollout.workflows.calling import call
from lightning_rollout.workflows.generate import Generate

if TYPE_CHECKING:
    from lightning_rollout.endpoint.app import Caller
    from lightning_rollout.endpoint.server import Server


class Agent:
    """A workflow that trains an unmodified agent, by giving it the URL of an OpenAI-compatible server and a key.

    Each episode has a key of its own, and the calls that are made with that key are the episode.

    Args:
        run: A sync or async function of a row, a base URL and an API key, or its name as "file.py:function".
            It returns the reward, or None to leave that to `reward_funcs`.

    Example::

        def solve(row, base_url, api_key):
            client = openai.OpenAI(base_url=base_url, api_key=api_key)
            messages = [{"role": "user", "content": row["question"]}]
            reply = client.chat.completions.create(model="any", messages=messages)
            return float(row["answer"] in reply.choices[0].message.content)

        rollout = RolloutCallback(workflow=Agent(solve))
    """

    def __init__(self, run: Callable[[dict[str, Any], str, str], Any] | str) -> None:
        self._run = find(run, "agent")
        try:
            inspect.signature(self._run).bind({}, "", "")
        except TypeError as error:
            raise InputError(f"An agent must be a function of a row, a base URL and an API key: {error}") from error
        self._callers: dict[str, Caller] = {}  # by the key of each episode that is running
        self._server: Server | None = None

    async def __call__(self, row: dict[str, Any], generate: Generate) -> Any:
        from lightning_rollout.endpoint.app import Caller, make_app
        from lightning_rollout.endpoint.server import Server

        if self._server is None:
            self._server = Server(Endpoint(port=0, max_requests=1 << 16))
            self._agents_loop = BackgroundLoop()
            self._server.start(make_app(), self._callers.get)
        key = secrets.token_urlsafe(24)
        self._callers[key] = Caller(generate, generate.completer.renderer.codec.tokenizer)
        try:
            base_url = f"{self._server.url}/v1"
            if inspect.iscoroutinefunction(self._run):
                # On a loop of its own: an agent that blocked the server's loop would wait for its reply forever.
                return await asyncio.wrap_future(self._agents_loop.submit(self._run(row, base_url, key)))
            return await call(self._run, row, base_url, key)
        finally:
            del self._callers[key]

    async def aclose(self) -> None:
        if self._server:
            server = self._server
            self._server = None
            await server.stop()
            await asyncio.to_thread(self._agents_loop.close)
            del self._agents_loop
