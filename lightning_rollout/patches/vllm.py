"""What we need of vLLM beyond its public interface. It runs in vLLM's worker process."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import meta

from lightning_rollout.patches.replacing import replacing


def adapter_manager(worker_manager: Any) -> Any:
    """The LoRAModelManager behind a model runner's `lora_manager`, which takes adapters from memory."""
    return worker_manager._adapter_manager


def replacing_load_weights(model: Any, load: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within it, the worker's `reload_weights` hands the weights to `load`."""
    return replacing(model, "load_weights", load)


def repack_for_cpu_kernels(model: Any) -> None:
    """The CPU kernels read packed weights, and vLLM's reload leaves these three kinds stale, in silence."""
    for layer in model.modules():
        if isinstance(layer, ParallelLMHead) and layer.weight.numel():  # when tied to the embedding
            layer.quant_method.process_weights_after_loading(layer)
        elif hasattr(layer, "w13_weight") and isinstance(layer.quant_method, UnquantizedFusedMoEMethod):
            layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)
        elif hasattr(layer, "conv_weights") and hasattr(layer.conv1d, "_cpu_unpacked_conv_weight"):  # Mamba2
            layer.conv_weights.copy_(layer.conv1d._cpu_unpacked_conv_weight)


def load_sinks_in_place() -> None:
    """A reload by layers puts weights on the meta device, where it loses the sinks that vLLM 0.32 copies in."""
    for skipped in (meta.SKIP_LOAD_TENSORS, meta.SKIP_TENSORS):
        skipped.add("sinks")


def watching_new_weights(watch: Callable[[Any], object]) -> AbstractContextManager[None]:
    """Within it, `watch` sees each new tensor that a reload by layers is about to load into."""
    materialize = meta.materialize_meta_tensor

    def watched(meta_tensor: Any) -> Any:
        tensor = materialize(meta_tensor)
        watch(tensor)
        return tensor

    return replacing(meta, "materialize_meta_tensor", watched)


def has_padding(weight: Any) -> bool:
    """Whether vLLM 0.36 fills it with zeros before a reload, since its loader writes only a part."""
    return getattr(weight, "fill_on_reload", False)
