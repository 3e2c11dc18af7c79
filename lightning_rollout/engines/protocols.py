"""The parts of an engine, and what each may ask of the others.

A `Placement` keeps a run's engines supplied with the weights of its `Host`, the trainer. They travel by a
`WeightTransport` to a `Backend`, which samples in a process of its own. An engine on other devices is a `Replica`.
"""

from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar

import torch
from torch import nn

from lightning_rollout.engines.spec import Result, Watch
from lightning_rollout.engines.transfer import Transfer
from lightning_rollout.records import Completion, Request
from lightning_rollout.utils.ranks import Ranks
from lightning_rollout.weights.export import Load

P = ParamSpec("P")
T = TypeVar("T")
Receiver = TypeVar("Receiver", contravariant=True)
Part = Literal["weights", "kv_cache"]  # of a backend's memory, in the order that they wake


class Backend(Protocol):
    """Holds the model in the engine's process. Its calls run concurrently, on one event loop."""

    @property
    def dead(self) -> bool:
        """Whether it has lost a process of its own, and must be replaced."""

    async def listen(self) -> list[str]:
        """Returns an address for each worker's staging buffers, in the order of their devices."""

    async def accept(self) -> None:
        """Maps the staging buffers of the trainer ranks that have connected to those addresses."""

    async def join(self, host: str, port: int, first_rank: int, size: int, seconds: float) -> None:
        """Joins a broadcast group, in place of `listen` and `accept`."""

    async def check(self) -> None:
        """Raises, or never returns, if it is not healthy."""

    async def serves_adapter(self) -> bool:
        """Whether it can keep a frozen base, and take only the spec's LoRA adapter."""

    async def load_weights(self, load: Load) -> None:
        """Receives weights, and forgets all that was computed under the old ones."""

    async def sleep(self, level: int) -> None:
        """Frees the device. Level 1 keeps the weights in host memory, and level 2 may drop them."""

    async def wake(self, part: Part) -> None:
        """Takes that part's memory again."""

    async def generate(self, key: int, request: Request, watch: Watch | None) -> Result:
        """`key` names the request for `interrupt`. `watch` may be shown new tokens before the end."""

    async def interrupt(self, keys: list[int] | None) -> None:
        """Ends those requests, or all, each with the tokens that it has and the reason "abort"."""


BackendFactory = Callable[..., Backend]  # of a ModelSpec and the engine's options, called in the engine's process
BackendMethod = Callable[Concatenate[Backend, P], Coroutine[Any, Any, T]]  # such as `Backend.sleep`


class WeightTransport(Protocol[Receiver]):
    """Carries weights from the trainer to engines."""

    def send(self, receivers: Sequence[Receiver], transfer: Transfer) -> Sequence[BaseException | None]:
        """Gives idle receivers the same weights. Returns why each did not get them, or None."""

    def close(self) -> None: ...


class Generates(Protocol):
    """What a pool needs of an engine."""

    version: int | None  # of the weights that it holds

    async def generate(self, request: Request, watch: Watch | None = None) -> Completion:
        """Raises EngineLostError if the engine is gone, and PassingError if the request may work again."""

    def interrupt(self) -> None: ...


class Replica(Generates, Protocol):
    """One running engine on devices of its own."""

    serves_adapter: bool  # whether it can keep a frozen base, and take only a LoRA adapter

    async def check(self) -> None:
        """Raises an EngineError, or never returns, if it is not healthy."""

    def close(self) -> None: ...


class Host(Protocol):
    """What a placement needs of the trainer, on one rank."""

    model: nn.Module
    ranks: Ranks  # all of the trainer's
    device: torch.device
    dtype: torch.dtype  # for an engine that names none

    @property
    def version(self) -> int:
        """Of the model's present weights."""

    def make_room_to_start(self) -> int:
        """Returns the bytes that the engine must leave free, for what the trainer has yet to allocate."""

    def make_room_to_wake(self, needed_bytes: int) -> None:
        """The weights stay on the device, to be sent."""

    def make_room_to_generate(self) -> None:
        """Once the weights have been sent."""

    def move_back(self) -> None:
        """Undoes all making of room."""

    def stop_if_terminated(self) -> None:
        """All ranks call it. Raises if any has been told to stop."""

    def info(self, line: str) -> None: ...

    def warn(self, line: str) -> None: ...


class Placement(Protocol):
    """Keeps a run's engines alive and supplied with weights. All ranks call `start`, `awake` and `revive` together."""

    other_engines: range  # the later ranks that own an engine

    def own_share(self, places: list[int]) -> list[int]:
        """Those of a rollout's prompts that this rank collects."""

    @property
    def stalled(self) -> bool:
        """Whether this rank's requests wait for `revive`."""

    def start(self, max_model_len: int, record_routing: bool, processor: Any, max_sequences: int) -> None:
        """`max_sequences` is how many requests each engine will have at once."""

    def awake(self) -> AbstractContextManager[dict[str, float]]:
        """Serves the trainer's present weights. Yields the seconds of each phase, complete after the block."""

    def revive(self) -> None:
        """Brings back engines that were lost, within `awake`."""

    def metrics(self) -> dict[int, dict[str, float]]:
        """Of each engine that has devices of its own. Not to be called on the pool's loop."""

    def close(self) -> None: ...
