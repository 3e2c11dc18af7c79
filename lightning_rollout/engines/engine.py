"""What every engine has: its settings, and a way to be placed in a run."""

from abc import ABC, abstractmethod
from inspect import signature
from typing import Any

import torch

from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.protocols import Host, Placement
from lightning_rollout.errors import InputError, require_count, require_positive
from lightning_rollout.services import RunContext

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class Engine(ABC):
    """Turns token ids into sampled token ids, in another process than the trainer's.

    It is a `ColocatedEngine` or a `DedicatedEngine`, which each have their own defaults.

    Args:
        dtype: "bfloat16", "float16" or "float32". By default the Trainer's precision decides.
        buffer_bytes: The size of a buffer that weights travel in.
        max_restarts: How often in a row an engine that fails is started again.
        health_timeout: Seconds without a sign of life after which it counts as hung.
        start_timeout: The same while it starts.

    Example::

        RolloutCallback("math", engine=VLLMEngine(dtype="bfloat16", max_restarts=5))
    """

    name: str
    overlaps_training: bool  # whether it goes on generating while the trainer steps
    team_size = 1  # the devices of one engine

    def __init__(
        self,
        *,
        dtype: str | None,
        buffer_bytes: int,
        max_restarts: int,
        health_timeout: float | None,
        start_timeout: float | None,
    ) -> None:
        if dtype is not None and dtype not in DTYPES:
            raise InputError(f"The engine's `dtype` must be one of {list(DTYPES)}, not {dtype!r}.")
        require_count("buffer_bytes", buffer_bytes)
        require_count("max_restarts", max_restarts, minimum=0)
        require_positive("health_timeout", health_timeout)
        require_positive("start_timeout", start_timeout)
        self.dtype = dtype
        self.buffer_bytes = buffer_bytes
        self.max_restarts = max_restarts
        self.health_timeout = health_timeout
        self.start_timeout = start_timeout

    @property
    def max_model_len(self) -> int | None:
        """The limit on prompt plus completion, if it is already decided."""
        return None

    def weight_dtype(self, default: torch.dtype) -> torch.dtype:
        """Of the weights that it is sent."""
        return DTYPES[self.dtype] if self.dtype else default

    @abstractmethod
    def count(self, world_size: int) -> int:
        """How many engines a Trainer with so many ranks has."""

    @abstractmethod
    def place(self, host: Host, pool: Pool, context: RunContext) -> Placement:
        """Its part in one run. Requests reach it through `pool`."""


def pop_settings(kind: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Takes that class's keyword arguments out of `arguments`, whose rest is for a backend."""
    names = [name for name, parameter in signature(kind).parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    return {name: arguments.pop(name) for name in names if name in arguments}
