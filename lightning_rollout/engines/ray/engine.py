"""Engines as Ray actors, each in a placement group of its own."""

import threading
import time
from dataclasses import replace
from typing import Any

from typing_extensions import override

from lightning_rollout.engines.choice import make_colocated_engine
from lightning_rollout.engines.dedicated import DedicatedEngine
from lightning_rollout.engines.engine import pop_settings
from lightning_rollout.engines.protocols import Backend, BackendFactory, Replica, WeightTransport
from lightning_rollout.engines.ray.calls import Answers, call_backend
from lightning_rollout.engines.ray.connection import Cluster
from lightning_rollout.engines.ray.replica import RayReplica
from lightning_rollout.engines.ray.transport import BroadcastTransport
from lightning_rollout.engines.spec import ModelSpec, first_device
from lightning_rollout.errors import InputError, require_count
from lightning_rollout.services import RunContext


class RayEngine(DedicatedEngine):
    """Engines on the devices of a Ray cluster, which take the weights by broadcast.

    Args:
        replicas: How many engines there are.
        address: Of a Ray cluster. By default the one that is connected, or RAY_ADDRESS, or a new one on this machine.
        nodes_per_engine: Each engine's devices are spread evenly over so many nodes.
        backend: "vllm", "transformers", "auto", or a subclass of `BaseBackend` or a `partial` of one.
        arguments: Those of `DedicatedEngine`. All others go to the backend's engine, such as `tensor_parallel_size`.

    Example::

        RolloutCallback("math", engine=RayEngine(replicas=4, tensor_parallel_size=2), max_staleness=1)
    """

    name = "Ray"

    def __init__(
        self,
        replicas: int = 1,
        address: str | None = None,
        nodes_per_engine: int = 1,
        backend: str | BackendFactory = "auto",
        **arguments: Any,
    ) -> None:
        super().__init__(replicas, **pop_settings(DedicatedEngine, arguments))
        require_count("nodes_per_engine", nodes_per_engine)
        node_engine = make_colocated_engine(backend, arguments)
        if node_engine is None:
            raise InputError(
                f"`backend` must be 'auto', 'vllm', 'transformers' or a subclass of BaseBackend, not {backend!r}."
            )
        if node_engine.team_size % nodes_per_engine:
            raise InputError(f"`nodes_per_engine` must divide `tensor_parallel_size`, {node_engine.team_size}.")
        self.address = address
        self.nodes_per_engine = nodes_per_engine
        self.team_size = node_engine.team_size
        self._node_engine = node_engine  # never started: it tells each actor how to run the backend
        self._cluster: Cluster | None = None

    @property
    @override
    def max_model_len(self) -> int | None:
        return self._node_engine.max_model_len

    @override
    def open(self, spec: ModelSpec, context: RunContext) -> WeightTransport[RayReplica]:
        self._context = context
        self._spec = replace(spec, device=first_device(context.device))
        self._starting = threading.Semaphore(self.replicas)
        self._cluster = Cluster(self.address, context)
        self._ray = self._cluster.ray
        self._answers = Answers(self._ray)
        if context.device.type == "cuda":
            self._cluster.require_gpus(self.replicas * self.team_size)
        return BroadcastTransport(
            self._answers,
            address=self._ray.util.get_node_ip_address(),
            device=context.device,
            workers=self.team_size,
            seconds=self.health_timeout,
        )

    @override
    def start_replica(self, index: int) -> Replica:
        deadline = time.monotonic() + self.start_timeout
        nodes = self.nodes_per_engine
        gpus = self.team_size // nodes if self._spec.device.type == "cuda" else 0
        bundle = {"GPU": gpus} if gpus else {"CPU": 0.01}
        with self._starting:
            placement_group = self._ray.util.placement_group([bundle] * nodes, "STRICT_SPREAD")
            replica = RayReplica(self._ray, self._answers, placement_group)
            try:
                no_room = f"Ray has no room for {nodes} x {gpus} GPUs on separate nodes."
                self._answers.get(placement_group.ready(), deadline, no_room)
                replica.actors = [self._make_actor(placement_group, node, gpus) for node in range(nodes)]
                self._start_backends(replica.actors, index, deadline)
                serves_adapter = call_backend(replica.actors[0], Backend.serves_adapter)
                replica.serves_adapter = self._answers.get(serves_adapter, deadline)
            except BaseException:
                replica.close()
                raise
        return replica

    @override
    def close(self) -> None:
        if self._cluster:
            self._answers.close()
            for _ in range(self.replicas):  # Ray must outlast the starts, or their next call would start another
                self._starting.acquire()
            self._cluster.close()
            self._cluster = None

    def _make_actor(self, placement_group: Any, node: int, gpus: int) -> Any:
        from lightning_rollout.engines.ray.actor import EngineActor  # which imports Ray

        strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(placement_group, node)
        actor_class = self._ray.remote(num_cpus=0, num_gpus=gpus, max_concurrency=1 << 16)(EngineActor)
        return actor_class.options(scheduling_strategy=strategy).remote()

    def _start_backends(self, actors: list[Any], index: int, deadline: float) -> None:
        host, port = self._answers.get(actors[0].meeting_point.remote(), deadline)
        workers = self.team_size // len(actors)
        starts = []
        for node, actor in enumerate(actors):
            spanning = {}
            if len(actors) > 1:
                spanning = {
                    "nnodes": len(actors),
                    "node_rank": node,
                    "master_addr": host,
                    "master_port": port,
                    "distributed_executor_backend": "mp",
                }
            log_path = self._context.log_path(f"engine-{index}-{node}.log")
            starts.append(actor.start.remote(self._node_engine, self._spec, workers, spanning, log_path))
        while starts:  # in the order that they end, since one that fails leaves the others waiting for it
            ended = self._answers.first(starts, deadline)
            starts.remove(ended)
            self._answers.get(ended, deadline)
