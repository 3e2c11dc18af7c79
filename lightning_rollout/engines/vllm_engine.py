"""The vLLM engine, as the trainer configures it."""

import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from inspect import signature
from typing import Any

import torch
from typing_extensions import override

from lightning_rollout.engines.base import Engine
from lightning_rollout.errors import EngineError, InputError, require_count
from lightning_rollout.memory import CACHING_ALLOCATOR, gibibytes

# Other values would give wrong logprobs, or workers that the weights do not reach.
_FIXED_ARGUMENTS = {
    "logprobs_mode": "processed_logprobs",
    "worker_extension_cls": "lightning_rollout.weights.vllm_worker.StagingWorkerExtension",
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
}
CPU_DEFAULTS = {
    "enforce_eager": True,  # compiling takes minutes
    "kv_cache_memory_bytes": 2 << 30,
    "enable_lora": False,  # a merged adapter generates over three times as fast
    "block_size": 32,  # prefixes are shared in whole blocks
    "enable_chunked_prefill": False,  # the CPU build dies when it splits the prompt of a seeded request
}
_SHARED_BYTES = 256 << 20  # vLLM's largest queue between workers has ten chunks of 24 MiB


def memory_share(free: int, total: int, reserved: int) -> float:
    """The share of a GPU that the engine can take at every wake, when the trainer will grow by `reserved` bytes."""
    margin = max(2 << 30, total // 16)  # the engine's CUDA context, one reloading layer and fragmentation
    if free <= reserved + margin:
        raise EngineError(
            f"The GPU has no room for vLLM: {gibibytes(free)} are free, and {gibibytes(reserved + margin)} are needed "
            "for optimizer state, staging buffers and a margin. Use the callback's `offload` or `peft_config`, "
            "or set `gpu_memory_utilization` yourself."
        )
    return min(0.9, (free - reserved - margin) / total)


class VLLMEngine(Engine):
    """vLLM 0.32 to 0.36. Takes `Engine`'s arguments, and passes all others to vLLM's `AsyncEngineArgs`."""

    name = "vLLM"
    backend = "lightning_rollout.engines.vllm_backend:VLLMBackend"
    memory_setting = "Lower the engine's `gpu_memory_utilization`."

    def __init__(self, **arguments: Any) -> None:
        own = {name: arguments.pop(name) for name in signature(Engine).parameters if name in arguments}
        super().__init__(**own)
        if not find_spec("vllm"):
            raise InputError("vLLM is not installed. Install the `vllm` extra, or use engine='transformers'.")
        for name, value in _FIXED_ARGUMENTS.items():
            if arguments.get(name, value) != value:
                raise InputError(f"vLLM's `{name}` must stay {value!r}, not {arguments[name]!r}.")
        self.engine_args, self.team_size = arguments, arguments.get("tensor_parallel_size", 1)
        require_count("tensor_parallel_size", self.team_size)
        if "max_model_len" in arguments:
            require_count("max_model_len", arguments["max_model_len"])
            self._fixed_model_len = arguments["max_model_len"]

    @override
    def backend_options(self, device: torch.device, free_bytes: int, reserved_bytes: int) -> dict[str, Any]:
        if self.team_size > 1 and (free := shutil.disk_usage("/dev/shm").free) < _SHARED_BYTES:
            raise InputError(
                f"vLLM's workers need {_SHARED_BYTES >> 20} MiB in /dev/shm, which has {free >> 20} MiB free. "
                "Give Docker `--shm-size=8g` or `--ipc=host`, or a Kubernetes pod an `emptyDir` in memory there."
            )
        defaults: dict[str, Any] = CPU_DEFAULTS
        if device.type == "cuda":
            defaults = {"enable_sleep_mode": True}
            if "gpu_memory_utilization" not in self.engine_args:
                total = torch.cuda.mem_get_info(device)[1]
                defaults["gpu_memory_utilization"] = memory_share(free_bytes, total, reserved_bytes)
        return defaults | self.engine_args | _FIXED_ARGUMENTS

    @override
    def environment(self, devices: Sequence[torch.device]) -> dict[str, str]:
        defaults = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        if devices[0].type == "cpu":
            defaults |= CACHING_ALLOCATOR
            # Keeps the worker inside the engine core, which would otherwise take a processor core for itself.
            defaults["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
            if len(devices) > 1:  # by default each worker wants a NUMA node to itself
                defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        return defaults | super().environment(devices)
