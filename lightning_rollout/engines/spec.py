"""What crosses to a backend and back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lightning_rollout.weights.export import Adapter

Result = tuple[list[int], list[float], str, np.ndarray | None]  # token ids, logprobs, finish reason, routed experts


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
