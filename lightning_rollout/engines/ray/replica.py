"""One engine on Ray, as the trainer sees it."""

import asyncio
from typing import Any, NamedTuple

from lightning_rollout.engines.protocols import Backend, Replica
from lightning_rollout.engines.ray.calls import Answers, call_backend
from lightning_rollout.engines.spec import Watch
from lightning_rollout.errors import EngineError, EngineLostError, with_notes
from lightning_rollout.records import Completion, Request
from lightning_rollout.weights.broadcast import Channel


class BroadcastGroup(NamedTuple):
    channel: Channel
    replicas: tuple["RayReplica", ...]

    def close(self) -> None:
        self.channel.close()
        for replica in self.replicas:
            replica.group = None


class RayReplica(Replica):
    """`actors` has one for each node, and the first takes the calls."""

    def __init__(self, ray: Any, answers: Answers, placement_group: Any) -> None:
        self.version = None
        self.serves_adapter = False
        self.actors: list[Any] = []
        self.group: BroadcastGroup | None = None  # through which it takes weights
        self._ray = ray
        self._answers = answers
        self._placement_group = placement_group

    async def generate(self, request: Request, watch: Watch | None = None) -> Completion:
        version = self.version
        assert version is not None
        call = self.actors[0].generate.remote(request)
        try:
            result = await self._answers.get_async(call)
        except asyncio.CancelledError:
            self._ray.cancel(call)
            raise
        except EngineError:
            await self.check()  # which tells a dead engine from a bad request
            raise
        return result.completion(request, version)

    def interrupt(self) -> None:
        call_backend(self.actors[0], Backend.interrupt, None)

    async def check(self) -> None:
        calls = [call_backend(actor, Backend.check) for actor in self.actors]
        try:
            await asyncio.gather(*(self._answers.get_async(call) for call in calls))
        except EngineError as error:
            raise EngineLostError(with_notes(error)) from None

    def close(self) -> None:
        """Its actors end with their placement group, and each engine's process with its actor."""
        if self.group:
            self.group.close()
        self._ray.util.remove_placement_group(self._placement_group)
