"""Engines that have devices of their own. The first trainer rank owns them all."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from lightning_rollout.engines.base import DTYPES, check_transfer
from lightning_rollout.engines.services import RunContext
from lightning_rollout.engines.spec import ModelSpec, Watch
from lightning_rollout.errors import EngineError, InputError, require_count
from lightning_rollout.records import Completion, Request
from lightning_rollout.weights.filling import Buckets


class Replica(ABC):
    version: int | None = None  # of the weights it holds
    serves_adapter = False  # whether it can keep a frozen base, and take only a LoRA adapter

    @abstractmethod
    async def generate(self, request: Request, watch: Watch | None = None) -> Completion:
        """Raises EngineLostError if the engine is gone, and PassingError if the request may work again."""

    @abstractmethod
    def interrupt(self) -> None: ...

    @abstractmethod
    async def check(self) -> None:
        """Raises an EngineError, or never returns, if it is not healthy."""

    @abstractmethod
    def close(self) -> None: ...


class Fleet(ABC):
    """
    Args:
        min_serving: So many engines keep generating while the others take new weights.
        max_restarts: How often in a row an engine is replaced without lasting from one sync to the next.
        health_timeout: Seconds without an answer after which an engine counts as dead.
        start_timeout: Seconds for an engine to start, or to come back.
        dtype: Of the weights that are sent. By default the Trainer's precision decides.
        buffer_bytes: The size of a bucket of weights.
    """

    name: ClassVar[str]
    max_model_len: int | None = None

    def __init__(
        self,
        size: int,
        *,
        min_serving: int = 0,
        max_restarts: int = 3,
        health_timeout: float = 120.0,
        start_timeout: float = 1800.0,
        dtype: str | None = None,
        buffer_bytes: int = 256 << 20,
    ) -> None:
        require_count("min_serving", min_serving, minimum=0)
        require_count("max_restarts", max_restarts, minimum=0)
        check_transfer(dtype, buffer_bytes)
        if min_serving >= size:
            raise InputError(f"`min_serving` {min_serving} must be below the number of engines, {size}.")
        if not (health_timeout > 0 and start_timeout > 0):
            raise InputError("`health_timeout` and `start_timeout` must be above 0.")
        self.size, self.min_serving, self.max_restarts = size, min_serving, max_restarts
        self.health_timeout, self.start_timeout = health_timeout, start_timeout
        self.dtype, self.buffer_bytes = DTYPES[dtype] if dtype else None, buffer_bytes

    @abstractmethod
    def open(self, spec: ModelSpec, context: RunContext) -> None:
        """Before any replica."""

    @abstractmethod
    def start_replica(self, index: int) -> Replica:
        """Returns when it can take weights. Several threads call it at once."""

    @abstractmethod
    def load(self, replicas: Sequence[Replica], method: str, buckets: Buckets) -> Sequence[EngineError | None]:
        """Sends idle replicas the same weights. Returns why each did not get them, or None."""

    @abstractmethod
    def close(self) -> None:
        """Also ends a `start_replica` that is under way."""
