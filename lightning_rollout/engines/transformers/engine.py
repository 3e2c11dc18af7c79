"""The Transformers engine, as the trainer configures it."""

from typing import Any

import torch
from typing_extensions import override

from lightning_rollout.engines.colocated import ColocatedEngine
from lightning_rollout.engines.protocols import Backend
from lightning_rollout.engines.sizing import Room
from lightning_rollout.engines.spec import ModelSpec
from lightning_rollout.errors import require_count


class TransformersEngine(ColocatedEngine):
    """Batched decoding with the model's own code. It needs nothing but Transformers, on a CPU or a GPU.

    Args:
        max_batch_tokens: The most prompt and completion tokens in one batch, which bounds the KV cache.
        settings: Those of `ColocatedEngine`.

    Example::

        RolloutCallback("math", engine=TransformersEngine(max_batch_tokens=16384))
    """

    name = "Transformers"

    def __init__(self, *, max_batch_tokens: int = 65536, **settings: Any) -> None:
        super().__init__(_make_backend, **settings)
        require_count("max_batch_tokens", max_batch_tokens)
        self.max_batch_tokens = max_batch_tokens

    @override
    def backend_options(self, device: torch.device, room: Room | None = None) -> dict[str, Any]:
        # On a CPU, pages that go back to the system would only have to be faulted in again.
        gives_back = device.type == "cuda" or self.sleep_level is not None
        return {"max_batch_tokens": self.max_batch_tokens, "gives_back": gives_back}


def _make_backend(spec: ModelSpec, max_batch_tokens: int, gives_back: bool) -> Backend:
    from lightning_rollout.engines.transformers.backend import TransformersBackend  # only in the engine's process

    return TransformersBackend(spec, max_batch_tokens, gives_back)
