"""A Transformers model behind the engine protocol. It runs in the engine's process."""

import asyncio
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers.initialization import no_init_weights

from lightning_rollout.chat.images import Vision
from lightning_rollout.engines.backend import BaseBackend
from lightning_rollout.engines.protocols import Part
from lightning_rollout.engines.spec import ModelSpec, Result, Watch
from lightning_rollout.engines.transformers.decoding import Job, decode
from lightning_rollout.engines.transformers.kv_cache import group_attention
from lightning_rollout.errors import EngineError
from lightning_rollout.patches.transformers import model_from_config
from lightning_rollout.records import Request
from lightning_rollout.utils.memory import cache_host_allocations, release_cached_memory
from lightning_rollout.weights.export import Export


class TransformersBackend(BaseBackend):
    """It takes a LoRA adapter merged, which costs nothing while decoding."""

    def __init__(self, spec: ModelSpec, max_batch_tokens: int, gives_back: bool) -> None:
        super().__init__(spec)
        self._max_batch_tokens = max_batch_tokens
        self._gives_back = gives_back  # whether a sleep hands the freed memory back to the system
        if spec.device.type == "cpu":
            cache_host_allocations()
        # SDPA would silently leave out the soft cap on attention scores.
        attention = "eager" if getattr(spec.config, "attn_logit_softcapping", None) else None
        with spec.device, no_init_weights():
            self._model = model_from_config(
                spec.model_class, spec.config, dtype=spec.dtype, attn_implementation=attention
            )
        self._model.tie_weights()
        group_attention(self._model)
        self._model.eval().requires_grad_(False)
        self._weights = Export(self._model, spec.device).tensors
        self._offloaded: dict[str, Tensor] = {}
        self._vision = Vision(spec.processor, spec.config) if spec.processor else None
        self._jobs: dict[int, Job] = {}
        self._waiting: dict[Job, asyncio.Future[Result]] = {}
        self._decoder: asyncio.Task[None] | None = None

    def load(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        """They arrive in place."""
        written = {name for name, _ in weights}
        unwritten = sorted(self._weights.keys() - written)
        if unwritten:
            raise EngineError(f"The trainer's model has no weights for the engine's {unwritten}.")

    def destination(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if name not in self._weights or self._weights[name].shape != shape:
            raise EngineError(f"The model's config describes no weight {name!r} of shape {tuple(shape)}.")
        return self._weights[name]

    async def sleep(self, level: int) -> None:
        if self._decoder:
            await self._decoder  # its last results are out before it lets go of the KV cache
        for name, weight in self._weights.items():
            if level == 1:
                self._offloaded[name] = weight.to("cpu", copy=True)
            weight.untyped_storage().resize_(0)
        if self._gives_back:
            release_cached_memory(self.spec.device)

    async def wake(self, part: Part) -> None:
        """The KV cache has nothing to wake: it lives only as long as a batch."""
        if part == "weights":
            for name, weight in self._weights.items():
                weight.untyped_storage().resize_(weight.nbytes)
                if name in self._offloaded:
                    weight.copy_(self._offloaded.pop(name))

    async def generate(self, key: int, request: Request, watch: Watch | None) -> Result:
        job = Job(request, watch)
        result = asyncio.get_running_loop().create_future()
        self._jobs[key] = job
        self._waiting[job] = result
        if self._decoder is None or self._decoder.done():
            self._decoder = asyncio.create_task(self._decode_waiting())
        try:
            return await result
        finally:
            del self._jobs[key]

    async def interrupt(self, keys: list[int] | None) -> None:
        if keys is None:
            keys = list(self._jobs)
        for job in [self._jobs[key] for key in keys if key in self._jobs]:
            job.interrupted = True
            if job in self._waiting:
                self._waiting.pop(job).set_result(Result([], [], "abort"))

    async def _decode_waiting(self) -> None:
        while self._waiting:
            batch = {job: self._waiting.pop(job) for job in self._next_batch()}
            try:
                images = next(iter(batch)).request.images
                vision = self._vision.arguments(images.files) if self._vision and images else {}
                for finished in decode(self._model, list(batch), vision, self.spec.record_routing):
                    for job, result in finished:
                        batch.pop(job).set_result(result)
                    await asyncio.sleep(0)  # lets results leave, so that they are scored while decoding goes on
            except Exception as error:
                for unfinished in batch.values():
                    unfinished.set_exception(error)

    def _next_batch(self) -> list[Job]:
        """The longest prompts, which pad each other least, with the samples of each prompt together."""
        kind = next(iter(self._waiting)).kind
        alike = [job for job in self._waiting if job.kind == kind]
        alike.sort(key=lambda job: (len(job.prompt_ids), job.prompt_ids), reverse=True)
        longest = len(alike[0].prompt_ids) + max(job.request.sampling.max_tokens for job in alike)
        batch = alike[: max(1, self._max_batch_tokens // longest)]
        if len(batch) == len(alike):
            return batch
        # The prompt that the limit cuts through waits for the next batch, unless it is the only one.
        cut_prompt = alike[len(batch)].prompt_ids
        return [job for job in batch if job.prompt_ids != cut_prompt] or batch
