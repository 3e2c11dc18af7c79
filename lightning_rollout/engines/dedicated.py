"""Engines that have devices of their own. The first trainer rank owns them all."""

from abc import abstractmethod
from typing import Any

from typing_extensions import override

from lightning_rollout.engines.engine import Engine
from lightning_rollout.engines.placements.dedicated import DedicatedPlacement
from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.protocols import Host, Placement, Replica, WeightTransport
from lightning_rollout.engines.spec import ModelSpec
from lightning_rollout.errors import InputError, require_count
from lightning_rollout.services import RunContext


class DedicatedEngine(Engine):
    """Replicas on other devices than the trainer's, which never sleep.

    Args:
        replicas: How many there are.
        min_serving: So many keep generating while the others take new weights.
        dtype: Of the weights that are sent. By default the Trainer's precision decides.
        buffer_bytes: The size of a bucket of weights.
        max_restarts: How often in a row a replica is replaced without lasting from one sync to the next.
        health_timeout: Seconds without an answer after which a replica counts as dead.
        start_timeout: Seconds for a replica to start, or to come back.
    """

    overlaps_training = True
    health_timeout: float
    start_timeout: float

    def __init__(
        self,
        replicas: int,
        *,
        min_serving: int = 0,
        dtype: str | None = None,
        buffer_bytes: int = 256 << 20,
        max_restarts: int = 3,
        health_timeout: float = 120.0,
        start_timeout: float = 1800.0,
    ) -> None:
        if health_timeout is None or start_timeout is None:  # they also bound the broadcasts
            raise InputError(f"`health_timeout` and `start_timeout` must be above 0 for {self.name} engines, not None.")
        super().__init__(
            dtype=dtype,
            buffer_bytes=buffer_bytes,
            max_restarts=max_restarts,
            health_timeout=health_timeout,
            start_timeout=start_timeout,
        )
        require_count("replicas", replicas)
        require_count("min_serving", min_serving, minimum=0)
        if min_serving >= replicas:
            raise InputError(f"`min_serving` {min_serving} must be below the number of engines, {replicas}.")
        self.replicas = replicas
        self.min_serving = min_serving

    @override
    def count(self, world_size: int) -> int:
        return self.replicas

    @override
    def place(self, host: Host, pool: Pool, context: RunContext) -> Placement:
        return DedicatedPlacement(self, host, pool, context)

    @abstractmethod
    def open(self, spec: ModelSpec, context: RunContext) -> WeightTransport[Any]:
        """Before any replica starts. Returns the transport that reaches them."""

    @abstractmethod
    def start_replica(self, index: int) -> Replica:
        """Returns when it can take weights. Several threads call it at once."""

    @abstractmethod
    def close(self) -> None:
        """Also after an `open` that failed. It ends a `start_replica` that is under way."""
