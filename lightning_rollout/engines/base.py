"""What every engine shares: its life cycle, the sleep/wake state machine and the weight sync."""

import os
import socket
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from lightning_rollout.engines.process.client import EngineProcess, engine_environment
from lightning_rollout.engines.sizing import MOST_SEQUENCES, Workload, kv_token_bytes
from lightning_rollout.engines.spec import ModelSpec, Watch
from lightning_rollout.errors import EngineError, EngineLostError, InputError, require_count, require_positive
from lightning_rollout.records import Completion, Request
from lightning_rollout.utils.memory import free_bytes, gibibytes
from lightning_rollout.utils.ranks import Ranks
from lightning_rollout.weights.export import Adapter, Export
from lightning_rollout.weights.shards import Shard
from lightning_rollout.weights.staging import BUFFERS, WeightSender

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def check_transfer(dtype: str | None, buffer_bytes: int) -> None:
    if dtype is not None and dtype not in DTYPES:
        raise InputError(f"The engine's `dtype` must be one of {list(DTYPES)}, not {dtype!r}.")
    require_count("buffer_bytes", buffer_bytes)


class Engine(ABC):
    """One step is `wake_weights`, `load_weights`, `wake_kv_cache`, `generate` many times, and `sleep`.

    An engine that spans several devices belongs to the team of ranks on them. Each feeds the worker on its own device
    and makes every call but `generate`. The first one owns the engine's process.

    Args:
        sleep_level: 2, the default, drops the weights and the KV cache. 1 keeps the weights in host memory, and is
            the default for a LoRA adapter on a CPU.
        dtype: "bfloat16", "float16" or "float32". By default the Trainer's precision decides.
        buffer_bytes: The size of each of the two staging buffers.
        max_restarts: How often the callback starts it again, with no whole rollout between the failures.
        health_timeout: Seconds without a sign of life after which it counts as hung, and is killed.
        start_timeout: The same while it starts.
    """

    name: ClassVar[str]
    backend: ClassVar[str]  # imported only in the engine's process
    memory_setting: ClassVar[str]
    team_size = 1

    def __init__(
        self,
        *,
        sleep_level: int | None = None,
        dtype: str | None = None,
        buffer_bytes: int = 128 << 20,
        max_restarts: int = 3,
        health_timeout: float | None = 600.0,
        start_timeout: float | None = 1800.0,
    ) -> None:
        if sleep_level not in (None, 1, 2):
            raise InputError(f"`sleep_level` must be 1 or 2, not {sleep_level!r}.")
        check_transfer(dtype, buffer_bytes)
        require_count("max_restarts", max_restarts, minimum=0)
        require_positive("health_timeout", health_timeout)
        require_positive("start_timeout", start_timeout)
        self.max_restarts, self.health_timeout, self.start_timeout = max_restarts, health_timeout, start_timeout
        self.sleep_level, self.dtype, self.buffer_bytes = sleep_level, dtype, buffer_bytes
        self._fixed_model_len: int | None = None
        self._process: EngineProcess | None = None
        self._sender: WeightSender | None = None
        self.bytes_to_wake = 0  # what its last sleep freed
        self.sizes = ""  # in words, those that it chose when it started
        self._free_before_wake = 0
        self._reset()

    def _reset(self) -> None:
        self.version: int | None = None  # of the weights it holds; None when it has none to generate with
        self._asleep: set[str] = set()
        self._adapter: Adapter | None = None  # that the backend can serve
        self._base_of: weakref.ref[nn.Module] | None = None  # the model whose frozen base it holds
        self._team = Ranks()

    @abstractmethod
    def backend_options(
        self, device: torch.device, free_bytes: int, reserved_bytes: int, workload: Workload | None = None
    ) -> dict[str, Any]:
        """The backend's arguments, given that `reserved_bytes` of the memory now free must stay free."""

    def environment(self, devices: Sequence[torch.device]) -> dict[str, str]:
        return engine_environment(os.environ, devices)

    @property
    def started(self) -> bool:
        return self._sender is not None

    @property
    def max_model_len(self) -> int | None:
        """The limit on prompt plus completion, if it is already decided."""
        return self._spec.max_model_len if self.started else self._fixed_model_len

    @property
    def serves_adapter(self) -> bool:
        """Whether the weights that it holds are a frozen base and a LoRA adapter, and not the two merged."""
        return self._base_of is not None

    @property
    def records_routing(self) -> bool:
        return self.started and self._spec.record_routing

    @property
    def process(self) -> EngineProcess:
        if self._process is None:
            raise EngineError("The engine has not been started, has been closed, or belongs to another rank.")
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
        """Starts on `device`, or where `model` is. `dtype` applies unless the constructor was given one.

        On a GPU, it takes no more memory than `max_sequences` requests at once can use.
        """
        if self.started:
            raise EngineError("The engine is already running.")
        self._device, self._team = device or next(model.parameters()).device, Ranks.in_teams(self.team_size)
        dtype, export = DTYPES[self.dtype] if self.dtype else dtype, Export(model, self._device)
        own_device = torch.device("cuda:0") if self._device.type == "cuda" else self._device
        max_model_len = self.max_model_len or max_model_len
        self._spec = ModelSpec.of(model, own_device, dtype, max_model_len, record_routing, processor)
        self._log_path, buffer_bytes = log_path, min(self.buffer_bytes, export.size(dtype))
        member = (socket.gethostname(), self._device, free_bytes(self._device), reserved_bytes + BUFFERS * buffer_bytes)
        hosts, devices, free, reserved = zip(*self._team.gather(member), strict=True)
        if len(set(hosts)) > 1:
            raise InputError(f"`tensor_parallel_size` {self.team_size} must divide the number of ranks on a machine.")
        self._workload = Workload(
            sequences=max_sequences,
            max_model_len=max_model_len,
            weight_bytes=export.size(dtype) / self.team_size,
            token_bytes=kv_token_bytes(self._spec.config, dtype, self.team_size),
            vocabulary=self._spec.config.get_text_config().vocab_size,
        )
        options = self.backend_options(self._device, min(free), max(reserved), self._workload)
        with self._closing_on_error():
            if self._team.rank == 0:
                self._process = EngineProcess(self.environment(devices), log_path, self.start_timeout)
            self._call("start", self.backend, self._spec, options)
            self._sender = WeightSender(self._call("listen")[self._team.rank], self._device, buffer_bytes)
            self._call("accept")
            self._adapter = export.adapter if export.adapter and self._call("serves_adapter") else None
            if self._process:
                self._process.patience = self.health_timeout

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
            max_sequences=self._workload.sequences,
        )

    def load_weights(self, model: nn.Module, version: int) -> None:
        """Writes the weights, and forgets the prefixes that were cached under the old ones."""
        self._wait_until_idle()
        if "weights" in self._asleep:
            raise EngineError("The engine is asleep: call `wake_weights` before `load_weights`.")
        self.version, dtype = None, self._spec.dtype
        with self._closing_on_error():
            export = Export(model, self._device)
            served = self._adapter is not None and export.adapter == self._adapter
            loads = export.loads(dtype, served, send_base=not (self._base_of and self._base_of() is model))
            with self._team.together():
                # A failure waits until the end, because the other ranks need this one's shards for every load.
                failures = [self._send(method, shards, export.layout.group) for method, shards in loads.items()]
                for failure in filter(None, failures):
                    raise failure
        self.version, self._base_of = version, weakref.ref(model) if served else None

    def forget_base(self) -> None:
        """The next `load_weights` sends an adapter's frozen base again."""
        self._base_of = None

    async def generate(self, request: Request, watch: Watch | None = None) -> Completion:
        """`watch` may see the first tokens before the end, and interrupts by returning true."""
        process, version, prompt_ids = self.process, self.version, request.prompt_ids
        if self._asleep:
            raise EngineError(f"The engine cannot generate while asleep: {sorted(self._asleep)} must be woken.")
        if version is None:
            raise EngineError("The engine has no weights to generate with: call `load_weights` first.")
        if not prompt_ids or len(prompt_ids) + request.sampling.max_tokens > self._spec.max_model_len:
            raise EngineError(
                f"A prompt of {len(prompt_ids)} tokens and {request.sampling.max_tokens} new ones cannot run: the "
                f"engine needs at least one prompt token, and holds {self._spec.max_model_len} in all."
            )
        if request.images and self._spec.processor is None:
            raise EngineError("The engine reads no images, since it was started without a `processor`.")
        return (await process.generate(request, watch)).completion(request, version)

    def interrupt(self) -> None:
        """Ends the running requests, each with the tokens that it has and the reason "abort"."""
        self.process.submit("interrupt", None)

    def sleep(self) -> None:
        if "weights" in self._asleep:
            return
        if self._asleep:
            self.wake_kv_cache()  # vLLM cannot fall asleep when half awake
        self._wait_until_idle()
        # On a GPU the trainer's own copy of a base is nearer than one in host memory.
        level = self.sleep_level or (1 if self.serves_adapter and self._device.type == "cpu" else 2)
        before = free_bytes(self._device)
        self._team.gather(None)  # or the first rank could put the engine to sleep before a later one has measured
        self._call("sleep", level)
        self.bytes_to_wake = max(0, free_bytes(self._device) - before)
        self._asleep = {"weights", "kv_cache"}
        if level == 2:
            self.version = self._base_of = None

    def wake_weights(self) -> None:
        if self._asleep:  # also waits until the whole team has made room
            self._free_before_wake = min(self._team.gather(free_bytes(self._device)))
        self._wake("weights")

    def wake_kv_cache(self) -> None:
        if "weights" in self._asleep:
            raise EngineError("The engine is asleep: call `wake_weights` before `wake_kv_cache`.")
        self._wake("kv_cache")

    def close(self) -> None:
        process, sender = self._process, self._sender
        self._process = self._sender = None
        self._reset()
        if process:
            process.close()
        if sender:  # second, because CUDA memory must outlive the process that maps it
            sender.close()

    def _call(self, method: str, *args: Any) -> Any:
        """The whole team gets the result, or the error."""
        try:
            with self._team.together():
                result = self.process.call(method, *args) if self._team.rank == 0 else None
        except EngineLostError:
            self.close()
            raise
        return self._team.gather(result)[0]

    def _wait_until_idle(self) -> None:
        if self._team.rank == 0:
            self.process.wait_until_idle()

    def _send(self, method: str, shards: Iterable[Shard], group: Any) -> BaseException | None:
        """Only the team's first rank hears why a load failed, whichever worker hung up."""
        assert self._sender is not None
        loaded = self._process.submit(method) if self._process else None
        with suppress(EOFError, ConnectionError):
            self._sender.send(self._noting_progress(shards), group)
        return loaded.exception() if loaded else None

    def _noting_progress(self, shards: Iterable[Shard]) -> Iterator[Shard]:
        for shard in shards:
            if self._process:
                self._process.note_progress()
            yield shard

    def _wake(self, part: str) -> None:
        if part not in self._asleep:
            return
        try:
            self._call("wake", part)
        except EngineError as error:
            if "out of memory" not in str(error).lower():
                raise
            raise EngineError(
                f"The engine needs {gibibytes(self.bytes_to_wake)} to wake, and {gibibytes(self._free_before_wake)} "
                f"were free on {self._device}. {self.memory_setting} The callback's `offload` also makes room."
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
