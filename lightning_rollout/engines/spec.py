"""What crosses to a backend and back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_rollout.records import Completion, Request
from lightning_rollout.weights.architecture import architecture
from lightning_rollout.weights.export import Adapter, Export

PROGRESS = 0  # a reply's mark, in place of a failure, that the call goes on
Watch = Callable[[list[int]], object]  # of the tokens that are new


class Result(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: str
    routed_experts: np.ndarray | None = None
    prompt_ids: list[int] | None = None  # if the backend made its own

    def completion(self, request: Request, version: int) -> Completion:
        sampled = (self.token_ids, self.logprobs, self.finish_reason, version, self.routed_experts)
        return Completion(self.prompt_ids or request.prompt_ids, *sampled, images=request.images)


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
    tied_names: dict[str, str]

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
        export, (model_class, config) = Export(model, device), architecture(model, dtype)
        settings = (max_model_len, export.adapter, record_routing, processor, export.tied_names)
        return cls(model_class, config, device, dtype, *settings)
