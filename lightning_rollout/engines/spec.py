"""What crosses to a backend and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_rollout.errors import EngineError
from lightning_rollout.records import Completion, Request
from lightning_rollout.weights.architecture import architecture
from lightning_rollout.weights.export import Adapter, Export

Watch = Callable[[list[int]], object]  # of the tokens that are new


class Result(NamedTuple):
    """What a backend has sampled for one request."""

    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str  # "stop", "length" or "abort"
    routed_experts: np.ndarray | None = None
    prompt_ids: list[int] | None = None  # if the backend made its own

    def completion(self, request: Request, version: int) -> Completion:
        return Completion(
            prompt_ids=self.prompt_ids or request.prompt_ids,
            token_ids=self.token_ids,
            logprobs=self.logprobs,
            finish_reason=self.finish_reason,
            version=version,
            routed_experts=self.routed_experts,
            images=request.images,
        )


def first_device(device: torch.device) -> torch.device:
    """Of that type, in an engine's process, which sees only its own GPUs."""
    return torch.device("cuda:0") if device.type == "cuda" else device


def sampling_arguments(request: Request) -> dict[str, Any]:
    """Under vLLM's names."""
    sampling = request.sampling
    return {
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "seed": request.seed,
        "stop_token_ids": list(sampling.stop_ids),
        "ignore_eos": True,  # `stop_ids` alone decides
    }


@dataclass(frozen=True)
class ModelSpec:
    """All that a backend knows of the model. It starts without weights, and the first sync writes them."""

    model_class: Any
    config: Any
    device: torch.device  # as the engine's process numbers it
    dtype: torch.dtype
    max_model_len: int
    adapter: Adapter | None  # to serve beside the base, if the backend can
    record_routing: bool
    processor: Any  # of a model that reads images
    tied_names: dict[str, str]  # from the name that a tied weight is sent under to its other name

    @classmethod
    def of(
        cls,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        max_model_len: int,
        record_routing: bool,
        processor: Any,
    ) -> "ModelSpec":
        export = Export(model, device)
        model_class, config = architecture(model, dtype)
        return cls(
            model_class=model_class,
            config=config,
            device=device,
            dtype=dtype,
            max_model_len=max_model_len,
            adapter=export.adapter,
            record_routing=record_routing,
            processor=processor,
            tied_names=export.tied_names,
        )

    def check_request(self, request: Request) -> None:
        prompt_length = len(request.prompt_ids)
        if not prompt_length or prompt_length + request.sampling.max_tokens > self.max_model_len:
            raise EngineError(
                f"A prompt of {prompt_length} tokens and {request.sampling.max_tokens} new ones cannot run: the "
                f"engine needs at least one prompt token, and holds {self.max_model_len} in all."
            )
        if request.images and self.processor is None:
            raise EngineError("The engine reads no images, since it was started without a `processor`.")
