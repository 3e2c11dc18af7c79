"""vLLM's async engine behind the engine protocol. It runs in the engine's process."""

import asyncio
import dataclasses
import fcntl
import os
import pickle
import shutil
import socket
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, Concatenate, get_args

from vllm import AsyncEngineArgs, SamplingParams, envs
from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader.utils import get_model_architecture
from vllm.model_executor.models.interfaces import supports_lora
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from lightning_rollout.chat.images import Vision
from lightning_rollout.chat.images import load as load_image
from lightning_rollout.engines.protocols import Backend, P, Part, T
from lightning_rollout.engines.spec import ModelSpec, Result, Watch, sampling_arguments
from lightning_rollout.engines.vllm.adapter import ADAPTER_ID
from lightning_rollout.engines.vllm.names import VLLMNames
from lightning_rollout.engines.vllm.worker import StagingWorkerExtension
from lightning_rollout.errors import EngineError, InputError, did_you_mean
from lightning_rollout.records import Request
from lightning_rollout.weights.export import Adapter, Load

LOST_WORKER = "Executor failed"


def _claim_cache_folder() -> Path:
    """The first folder that no running engine holds: compiled graphs are reused between runs, never at once."""
    for slot in count():
        folder = Path(envs.VLLM_CACHE_ROOT, "lightning-rollout", f"{socket.gethostname()}-{slot}")
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # held until this process ends
            break
        except BlockingIOError:
            os.close(lock)
    return folder


def _adapter_arguments(adapter: Adapter, arguments: dict[str, Any]) -> dict[str, Any]:
    """Empty where vLLM cannot serve this adapter beside this model."""
    ranks = [rank for rank in get_args(MaxLoRARanks) if rank >= max(8, adapter.rank)]
    if not ranks:
        return {}
    model_class, _ = get_model_architecture(AsyncEngineArgs(**arguments).create_model_config())
    if not supports_lora(model_class):
        return {}
    targets = sorted({name.rpartition(".")[2] for name in adapter.layers})
    return {"enable_lora": True, "max_lora_rank": min(ranks), "lora_target_modules": targets}


def _has_recurrent_state(arguments: dict[str, Any]) -> bool:
    model_config = AsyncEngineArgs(**arguments).create_model_config()
    return bool(model_config.is_hybrid or model_config.is_attention_free)


def engine_arguments(spec: ModelSpec, options: dict[str, Any], folder: Path) -> AsyncEngineArgs:
    """For a model without weights, whose config it writes to `folder`."""
    shutil.rmtree(folder, ignore_errors=True)
    spec.config.save_pretrained(folder)
    if spec.processor:
        spec.processor.save_pretrained(folder)
    defaults = {
        "model": str(folder),
        "load_format": "dummy",
        "skip_tokenizer_init": spec.processor is None,
        "language_model_only": spec.processor is None,
        "limit_mm_per_prompt": {"video": 0, "audio": 0},  # never sent, and vLLM would keep room for them
        "generation_config": "vllm",
        "dtype": str(spec.dtype).removeprefix("torch."),
        "max_model_len": spec.max_model_len,
        "enable_prefix_caching": True,
        "disable_log_stats": True,
        "enable_return_routed_experts": spec.record_routing,
    }
    options = dict(options)
    may_serve_adapter = options.pop("enable_lora", True)
    if options.get("enable_chunked_prefill") is False and _has_recurrent_state(defaults | options):
        defaults["enable_prefix_caching"] = False  # vLLM saves such a state only between chunks
    if may_serve_adapter and spec.adapter:
        defaults |= _adapter_arguments(spec.adapter, defaults | options)
    return AsyncEngineArgs(**defaults | options)


def _check_can_run(spec: ModelSpec, options: dict[str, Any]) -> None:
    known = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
    unknown = sorted(options.keys() - known)
    if unknown:
        raise InputError(f"vLLM has no engine argument {unknown[0]!r}.{did_you_mean(unknown[0], known)}")
    if current_platform.device_type != spec.device.type:
        raise InputError(
            f"The trainer is on {spec.device.type}, which the installed vLLM cannot use "
            f"(it found {current_platform.device_type or 'no device'}). Use engine='transformers'."
        )
    if spec.record_routing and spec.device.type == "cpu":
        raise InputError("vLLM reports its routing only on a GPU. Use engine='transformers' for `replay_routing`.")


class VLLMBackend(Backend):
    def __init__(self, spec: ModelSpec, options: dict[str, Any]) -> None:
        _check_can_run(spec, options)
        folder = _claim_cache_folder()
        os.environ["VLLM_CACHE_ROOT"] = str(folder)
        arguments = engine_arguments(spec, options, folder / "model")
        if spec.processor:
            self._image_id = Vision(spec.processor, spec.config).token_id
        self._headless = None
        self._lost_worker = False
        # The context picks the batch limits: the default one would run only 128 sequences at once on any GPU.
        if arguments.node_rank:  # only workers, which the first node's engine drives
            self._headless = MultiprocExecutor(arguments.create_engine_config(UsageContext.LLM_CLASS, headless=True))
            return
        self._llm = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.LLM_CLASS)
        self._running: dict[int, bool] = {}  # whether each is being interrupted
        self._adapter = spec.adapter if arguments.enable_lora else None
        self._adapter_request: LoRARequest | None = None
        self._names = pickle.dumps(VLLMNames(spec.model_class, spec.config))  # vLLM's calls carry only plain types

    @property
    def dead(self) -> bool:
        return not self._headless and (self._llm.errored or self._lost_worker)

    async def listen(self) -> list[str]:
        return await self._on_workers(StagingWorkerExtension.rollout_listen, self._names)

    async def accept(self) -> None:
        await self._on_workers(StagingWorkerExtension.rollout_accept)

    async def join(self, host: str, port: int, first_rank: int, size: int, seconds: float) -> None:
        await self._on_workers(StagingWorkerExtension.rollout_join, self._names, host, port, first_rank, size, seconds)

    async def check(self) -> None:
        """Through the workers, since the engine's own check would miss one that hangs."""
        if self._headless:
            if self._headless.is_failed:
                raise EngineError("A worker on this node has died.")
            return
        try:
            await self._llm.collective_rpc("check_health")
        except Exception as error:
            if LOST_WORKER in str(error):  # seconds before vLLM itself counts as dead
                self._lost_worker = True
            raise

    async def serves_adapter(self) -> bool:
        if self._adapter is None:
            return False
        return all(await self._on_workers(StagingWorkerExtension.rollout_can_serve, list(self._adapter.layers)))

    async def load_weights(self, load: Load) -> None:
        if load is Load.ADAPTER:
            await self._on_workers(StagingWorkerExtension.rollout_load_adapter)
            # The workers already hold this id, so the path is never read.
            self._adapter_request = LoRARequest("policy", ADAPTER_ID, os.devnull)
        else:
            await self._on_workers(StagingWorkerExtension.rollout_load_weights)
            self._adapter_request = None
        await self._llm.reset_encoder_cache()
        if not await self._llm.reset_prefix_cache(reset_running_requests=True):
            raise EngineError("vLLM kept prefixes that were cached under the old weights.")

    async def sleep(self, level: int) -> None:
        await self._llm.sleep(level)

    async def wake(self, part: Part) -> None:
        await self._llm.wake_up([part])

    async def generate(self, key: int, request: Request, watch: Watch | None) -> Result:
        images = request.images
        parameters = SamplingParams(
            **sampling_arguments(request),
            logprobs=0,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.CUMULATIVE if watch else RequestOutputKind.FINAL_ONLY,
        )
        prompt: Any = {"prompt_token_ids": list(images.compact_ids if images else request.prompt_ids)}
        if images:
            prompt["multi_modal_data"] = {"image": [load_image(file) for file in images.files]}
        shown = 0
        self._running[key] = False
        try:
            async for result in self._llm.generate(prompt, parameters, str(key), lora_request=self._adapter_request):
                (output,) = result.outputs
                if watch and not result.finished:
                    watch(list(output.token_ids[shown:]))
                    shown = len(output.token_ids)
        finally:
            interrupted = self._running.pop(key)
        expected = ["stop", "length"]
        if interrupted:
            expected.append("abort")
        if output.finish_reason not in expected:
            raise EngineError(f"vLLM ended a request with {output.finish_reason!r}.")
        flat: Any = output.logprobs  # the sampled token is the first entry of each position
        logprobs = [flat.logprobs[start] for start in flat.start_indices] if output.token_ids else []
        # vLLM puts the images' tokens in itself, and may join the line breaks around them.
        prompt_ids = list(result.prompt_token_ids) if images else None
        if prompt_ids and prompt_ids.count(self._image_id) != request.prompt_ids.count(self._image_id):
            raise EngineError("vLLM gave the images another number of tokens than the trainer's processor does.")
        return Result(list(output.token_ids), logprobs, output.finish_reason, output.routed_experts, prompt_ids)

    async def interrupt(self, keys: list[int] | None) -> None:
        if keys is None:
            keys = list(self._running)
        # Again until they have ended, since vLLM ignores a request that it is still preparing.
        while True:
            keys = [key for key in keys if key in self._running]
            if not keys:
                return
            self._running |= dict.fromkeys(keys, True)
            await self._llm.abort([str(key) for key in keys])
            await asyncio.sleep(0.01)

    async def _on_workers(
        self, method: Callable[Concatenate[StagingWorkerExtension, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Each worker's result, in the order of their devices."""
        return list(await self._llm.collective_rpc(method.__name__, args=args, kwargs=kwargs))
