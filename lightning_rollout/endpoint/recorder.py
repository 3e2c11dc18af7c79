"""Records what outside agents generate, takes their rewards, and hands out the groups that they commit."""

import asyncio
import contextlib
import hmac
import secrets
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from fastapi import FastAPI, Request

from lightning_rollout import records
from lightning_rollout.chat.messages import is_chat
from lightning_rollout.chat.replies import Reply
from lightning_rollout.endpoint import schema
from lightning_rollout.endpoint.app import Caller, make_app, read
from lightning_rollout.endpoint.store import Store, StoredGroup
from lightning_rollout.engines.pool import Pool
from lightning_rollout.errors import EngineError, StoreError
from lightning_rollout.records import Completion
from lightning_rollout.workflows.chat_completer import ChatCompleter, read_input

T = TypeVar("T")
_WRITE_DELAY = 0.2  # calls are written in batches, and always before a feedback is looked at
_PRUNE_INTERVAL = 600.0
_STORE_TIMEOUT = 600.0


class Recorder:
    """Serves outside agents: answers their calls, and writes those and their rewards to the store.

    It lives on the server's event loop, and uses the store from one other thread.

    Args:
        completer: Answers the calls.
        pool: The engines.
        store: Where calls, rewards and groups are kept.
        key: The API key that every agent must send.
        taken: The number of the last group that was handed out for training.
        retention: For how many seconds the store keeps what is no longer needed.
    """

    def __init__(
        self, completer: ChatCompleter, pool: Pool, store: Store, key: str, taken: int, retention: float
    ) -> None:
        self._completer = completer
        self._pool = pool
        self._store = store
        self._key = key
        self._retention = retention
        self.taken = taken
        self._pruned_at = -float("inf")
        self._caller = Caller(self._generate, completer.renderer.codec.tokenizer, self._record)
        self._thread = ThreadPoolExecutor(1, "rollout-store")
        self._unwritten: list[tuple[str, Completion, str]] = []
        self._news = asyncio.Event()  # wakes `take` after a commit or a failure
        self._failure: BaseException | None = None

    def caller_for(self, key: str) -> Caller | None:
        return self._caller if hmac.compare_digest(key.encode(), self._key.encode()) else None

    def app(self) -> FastAPI:
        """OpenAI's routes, with /feedback, /commit and /metrics."""
        app = make_app()

        @app.post("/feedback")
        async def feedback(request: Request) -> dict[str, Any]:
            body = await read(request, schema.Feedback)
            await self._in_store(self._store.add_feedback, body.reward, body.msg_ids, body.task_id, body.run_id)
            return {"status": "success"}

        @app.post("/commit")
        async def commit(request: Request) -> dict[str, Any]:
            body = await read(request, schema.Commit)
            sizes = await self._in_store(self._store.commit, body.task_ids)
            self._news.set()
            return {"status": "success", "groups": len(sizes), "episodes": sum(sizes)}

        @app.get("/metrics")
        async def metrics() -> dict[str, Any]:
            names = {"requests": "total_request_count", "version": "model_version"}
            by_engine = {
                f"rollout/model_{index}/{names.get(name, name)}": value
                for index, engine_metrics in self._pool.metrics().items()
                for name, value in engine_metrics.items()
            }
            return by_engine | await self._in_store(self._store.counts, self.taken)

        return app

    async def take(self, count: int) -> list[StoredGroup]:
        """Returns the next `count` groups, and waits until that many have been committed."""
        while True:
            self._news.clear()
            if self._failure:
                raise self._failure
            if time.monotonic() > self._pruned_at + _PRUNE_INTERVAL:
                self._pruned_at = time.monotonic()
                await self._in_store(self._store.prune, self._retention, self.taken)
            groups = await self._in_store(self._store.take, self.taken, count)
            if groups:
                break
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _PRUNE_INTERVAL)
        missing = groups[-1].number - self.taken - count
        if missing:
            warnings.warn(f"{missing} groups left the store after `retention_days`, and are skipped.", stacklevel=1)
        self.taken = groups[-1].number
        return groups

    async def close(self) -> None:
        await self._in_store(self._store.close)
        self._thread.shutdown()

    async def _generate(self, prompt: Any, *options: Any) -> Reply:
        # Routed by the opening, so that a chat and all the runs of one task share an engine and its prefix cache.
        opening = prompt
        if is_chat(prompt):
            opening = list(takewhile(lambda message: message["role"] != "assistant", prompt))
        completer = replace(self._completer, sample=partial(self._pool.generate, route=hash(repr(opening))))
        try:
            return await completer.reply(read_input(prompt), secrets.randbits(56), *options)
        except EngineError:
            await self._check_engines()
            raise

    async def _check_engines(self) -> None:
        """After a failed request, stops the run only if the engines cannot answer a request for one token either."""
        one_token = replace(self._completer.sampling, max_tokens=1)
        try:
            await self._pool.generate(records.Request([0], one_token, seed=0))
        except EngineError as error:
            self._fail(error)

    def _record(self, call_id: str, reply: Reply) -> None:
        if not self._unwritten:
            asyncio.get_running_loop().call_later(_WRITE_DELAY, self._write)
        self._unwritten.append((call_id, reply.completion, reply.text))

    def _write(self) -> None:
        calls = self._unwritten
        self._unwritten = []
        if calls:
            written = asyncio.get_running_loop().run_in_executor(self._thread, self._store.add_calls, calls)
            written.add_done_callback(lambda _: self._fail(written.exception()))

    async def _in_store(self, method: Callable[..., T], *args: Any) -> T:
        """Calls a method of the store in its thread, after the calls that have not been written yet."""
        self._write()
        try:
            async with asyncio.timeout(_STORE_TIMEOUT):
                return await asyncio.get_running_loop().run_in_executor(self._thread, method, *args)
        except TimeoutError:
            silence = StoreError(f"The store did not answer for {_STORE_TIMEOUT:g} s.")
            self._fail(silence)
            raise silence from None
        except StoreError as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException | None) -> None:
        """Makes `take` raise the first error, so that the run does not wait for feedback that cannot come."""
        if error:
            self._failure = self._failure or error
            self._news.set()
