"""The vLLM engine, as the trainer configures it."""

import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from typing_extensions import override

from lightning_rollout.engines.colocated import ColocatedEngine
from lightning_rollout.engines.engine import pop_settings
from lightning_rollout.engines.protocols import Backend
from lightning_rollout.engines.sizing import Room, memory_share, require_room_for_a_sequence, sized_arguments
from lightning_rollout.engines.spec import ModelSpec
from lightning_rollout.errors import InputError, require_count
from lightning_rollout.utils.memory import CACHING_ALLOCATOR, gibibytes

# Other values would give wrong logprobs, or workers that the weights do not reach.
_FIXED_ARGUMENTS = {
    "logprobs_mode": "processed_logprobs",
    "worker_extension_cls": "lightning_rollout.engines.vllm.worker.StagingWorkerExtension",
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
GPU_DEFAULTS = {
    "enable_sleep_mode": True,
    "moe_backend": "triton",  # FlashInfer's kernels are downloaded when they are first used
}
# With its GPUs to itself it never sleeps, and leaves room only for a bucket and a layer.
_DEDICATED_DEFAULTS = {"gpu_memory_utilization": 0.85, "enable_sleep_mode": False}
_SHARED_BYTES = 256 << 20  # vLLM's largest queue between workers has ten chunks of 24 MiB


class VLLMEngine(ColocatedEngine):
    """vLLM 0.32 to 0.36, on the trainer's own devices.

    Args:
        arguments: Those of `ColocatedEngine`. All others go to vLLM's `AsyncEngineArgs`.

    Example::

        RolloutCallback("math", engine=VLLMEngine(tensor_parallel_size=2, enforce_eager=True))
    """

    name = "vLLM"
    memory_advice = "Set a lower `gpu_memory_utilization` or `kv_cache_memory_bytes` for the engine."

    def __init__(self, **arguments: Any) -> None:
        super().__init__(_make_backend, **pop_settings(ColocatedEngine, arguments))
        if not find_spec("vllm"):
            raise InputError("vLLM is not installed. Install the `vllm` extra, or use engine='transformers'.")
        for name, value in _FIXED_ARGUMENTS.items():
            if arguments.get(name, value) != value:
                raise InputError(f"vLLM's `{name}` must stay {value!r}, not {arguments[name]!r}.")
        self.engine_args = arguments
        self.team_size = arguments.get("tensor_parallel_size", 1)
        require_count("tensor_parallel_size", self.team_size)
        if "max_model_len" in arguments:
            require_count("max_model_len", arguments["max_model_len"])
            self._fixed_model_len = arguments["max_model_len"]

    @override
    def backend_options(self, device: torch.device, room: Room | None = None) -> dict[str, Any]:
        if self.team_size > 1:
            _check_shared_memory()
        given: dict[str, Any] = self.engine_args | _FIXED_ARGUMENTS
        if device.type != "cuda":
            return CPU_DEFAULTS | given
        if room is None:
            return GPU_DEFAULTS | _DEDICATED_DEFAULTS | given
        require_room_for_a_sequence(room, given)
        _, total = torch.cuda.mem_get_info(device)
        share = given.get("gpu_memory_utilization") or memory_share(room.free_bytes, total, room.reserved_bytes)
        sized = sized_arguments(room.workload, share * total, given)
        return GPU_DEFAULTS | sized | given | {"gpu_memory_utilization": share}

    @override
    def describe_sizes(self, device: torch.device, options: dict[str, Any]) -> str:
        if device.type != "cuda":
            return ""
        _, total = torch.cuda.mem_get_info(device)
        return _in_words(options, total)

    @override
    def environment(self, devices: Sequence[torch.device]) -> dict[str, str]:
        defaults = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        # It never samples a request that has a seed, but would be compiled or downloaded to warm up.
        defaults["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
        if devices[0].type == "cpu":
            defaults |= CACHING_ALLOCATOR
            # Keeps the worker inside the engine core, which would otherwise take a processor core for itself.
            defaults["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
            if (CPU_DEFAULTS | self.engine_args)["enforce_eager"]:
                # Its one or two kernels are cached, but their header would be compiled again at every start.
                defaults["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"
            if len(devices) > 1:  # by default each worker wants a NUMA node to itself
                defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
        return defaults | super().environment(devices)


def _make_backend(spec: ModelSpec, /, **options: Any) -> Backend:
    from lightning_rollout.engines.vllm.backend import VLLMBackend  # vLLM is imported only in the engine's process

    return VLLMBackend(spec, options)


def _check_shared_memory() -> None:
    free = shutil.disk_usage("/dev/shm").free
    if free < _SHARED_BYTES:
        raise InputError(
            f"vLLM's workers need {_SHARED_BYTES >> 20} MiB in /dev/shm, which has {free >> 20} MiB free. "
            "Give Docker `--shm-size=8g` or `--ipc=host`, or a Kubernetes pod an `emptyDir` in memory there."
        )


def _in_words(options: dict[str, Any], total: int) -> str:
    parts = [f"vLLM runs up to {options['max_num_seqs']} sequences at once (`max_num_seqs`)"]
    if graphs := options.get("max_cudagraph_capture_size"):
        parts.append(f"with CUDA graphs of up to {graphs} tokens")
    if cache := options.get("kv_cache_memory_bytes"):
        parts.append(f"and has a KV cache of {gibibytes(cache)} (`kv_cache_memory_bytes`)")
    else:
        share = options["gpu_memory_utilization"]
        parts.append(f"and fills {gibibytes(share * total)} (`gpu_memory_utilization={share:.2f}`)")
    return ", ".join(parts) + "."
