"""An engine on the trainer's own devices: the life of its process, and its sleeping and waking."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from typing_extensions import override

from lightning_rollout.engines.engine import Engine
from lightning_rollout.engines.placements.colocated import ColocatedPlacement
from lightning_rollout.engines.pool import Pool
from lightning_rollout.engines.process.client import EngineProcess, engine_environment
from lightning_rollout.engines.protocols import Backend, BackendFactory, BackendMethod, Host, P, Part, Placement, T
from lightning_rollout.engines.sizing import MOST_SEQUENCES, Room, Workload
from lightning_rollout.engines.spec import ModelSpec, Watch, first_device
from lightning_rollout.engines.weight_sync import WeightSync
from lightning_rollout.errors import EngineError, EngineLostError, InputError
from lightning_rollout.records import Completion, Request
from lightning_rollout.services import RunContext
from lightning_rollout.utils.memory import free_bytes, gibibytes
from lightning_rollout.utils.ranks import Ranks
from lightning_rollout.weights.export import Export
from lightning_rollout.weights.staging import BUFFERS

_NOT_RUNNING = "The engine has not been started, has been closed, or belongs to another rank."


class _TeamMember(NamedTuple):
    machine: str
    device: torch.device
    free_bytes: int
    reserved_bytes: int


class ColocatedEngine(Engine):
    """Runs a backend on the trainer's own devices, and takes turns with the trainer there.

    An engine that spans several devices belongs to the team of ranks on them. Each feeds the worker on its own device
    and makes every call but `generate`. The first one owns the engine's process.

    Args:
        backend: Makes the backend in the engine's process, from a `ModelSpec` and `backend_options`.
        sleep_level: 2, the default, drops the weights and the KV cache. 1 keeps the weights in host memory, and is
            the default for a LoRA adapter on a CPU.
        dtype: "bfloat16", "float16" or "float32". By default the Trainer's precision decides.
        buffer_bytes: The size of each of the two staging buffers.
        max_restarts: How often the callback starts it again, with no whole rollout between the failures.
        health_timeout: Seconds without a sign of life after which it counts as hung, and is killed.
        start_timeout: The same while it starts.

    Example::

        engine.start(model, max_model_len=128)
        for version in range(steps):
            engine.wake_weights()
            engine.load_weights(model, version)
            engine.wake_kv_cache()
            completion = await engine.generate(Request(prompt_ids, Sampling(16), seed=version))
            engine.sleep()
        engine.close()
    """

    name = "colocated"
    overlaps_training = False
    memory_advice = "Free some of the device, or use a smaller model or engine `dtype`."

    def __init__(
        self,
        backend: BackendFactory,
        *,
        sleep_level: int | None = None,
        dtype: str | None = None,
        buffer_bytes: int = 128 << 20,
        max_restarts: int = 3,
        health_timeout: float | None = 600.0,
        start_timeout: float | None = 1800.0,
    ) -> None:
        super().__init__(
            dtype=dtype,
            buffer_bytes=buffer_bytes,
            max_restarts=max_restarts,
            health_timeout=health_timeout,
            start_timeout=start_timeout,
        )
        if sleep_level not in (None, 1, 2):
            raise InputError(f"`sleep_level` must be 1 or 2, not {sleep_level!r}.")
        self.backend = backend
        self.sleep_level = sleep_level
        self.version: int | None = None  # of the weights it holds; None when it has none to generate with
        self.bytes_to_wake = 0  # what its last sleep freed
        self.sizes = ""  # in words, those that it chose when it started
        self._fixed_model_len: int | None = None
        self._process: EngineProcess | None = None
        self._sync: WeightSync | None = None
        self._team = Ranks()
        self._asleep: set[Part] = set()
        self._free_before_wake = 0

    def backend_options(self, device: torch.device, room: Room | None = None) -> dict[str, Any]:
        """The backend's keyword arguments. Without a `room`, it has its devices to itself."""
        return {}

    def describe_sizes(self, device: torch.device, options: dict[str, Any]) -> str:
        """A line for the user about those options, if there is something to say."""
        return ""

    def environment(self, devices: Sequence[torch.device]) -> dict[str, str]:
        """The variables of the engine's process."""
        return engine_environment(os.environ, devices)

    @override
    def count(self, world_size: int) -> int:
        if world_size % self.team_size:
            raise InputError(f"`tensor_parallel_size` {self.team_size} must divide the Trainer's {world_size} ranks.")
        return world_size // self.team_size

    @override
    def place(self, host: Host, pool: Pool, context: RunContext) -> Placement:
        return ColocatedPlacement(self, host, pool, context)

    @property
    def started(self) -> bool:
        return self._sync is not None

    @property
    @override
    def max_model_len(self) -> int | None:
        return self._spec.max_model_len if self.started else self._fixed_model_len

    @property
    def serves_adapter(self) -> bool:
        """Whether the weights that it holds are a frozen base and a LoRA adapter, and not the two merged."""
        return self._sync is not None and self._sync.has_base

    @property
    def records_routing(self) -> bool:
        return self.started and self._spec.record_routing

    @property
    def process(self) -> EngineProcess:
        if self._process is None:
            raise EngineError(_NOT_RUNNING)
        return self._process

    def start(
        self,
        model: nn.Module,
        max_model_len: int,
        dtype: torch.dtype = torch.float32,
        reserved_bytes: int = 0,
        log_path: Path | None = None,
        *,
        device: torch.device | None = None,
        record_routing: bool = False,
        processor: Any = None,
        max_sequences: int = MOST_SEQUENCES,
    ) -> None:
        """Starts the engine's process, awake and without weights.

        Args:
            model: Gives the architecture.
            max_model_len: The most tokens of a prompt and its completion.
            dtype: Applies unless the constructor was given one.
            reserved_bytes: So much of the memory that is free now stays free, for the trainer.
            log_path: For the process's output. By default a temporary file.
            device: By default, where `model` is.
            record_routing: Whether completions name the experts that each token went to.
            processor: Of a model that reads images.
            max_sequences: On a GPU, it takes no more memory than so many requests at once can use.
        """
        if self.started:
            raise EngineError("The engine is already running.")
        self._device = device or next(model.parameters()).device
        self._team = Ranks.in_teams(self.team_size)
        self._log_path = log_path
        self._max_sequences = max_sequences
        self._spec = spec = ModelSpec.of(
            model,
            device=first_device(self._device),
            dtype=self.weight_dtype(dtype),
            max_model_len=self.max_model_len or max_model_len,
            record_routing=record_routing,
            processor=processor,
        )
        weight_bytes = Export(model, self._device).size(spec.dtype)
        buffer_bytes = min(self.buffer_bytes, weight_bytes)
        members = self._meet_team(reserved_bytes + BUFFERS * buffer_bytes)
        room = Room(
            free_bytes=min(member.free_bytes for member in members),
            reserved_bytes=max(member.reserved_bytes for member in members),
            workload=Workload.of(spec, max_sequences, weight_bytes, self.team_size),
        )
        options = self.backend_options(self._device, room)
        self.sizes = self.describe_sizes(self._device, options)
        with self._closing_on_error():
            if self._team.rank == 0:
                environment = self.environment([member.device for member in members])
                self._process = EngineProcess(environment, log_path, self.start_timeout)
            self._on_first_rank(lambda process: process.start(partial(self.backend, **options), spec).result())
            self._connect(buffer_bytes)
            if self._process:
                self._process.silence.limit = self.health_timeout

    def restart(self, model: nn.Module, reserved_bytes: int = 0) -> None:
        """As it was last started. It has no weights afterwards."""
        self.close()
        spec = self._spec
        self.start(
            model,
            spec.max_model_len,
            spec.dtype,
            reserved_bytes,
            self._log_path,
            device=self._device,
            record_routing=spec.record_routing,
            processor=spec.processor,
            max_sequences=self._max_sequences,
        )

    def load_weights(self, model: nn.Module, version: int) -> None:
        """Writes the weights, and forgets the prefixes that were cached under the old ones."""
        if self._sync is None:
            raise EngineError(_NOT_RUNNING)
        self._wait_until_idle()
        if "weights" in self._asleep:
            raise EngineError("The engine is asleep: call `wake_weights` before `load_weights`.")
        self.version = None
        with self._closing_on_error(), self._team.together():
            self._sync.send(model, self._process)
        self.version = version

    def forget_base(self) -> None:
        """The next `load_weights` sends an adapter's frozen base again."""
        if self._sync:
            self._sync.forget_base()

    async def generate(self, request: Request, watch: Watch | None = None) -> Completion:
        """Samples one completion. `watch` may see the first tokens before the end, and interrupts by returning true."""
        process = self.process
        version = self.version
        if self._asleep:
            raise EngineError(f"The engine cannot generate while asleep: {sorted(self._asleep)} must be woken.")
        if version is None:
            raise EngineError("The engine has no weights to generate with: call `load_weights` first.")
        self._spec.check_request(request)
        result = await process.generate(request, watch)
        return result.completion(request, version)

    def interrupt(self) -> None:
        """Ends the running requests, each with the tokens that it has and the reason "abort"."""
        self.process.submit(Backend.interrupt, None)

    def sleep(self) -> None:
        """Gives the device back, once the running requests have ended."""
        if "weights" in self._asleep:
            return
        if self._asleep:
            self.wake_kv_cache()  # vLLM cannot fall asleep when half awake
        self._wait_until_idle()
        level = self.sleep_level or self._default_sleep_level()
        before = free_bytes(self._device)
        self._team.gather(None)  # or the first rank could put the engine to sleep before a later one has measured
        self._call(Backend.sleep, level)
        self.bytes_to_wake = max(0, free_bytes(self._device) - before)
        self._asleep = {"weights", "kv_cache"}
        if level == 2:
            self.version = None
            self.forget_base()

    def wake_weights(self) -> None:
        """Takes the memory for the weights, so that `load_weights` can write them."""
        if self._asleep:  # also waits until the whole team has made room
            self._free_before_wake = min(self._team.gather(free_bytes(self._device)))
        self._wake("weights")

    def wake_kv_cache(self) -> None:
        """Takes the rest of its memory, so that it can generate."""
        if "weights" in self._asleep:
            raise EngineError("The engine is asleep: call `wake_weights` before `wake_kv_cache`.")
        self._wake("kv_cache")

    def close(self) -> None:
        """Ends the engine's process. It can be started again."""
        process = self._process
        sync = self._sync
        self._process = None
        self._sync = None
        self._team = Ranks()
        self._asleep = set()
        self.version = None
        if process:
            process.close()
        if sync:  # second, because CUDA memory must outlive the process that maps it
            sync.close()

    def _meet_team(self, reserved_bytes: int) -> list[_TeamMember]:
        own = _TeamMember(socket.gethostname(), self._device, free_bytes(self._device), reserved_bytes)
        members = self._team.gather(own)
        if any(member.machine != own.machine for member in members):
            raise InputError(f"`tensor_parallel_size` {self.team_size} must divide the number of ranks on a machine.")
        return members

    def _connect(self, buffer_bytes: int) -> None:
        """Gives each rank staging buffers that the worker on its device maps."""
        addresses = self._call(Backend.listen)
        self._sync = sync = WeightSync(addresses[self._team.rank], self._device, self._spec.dtype, buffer_bytes)
        self._call(Backend.accept)
        if self._spec.adapter and self._call(Backend.serves_adapter):
            sync.adapter = self._spec.adapter

    def _call(self, method: BackendMethod[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._on_first_rank(lambda process: process.call(method, *args, **kwargs))

    def _on_first_rank(self, action: Callable[[EngineProcess], T]) -> T:
        """The whole team gets the result, or the error."""
        result: Any = None
        try:
            with self._team.together():
                if self._team.rank == 0:
                    result = action(self.process)
        except EngineLostError:
            self.close()
            raise
        return self._team.gather(result)[0]

    def _wait_until_idle(self) -> None:
        if self._team.rank == 0:
            self.process.wait_until_idle()

    def _default_sleep_level(self) -> int:
        """On a GPU, the trainer's own copy of a frozen base is nearer than one in host memory."""
        return 1 if self.serves_adapter and self._device.type == "cpu" else 2

    def _wake(self, part: Part) -> None:
        if part not in self._asleep:
            return
        try:
            self._call(Backend.wake, part)
        except EngineError as error:
            if "out of memory" not in str(error).lower():
                raise
            raise EngineError(
                f"The engine needs {gibibytes(self.bytes_to_wake)} to wake, and {gibibytes(self._free_before_wake)} "
                f"were free on {self._device}. {self.memory_advice} The callback's `offload` also makes room."
            ) from error
        self._asleep.remove(part)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """An engine that is half started or half loaded must never generate."""
        try:
            yield
        except BaseException:
            self.close()
            raise
