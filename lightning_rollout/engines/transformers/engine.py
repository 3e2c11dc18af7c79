"""The Transformers engine, as the trainer configures it."""

from typing import Any

import torch
from typing_extensions import override

from lightning_rollout.engines.base import Engine
from lightning_rollout.engines.sizing import Workload
from lightning_rollout.errors import require_count


class TransformersEngine(Engine):
    """Needs nothing but Transformers, on a CPU or a GPU. Takes `Engine`'s arguments too.

    Args:
        max_batch_tokens: The most prompt and completion tokens in one batch, which bounds the KV cache.
    """

    name = "Transformers"
    backend = "lightning_rollout.engines.transformers.backend:TransformersBackend"
    memory_setting = "Free some of the device, or use a smaller model or engine `dtype`."

    def __init__(self, *, max_batch_tokens: int = 65536, **shared: Any) -> None:
        super().__init__(**shared)
        require_count("max_batch_tokens", max_batch_tokens)
        self.max_batch_tokens = max_batch_tokens

    @override
    def backend_options(
        self, device: torch.device, free_bytes: int, reserved_bytes: int, workload: Workload | None = None
    ) -> dict[str, Any]:
        # On a CPU, pages that go back to the system would only have to be faulted in again.
        gives_back = device.type == "cuda" or self.sleep_level is not None
        return {"max_batch_tokens": self.max_batch_tokens, "gives_back": gives_back}
