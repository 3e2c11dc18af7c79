"""One `generate` over any number of engines, which come and go. It lives on one event loop."""

import asyncio
import random
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Hashable, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from lightning_rollout.engines.spec import Watch
from lightning_rollout.errors import EngineError, EngineLostError, PassingError
from lightning_rollout.records import Completion, Request, derive_seed

_ATTEMPTS = 5
_CROWD = 64  # an engine this far ahead of another is not worth its cached prefix
_FIRST_DELAY = 0.25
_REMEMBERED_ROUTES = 1 << 16
_TIMED_REQUESTS = 4096


class Generates(Protocol):
    version: int | None

    async def generate(self, request: Request, watch: Watch | None = None) -> Completion: ...

    def interrupt(self) -> None: ...


class Slots:
    """A semaphore whose size can change. None is no limit."""

    def __init__(self) -> None:
        self._size: int | None = None
        self._taken = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    def resize(self, size: int | None) -> None:
        self._size = size
        self._admit()

    @asynccontextmanager
    async def one(self) -> AsyncIterator[None]:
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._admit()
        try:
            await turn
            yield
        finally:
            self._taken -= not turn.cancelled()
            self._admit()

    def _admit(self) -> None:
        while self._waiting and (self._size is None or self._taken < self._size):
            if not (turn := self._waiting.popleft()).cancelled():
                self._taken += 1
                turn.set_result(None)


class Member:
    def __init__(self, engine: Generates) -> None:
        self.engine, self.version = engine, engine.version
        self.serving = self.lost = False
        self.requests = self.attempts = 0
        self.running: set[asyncio.Task[Any]] = set()
        self.idle = asyncio.Event()
        self.idle.set()
        self.seconds: deque[float] = deque(maxlen=_TIMED_REQUESTS)

    def metrics(self) -> dict[str, float]:
        counts = {"requests": self.requests, "attempts": self.attempts, "running": len(self.running)}
        metrics: dict[str, float] = counts | ({} if self.version is None else {"version": self.version})
        if seconds := list(self.seconds):
            latency = {"mean": np.mean(seconds), "std": np.std(seconds), "p99": np.percentile(seconds, 99)}
            metrics |= {f"latency_{name}": float(value) for name, value in latency.items()}
        return metrics


class Pool:
    """Requests wait while no engine serves. One that is interrupted goes on under the next weights."""

    def __init__(self, engines: dict[int, Generates]) -> None:
        self.members = {index: Member(engine) for index, engine in engines.items()}
        self.training_slots, self.evaluation_slots = Slots(), Slots()
        self._routes: OrderedDict[Hashable, int] = OrderedDict()
        self._changed = asyncio.Event()
        self._failure: EngineError | None = None

    async def generate(
        self, request: Request, watch: Watch | None = None, *, route: Hashable = None, evaluation: bool = False
    ) -> Completion:
        """Requests with the same `route` stay on one engine, which has their prefix cached."""
        whole: Completion | None = None
        shown, ended = 0, False

        def show(tokens: list[int]) -> bool:
            nonlocal shown, ended
            shown, ended = shown + len(tokens), bool(watch and watch(tokens)) or ended
            return ended

        async with (self.evaluation_slots if evaluation else self.training_slots).one():
            while True:
                part = await self._with_retries(_rest(request, whole), show if watch else None, route)
                whole = _joined(whole, part)
                if whole.finish_reason != "abort" or show(whole.token_ids[shown:]):
                    return whole

    def add(self, engines: Mapping[int, Generates]) -> None:
        """They serve once they are resumed."""
        self.members |= {index: Member(engine) for index, engine in engines.items()}

    async def pause(self, indices: Iterable[int] | None = None, interrupt: bool = True) -> None:
        """Returns when those engines, or all, are idle."""
        members = [self.members[index] for index in (self.members if indices is None else indices)]
        for member in members:
            member.serving = False
        for member in members:
            if interrupt and member.running:
                member.engine.interrupt()
        for member in members:
            await member.idle.wait()

    async def resume(self, indices: Iterable[int] | None = None) -> None:
        for index in self.members if indices is None else indices:
            member = self.members[index]
            member.serving, member.version = not member.lost, member.engine.version
        self._announce()

    def lose(self, index: int, error: EngineError) -> None:
        """Its requests go to the others, and fail if there are none."""
        member = self.members[index]
        for task in () if member.lost else member.running:
            task.cancel()
        member.serving, member.lost = False, True
        if all(one.lost for one in self.members.values()):
            self.fail(EngineError(f"No engine is left. {error}"))

    def fail(self, error: EngineError) -> None:
        """Ends the requests that wait, and all later ones."""
        self._failure = self._failure or error
        self._announce()

    def metrics(self) -> dict[int, dict[str, float]]:
        return {index: member.metrics() for index, member in self.members.items()}

    async def _with_retries(self, request: Request, watch: Watch | None, route: Hashable) -> Completion:
        watched = False

        def note(tokens: list[int]) -> object:
            nonlocal watched
            watched = True
            return watch and watch(tokens)

        for attempt in range(_ATTEMPTS):
            index = await self._choose(route)
            try:
                return await self._run(index, request, note if watch else None)
            except (EngineLostError, PassingError) as error:
                if isinstance(error, EngineLostError):
                    self.lose(index, error)
                if watched or attempt == _ATTEMPTS - 1:  # tokens that were seen cannot be taken back
                    raise
                self._routes.pop(route, None)
                await asyncio.sleep(random.uniform(0, _FIRST_DELAY * 2**attempt))
        raise AssertionError("The last attempt returns or raises.")

    async def _choose(self, route: Hashable) -> int:
        while self._failure or not (serving := [index for index, one in self.members.items() if one.serving]):
            if self._failure:
                raise self._failure
            await self._changed.wait()
        index = self._routes.pop(route, None)
        loads = {one: (len(self.members[one].running), self.members[one].attempts) for one in serving}
        if index is None or index not in loads or loads[index][0] > 2 * min(loads.values())[0] + _CROWD:
            index = min(loads, key=loads.__getitem__)
        if route is not None:
            self._routes[route] = index
            if len(self._routes) > _REMEMBERED_ROUTES:
                self._routes.popitem(last=False)
        return index

    async def _run(self, index: int, request: Request, watch: Watch | None) -> Completion:
        member, began, task = self.members[index], time.perf_counter(), asyncio.current_task()
        assert task is not None
        member.attempts += 1
        member.running.add(task)
        member.idle.clear()
        try:
            completion = await member.engine.generate(request, watch)
        except asyncio.CancelledError:
            if member.lost and not task.uncancel():
                raise PassingError("The engine stopped answering.") from None
            raise
        finally:
            member.running.discard(task)
            if not member.running:
                member.idle.set()
        if completion.finish_reason != "abort":
            member.requests += 1
            member.seconds.append(time.perf_counter() - began)
        return replace(completion, engine=index)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _rest(request: Request, begun: Completion | None) -> Request:
    if begun is None or not (ids := begun.token_ids):
        return request
    if images := request.images:
        images = replace(images, compact_ids=[*images.compact_ids, *ids], tokens_after=images.tokens_after + len(ids))
    sampling = replace(request.sampling, max_tokens=request.sampling.max_tokens - len(ids))
    return Request([*begun.prompt_ids, *ids], sampling, derive_seed(request.seed, len(ids)), images)


def _joined(begun: Completion | None, part: Completion) -> Completion:
    if begun is None or not begun.token_ids:
        return part
    if not part.token_ids:
        return begun
    return replace(
        begun,
        token_ids=begun.token_ids + part.token_ids,
        logprobs=begun.logprobs + part.logprobs,
        finish_reason=part.finish_reason,
        routed_experts=part.routed_experts,
        engine=part.engine,
        resumed=(*begun.resumed, (len(begun.token_ids), part.version)),
    )
