"""One `generate` over any number of engines, which come and go. It lives on one event loop."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Hashable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lightning_rollout.engines.protocols import Generates
from lightning_rollout.engines.spec import Watch
from lightning_rollout.errors import EngineError, EngineLostError, PassingError
from lightning_rollout.records import Completion, Request, derive_seed
from lightning_rollout.utils.retries import with_retries

_CROWD = 64  # an engine this far ahead of another is not worth its cached prefix
_INTERRUPT_AGAIN = 0.1  # a request may still have been on its way
_REMEMBERED_ROUTES = 1 << 16
_TIMED_REQUESTS = 4096
_LOSSES_TO_BLAME = 2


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
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._admit()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._taken -= 1
            self._admit()

    def _admit(self) -> None:
        while self._waiting and (self._size is None or self._taken < self._size):
            turn = self._waiting.popleft()
            if not turn.cancelled():
                self._taken += 1
                turn.set_result(None)


class Member:
    """An engine in a pool."""

    def __init__(self, engine: Generates) -> None:
        self.engine = engine
        self.version = engine.version
        self.serving = False
        self.lost: BaseException | None = None
        self.requests = 0
        self.attempts = 0
        self.running: set[asyncio.Task[Any]] = set()
        self.idle = asyncio.Event()
        self.idle.set()
        self.seconds: deque[float] = deque(maxlen=_TIMED_REQUESTS)

    @property
    def is_in_use(self) -> bool:
        return self.serving or bool(self.running)

    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {"requests": self.requests, "attempts": self.attempts, "running": len(self.running)}
        if self.version is not None:
            metrics["version"] = self.version
        seconds = list(self.seconds)
        if seconds:
            metrics["latency_mean"] = float(np.mean(seconds))
            metrics["latency_std"] = float(np.std(seconds))
            metrics["latency_p99"] = float(np.percentile(seconds, 99))
        return metrics


class Pool:
    """Requests wait while no engine serves. One that is interrupted goes on under the next weights."""

    def __init__(self) -> None:
        self.members: dict[int, Member] = {}
        # Then a request that keeps killing engines fails, and an engine that has served any may always be restarted.
        self.serves_outside = False
        self._training_slots = Slots()
        self._evaluation_slots = Slots()
        self._routes: OrderedDict[Hashable, int] = OrderedDict()
        self._changed = asyncio.Event()
        self._failure: EngineError | None = None

    async def generate(
        self, request: Request, watch: Watch | None = None, *, route: Hashable = None, evaluation: bool = False
    ) -> Completion:
        """Requests with the same `route` stay on one engine, which has their prefix cached."""
        whole: Completion | None = None
        shown = 0
        ended = False  # by `watch`
        losses = 0

        def show(tokens: list[int]) -> bool:
            nonlocal shown, ended
            shown += len(tokens)
            if watch and watch(tokens):
                ended = True
            return ended

        async def attempt(rest: Request) -> Completion:
            nonlocal losses
            try:
                return await self._attempt(rest, show if watch else None, route)
            except EngineLostError as error:
                losses += 1
                if self.serves_outside and not evaluation and losses >= _LOSSES_TO_BLAME:
                    raise EngineError(f"An engine died {losses} times while it had this request.") from error
                raise

        slots = self._evaluation_slots if evaluation else self._training_slots
        async with slots.one():
            while True:
                part = await with_retries(partial(attempt, _rest(request, whole)))
                whole = _joined(whole, part)
                if whole.finish_reason != "abort" or show(whole.token_ids[shown:]):
                    return whole

    async def ask_each(self, requests: list[Request]) -> list[Completion]:
        """The answers of every engine that is serving, and that stays so."""
        asked = [self._run(index, request, None, counts=False) for index in self._serving() for request in requests]
        answers = await asyncio.gather(*asked, return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException) and not isinstance(answer, PassingError):
                raise answer
        return [answer for answer in answers if isinstance(answer, Completion) and answer.token_ids]

    def limit(self, training: int | None, evaluation: int | None) -> None:
        """On the requests of each kind that run at once."""
        self._training_slots.resize(training)
        self._evaluation_slots.resize(evaluation)

    @property
    def stalled(self) -> bool:
        """Whether every engine is lost, so that requests wait for a new one. Any thread may ask."""
        members = list(self.members.values())
        return bool(members) and all(member.lost for member in members)

    def is_forgiven(self, index: int) -> bool:
        """Whether the engine's loss begins a new count. An endpoint's rollout may last for days."""
        return self.serves_outside and self.members[index].requests > 0

    def add(self, engines: Mapping[int, Generates]) -> None:
        """They serve once they are resumed."""
        self.members |= {index: Member(engine) for index, engine in engines.items()}

    async def pause(self, indices: Iterable[int]) -> None:
        """Interrupts those engines' requests, and returns when they are idle."""
        members = [self.members[index] for index in indices]
        for member in members:
            member.serving = False
        while True:
            busy = [member for member in members if member.running]
            if not busy:
                return
            for member in busy:
                member.engine.interrupt()
            with suppress(TimeoutError):
                await asyncio.wait_for(busy[0].idle.wait(), _INTERRUPT_AGAIN)

    async def resume(self, indices: Iterable[int]) -> None:
        for index in indices:
            member = self.members[index]
            member.serving = not member.lost
            member.version = member.engine.version
        self._announce()

    def lose(self, index: int, error: BaseException) -> None:
        """Its requests go to the others, or wait for one."""
        member = self.members[index]
        member.serving = False
        if member.lost is None:
            member.lost = error
            for task in member.running:
                task.cancel()

    def fail(self, error: EngineError) -> None:
        """Ends the requests that wait, and all later ones."""
        self._failure = self._failure or error
        self._announce()

    def metrics(self) -> dict[int, dict[str, float]]:
        return {index: member.metrics() for index, member in self.members.items()}

    async def _attempt(self, request: Request, watch: Watch | None, route: Hashable) -> Completion:
        index = await self._choose(route)
        try:
            return await self._run(index, request, watch)
        except PassingError:
            self._routes.pop(route, None)
            raise

    def _serving(self) -> list[int]:
        return [index for index, member in self.members.items() if member.serving]

    async def _wait_for_serving(self) -> list[int]:
        while not self._failure:
            serving = self._serving()
            if serving:
                return serving
            await self._changed.wait()
        raise self._failure

    async def _choose(self, route: Hashable) -> int:
        """The route's engine, unless that is gone or crowded. Otherwise the one with the fewest requests."""
        serving = await self._wait_for_serving()
        running = {index: len(self.members[index].running) for index in serving}
        index = self._routes.pop(route, None)
        if index is None or index not in running or running[index] > 2 * min(running.values()) + _CROWD:
            index = min(serving, key=lambda one: (running[one], self.members[one].attempts))
        if route is not None:
            self._routes[route] = index
            if len(self._routes) > _REMEMBERED_ROUTES:
                self._routes.popitem(last=False)
        return index

    async def _run(self, index: int, request: Request, watch: Watch | None, counts: bool = True) -> Completion:
        member = self.members[index]
        began = time.perf_counter()
        task = asyncio.current_task()
        assert task is not None
        if counts:
            member.attempts += 1
        member.running.add(task)
        member.idle.clear()
        try:
            completion = await member.engine.generate(request, watch)
        except EngineLostError as error:
            member.running.discard(task)
            if self.members[index] is member:
                self.lose(index, error)
            raise
        except asyncio.CancelledError:
            if member.lost and not task.uncancel():
                raise EngineLostError("The engine stopped answering.") from None
            raise
        finally:
            member.running.discard(task)
            if not member.running:
                member.idle.set()
        if counts and completion.finish_reason != "abort":
            member.requests += 1
            member.seconds.append(time.perf_counter() - began)
        return replace(completion, engine=index)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _rest(request: Request, begun: Completion | None) -> Request:
    """What remains to be asked for, after an interruption."""
    if begun is None or not begun.token_ids:
        return request
    ids = begun.token_ids
    images = request.images
    if images:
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
