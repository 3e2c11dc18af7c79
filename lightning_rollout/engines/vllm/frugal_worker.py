"""vLLM's GPU worker, for a card that the KV cache fills to the brim. It runs in vLLM's worker process."""

from typing import Any

import torch
from typing_extensions import override
from vllm.v1.worker.gpu_worker import Worker


class FrugalWorker(Worker):
    """The cache has an allocator of its own, which cannot use what torch's keeps from a compilation or a reload."""

    @override
    def initialize_from_config(self, kv_cache_config: Any) -> None:
        torch.cuda.empty_cache()
        super().initialize_from_config(kv_cache_config)

    @override
    def wake_up(self, *args: Any, **kwargs: Any) -> None:
        torch.cuda.empty_cache()
        super().wake_up(*args, **kwargs)
