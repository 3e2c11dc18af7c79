"""Engines as Ray actors, each in a placement group of its own."""

import asyncio
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from inspect import signature
from typing import Any

import torch
from typing_extensions import override

from lightning_rollout.engines import VLLMEngine, make_engine
from lightning_rollout.engines.fleet import Fleet, Replica
from lightning_rollout.engines.ray.connection import Cluster
from lightning_rollout.engines.services import RunContext
from lightning_rollout.engines.spec import ModelSpec, Watch
from lightning_rollout.errors import EngineError, EngineLostError, InputError, require_count, with_notes
from lightning_rollout.records import Completion, Request
from lightning_rollout.weights.broadcast import Channel
from lightning_rollout.weights.filling import Buckets


@contextmanager
def _actor_errors(ray: Any) -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise EngineError(f"The engine's actor failed: {error}") from None


def _unless_error(result: Any) -> Any:
    if isinstance(result, EngineError):
        raise result
    return result


class RayReplica(Replica):
    """`hosts` has an actor for each node, and the first takes the calls."""

    def __init__(self, ray: Any, placement: Any, hosts: list[Any]) -> None:
        self._ray, self._placement, self.hosts = ray, placement, hosts
        self.group: tuple[Channel, tuple[RayReplica, ...]] | None = None  # through which it takes weights

    @override
    async def generate(self, request: Request, watch: Watch | None = None) -> Completion:
        version, call = self.version, self.hosts[0].generate.remote(request)
        assert version is not None
        try:
            return (await self._answer(call)).completion(request, version)
        except asyncio.CancelledError:
            self._ray.cancel(call)
            raise
        except EngineError:
            await self.check()  # which tells a dead engine from a bad request
            raise

    @override
    def interrupt(self) -> None:
        self.hosts[0].call.remote("interrupt", None)

    @override
    async def check(self) -> None:
        try:
            await asyncio.gather(*(self._answer(host.call.remote("check")) for host in self.hosts))
        except EngineError as error:
            raise EngineLostError(with_notes(error)) from None

    @override
    def close(self) -> None:
        """Its actors end with their placement group, and each engine's process with its actor."""
        if self.group:
            self.group[0].close()
        self._ray.util.remove_placement_group(self._placement)

    async def _answer(self, call: Any) -> Any:
        with _actor_errors(self._ray):
            return _unless_error(await call)


class RayEngine(Fleet):
    """Takes `Fleet`'s arguments too, and passes all others to the engine, such as `tensor_parallel_size`.

    Args:
        replicas: How many engines there are.
        address: Of a Ray cluster. By default the one that is connected, or RAY_ADDRESS, or a new one on this machine.
        nodes_per_engine: Each engine's devices are spread evenly over so many nodes.
        backend: "vllm", "transformers" or "auto".
    """

    name = "Ray"

    def __init__(
        self,
        replicas: int = 1,
        address: str | None = None,
        nodes_per_engine: int = 1,
        backend: str = "auto",
        **arguments: Any,
    ) -> None:
        require_count("replicas", replicas)
        require_count("nodes_per_engine", nodes_per_engine)
        shared = {name: arguments.pop(name) for name in signature(Fleet).parameters if name in arguments}
        super().__init__(replicas, **shared)
        self.address, self.nodes_per_engine, self._engine = address, nodes_per_engine, make_engine(backend, **arguments)
        if self._engine.team_size % nodes_per_engine:
            raise InputError(f"`nodes_per_engine` must divide `tensor_parallel_size`, {self._engine.team_size}.")
        self.max_model_len = self._engine.max_model_len
        self._cluster: Cluster | None = None

    @override
    def open(self, spec: ModelSpec, context: RunContext) -> None:
        self._closed, self._starting, self._context = threading.Event(), threading.Semaphore(self.size), context
        self._spec = replace(spec, device=torch.device("cuda:0") if context.device.type == "cuda" else context.device)
        self._cluster = Cluster(self.address, context)
        self._ray = self._cluster.ray
        if context.device.type == "cuda":
            self._cluster.require_gpus(self.size * self._engine.team_size)
            if isinstance(self._engine, VLLMEngine):  # it never sleeps, and leaves room only for a bucket and a layer
                own = {"gpu_memory_utilization": 0.85, "enable_sleep_mode": False}
                self._engine.engine_args = own | self._engine.engine_args

    @override
    def start_replica(self, index: int) -> Replica:
        from lightning_rollout.engines.ray.host import EngineHost

        ray, nodes, deadline = self._ray, self.nodes_per_engine, time.monotonic() + self.start_timeout
        workers = self._engine.team_size // nodes
        gpus = workers if self._spec.device.type == "cuda" else 0
        with self._starting:
            placement = ray.util.placement_group([{"GPU": gpus} if gpus else {"CPU": 0.01}] * nodes, "STRICT_SPREAD")
            replica = RayReplica(ray, placement, [])
            try:
                self._get(placement.ready(), deadline, f"Ray has no room for {nodes} x {gpus} GPUs on separate nodes")
                for node in range(nodes):
                    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(placement, node)
                    actor = ray.remote(num_cpus=0, num_gpus=gpus, max_concurrency=1 << 16)(EngineHost)
                    replica.hosts.append(actor.options(scheduling_strategy=strategy).remote())
                host, port = self._get(replica.hosts[0].meeting_point.remote(), deadline)
                starts = []
                for node, actor in enumerate(replica.hosts):
                    spanning = {"nnodes": nodes, "node_rank": node, "master_addr": host, "master_port": port}
                    options = spanning | {"distributed_executor_backend": "mp"} if nodes > 1 else {}
                    log = self._context.log_dir and self._context.log_dir / f"engine-{index}-{node}.log"
                    starts.append(actor.start.remote(self._engine, self._spec, workers, options, log))
                while starts:  # in the order that they end, since one that fails leaves the others waiting for it
                    self._get(starts.pop(starts.index(self._first(starts, deadline))), deadline)
                replica.serves_adapter = self._get(replica.hosts[0].call.remote("serves_adapter"), deadline)
            except BaseException:
                replica.close()
                raise
        return replica

    @override
    def load(self, replicas: Sequence[Any], method: str, buckets: Buckets) -> Sequence[EngineError | None]:
        loads, failure = [], None
        try:
            channel = self._channel(tuple(replicas))
            loads = [replica.hosts[0].call.remote(method) for replica in replicas]
            with channel.hanging_up_on_error():
                channel.send(buckets)
        except RuntimeError as error:
            failure = EngineError(f"The weights could not be broadcast: {error}")
        deadline, outcomes = time.monotonic() + 2 * self.health_timeout, list[EngineError | None]()
        for load in loads:
            try:
                self._get(load, deadline)
                outcomes.append(failure)
            except EngineError as error:  # which knows more of why
                outcomes.append(error)
        return outcomes or [failure] * len(replicas)

    @override
    def close(self) -> None:
        if self._cluster:
            self._closed.set()
            for _ in range(self.size):  # Ray must outlast them, or their next call would start another
                self._starting.acquire()
            self._cluster.close()
            self._cluster = None

    def _channel(self, replicas: tuple[RayReplica, ...]) -> Channel:
        if (group := replicas[0].group) and group[1] == replicas and all(one.group is group for one in replicas):
            return group[0]
        for replica in replicas:
            if replica.group:
                replica.group[0].close()
                for member in replica.group[1]:
                    member.group = None
        workers, host, seconds = self._engine.team_size, self._ray.util.get_node_ip_address(), self.health_timeout
        store, size = Channel.meeting_point(host, seconds), 1 + workers * len(replicas)
        joins = [
            replica.hosts[0].call.remote("join", host, store.port, 1 + workers * place, size, seconds)
            for place, replica in enumerate(replicas)
        ]
        group = (Channel(store, 0, size, seconds, self._context.device), replicas)
        for replica, join in zip(replicas, joins, strict=True):
            self._get(join, time.monotonic() + seconds)
            replica.group = group
        return group[0]

    def _first(self, calls: list[Any], deadline: float, late: str = "An engine on Ray did not answer in time") -> Any:
        while not (ready := self._ray.wait(calls, timeout=0.2)[0]):
            if self._closed.is_set() or time.monotonic() > deadline:
                raise EngineError(f"{late}.")
        return ready[0]

    def _get(self, call: Any, deadline: float, *late: str) -> Any:
        with _actor_errors(self._ray):
            return _unless_error(self._ray.get(self._first([call], deadline, *late)))
