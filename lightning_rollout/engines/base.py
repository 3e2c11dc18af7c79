"""What every engine shares: its life cycle, the sleep/wake state machine and the weight sync."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from lightning_rollout.engines.process import EngineProcess, engine_environment
from lightning_rollout.errors import EngineError, InputError, require_count
from lightning_rollout.memory import free_bytes, gibibytes
from lightning_rollout.records import Completion, Sampling
from lightning_rollout.weights.export import export_weights, unwrap
from lightning_rollout.weights.staging import BUFFERS, WeightSender

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class ModelSpec:
    """All that a backend knows of the model. It starts without weights, and the first sync writes them."""

    model_class: Any
    config: Any
    device: torch.device  # as the engine's process numbers it
    dtype: torch.dtype
    max_model_len: int


class Engine(ABC):
    """One step is `wake_weights`, `load_weights`, `wake_kv_cache`, `generate` many times, and `sleep`.

    Args:
        sleep_level: 2 drops the weights and the KV cache. 1 keeps the weights in host memory.
        dtype: "bfloat16", "float16" or "float32". By default the Trainer's precision decides.
        buffer_bytes: The size of each of the two staging buffers.
    """

    name: ClassVar[str]
    backend: ClassVar[str]  # imported only in the engine's process
    memory_setting: ClassVar[str]

    def __init__(self, *, sleep_level: int = 2, dtype: str | None = None, buffer_bytes: int = 128 << 20) -> None:
        if sleep_level not in (1, 2):
            raise InputError(f"`sleep_level` must be 1 or 2, not {sleep_level!r}.")
        if dtype is not None and dtype not in _DTYPES:
            raise InputError(f"The engine's `dtype` must be one of {list(_DTYPES)}, not {dtype!r}.")
        require_count("buffer_bytes", buffer_bytes)
        self.sleep_level, self.dtype, self.buffer_bytes = sleep_level, dtype, buffer_bytes
        self._fixed_model_len: int | None = None
        self.version: int | None = None  # of the weights it holds; None when it has none to generate with
        self._process: EngineProcess | None = None
        self._sender: WeightSender | None = None
        self._asleep: set[str] = set()
        self._freed_bytes = self._free_before_wake = 0

    @abstractmethod
    def backend_options(self, device: torch.device, reserved_bytes: int) -> dict[str, Any]:
        """The backend's arguments, given that `reserved_bytes` of the memory now free must stay free."""

    def environment(self, device: torch.device) -> dict[str, str]:
        return engine_environment(os.environ, device)

    @property
    def started(self) -> bool:
        return self._process is not None

    @property
    def max_model_len(self) -> int | None:
        """The limit on prompt plus completion, if it is already decided."""
        return self._spec.max_model_len if self.started else self._fixed_model_len

    @property
    def process(self) -> EngineProcess:
        if self._process is None:
            raise EngineError("The engine has not been started, or has been closed.")
        return self._process

    def start(
        self,
        model: nn.Module,
        max_model_len: int,
        dtype: torch.dtype = torch.float32,
        reserved_bytes: int = 0,
        log_path: Path | None = None,
    ) -> None:
        """Starts on the device that `model` is on. `dtype` applies unless the constructor was given one."""
        if self.started:
            raise EngineError("The engine is already running.")
        self._device = next(model.parameters()).device
        self._spec = _describe(model, _DTYPES[self.dtype] if self.dtype else dtype, self.max_model_len or max_model_len)
        weight_bytes = sum(parameter.numel() for parameter in model.parameters()) * self._spec.dtype.itemsize
        buffer_bytes = min(self.buffer_bytes, weight_bytes)
        options = self.backend_options(self._device, reserved_bytes + BUFFERS * buffer_bytes)
        self._process = EngineProcess(self.environment(self._device), log_path)
        with self._closing_on_error():
            self._process.call("start", self.backend, self._spec, options)
            self._sender = WeightSender(self._process.call("listen"), self._device, buffer_bytes)
            self._process.call("accept")

    def load_weights(self, model: nn.Module, version: int) -> None:
        """Writes every weight, and forgets the prefixes that were cached under the old ones."""
        self.process.wait_until_idle()
        if "weights" in self._asleep:
            raise EngineError("The engine is asleep: call `wake_weights` before `load_weights`.")
        assert self._sender is not None
        self.version = None
        with self._closing_on_error():
            loaded = self.process.submit("load_weights")
            try:
                self._sender.send(export_weights(model, self._spec.dtype))
            except (EOFError, ConnectionError):
                loaded.result()  # the engine hung up, and knows why
                raise
            loaded.result()
        self.version = version

    async def generate(self, prompt_ids: Sequence[int], sampling: Sampling, seed: int) -> Completion:
        process, version = self.process, self.version
        if self._asleep:
            raise EngineError(f"The engine cannot generate while asleep: {sorted(self._asleep)} must be woken.")
        if version is None:
            raise EngineError("The engine has no weights to generate with: call `load_weights` first.")
        if not prompt_ids or len(prompt_ids) + sampling.max_tokens > self._spec.max_model_len:
            raise EngineError(
                f"A prompt of {len(prompt_ids)} tokens and {sampling.max_tokens} new ones cannot run: the engine "
                f"needs at least one prompt token, and holds {self._spec.max_model_len} in all."
            )
        token_ids, logprobs, finish_reason = await process.call_async("generate", prompt_ids, sampling, seed)
        return Completion(prompt_ids, token_ids, logprobs, finish_reason, version)

    def sleep(self) -> None:
        if "weights" in self._asleep:
            return
        if self._asleep:
            self.wake_kv_cache()  # vLLM cannot fall asleep when half awake
        self.process.wait_until_idle()
        before = free_bytes(self._device)
        self.process.call("sleep", self.sleep_level)
        self._freed_bytes = max(0, free_bytes(self._device) - before)
        self._asleep = {"weights", "kv_cache"}
        if self.sleep_level == 2:
            self.version = None

    def wake_weights(self) -> None:
        self._free_before_wake = free_bytes(self._device)
        self._wake("weights")

    def wake_kv_cache(self) -> None:
        if "weights" in self._asleep:
            raise EngineError("The engine is asleep: call `wake_weights` before `wake_kv_cache`.")
        self._wake("kv_cache")

    def close(self) -> None:
        process, sender = self._process, self._sender
        self._process, self._sender, self.version, self._asleep = None, None, None, set()
        if process:
            process.close()
        if sender:  # second, because CUDA memory must outlive the process that maps it
            sender.close()

    def _wake(self, part: str) -> None:
        if part not in self._asleep:
            return
        try:
            self.process.call("wake", part)
        except EngineError as error:
            if "out of memory" not in str(error).lower():
                raise
            raise EngineError(
                f"The engine needs {gibibytes(self._freed_bytes)} to wake, and {gibibytes(self._free_before_wake)} "
                f"were free on {self._device}. {self.memory_setting}"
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


def _describe(model: nn.Module, dtype: torch.dtype, max_model_len: int) -> ModelSpec:
    model = unwrap(model)
    device = next(model.parameters()).device
    # The innermost class that Transformers knows how to build: a subclass may live in the user's script.
    model_class = next(
        cls for cls in type(model).__mro__ if cls.__module__.startswith(("transformers.", "transformers_modules."))
    )
    config: Any = copy.deepcopy(model.config)
    config.architectures = [model_class.__name__]
    config.dtype = dtype
    # Believing a config that says "tied" of a head that is not, vLLM would skip the head's weights.
    config.tie_word_embeddings = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    config._attn_implementation = None
    return ModelSpec(
        model_class, config, torch.device("cuda:0") if device.type == "cuda" else device, dtype, max_model_len
    )
