"""A trainer's weights under their Hugging Face names."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def unwrap(model: nn.Module) -> Any:
    """The Hugging Face model inside `torch.compile` and PEFT wrappers."""
    inner: Any = getattr(model, "_orig_mod", model)
    return unwrap(inner.get_base_model()) if hasattr(inner, "get_base_model") else inner


def export_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Tensor, torch.dtype]]:
    """Every parameter and persistent buffer with the type to send it in, lazily. Tied weights come once."""
    seen: set[int] = set()
    for name, tensor, adapter in _walk(unwrap(model), ""):
        if id(tensor) not in seen:
            seen.add(id(tensor))
            merged = tensor if adapter is None else _merge_lora(tensor, adapter)
            yield name, merged, dtype if isinstance(tensor, nn.Parameter) else tensor.dtype


def _walk(module: Any, prefix: str) -> Iterator[tuple[str, Tensor, Any]]:
    module = getattr(module, "_orig_mod", module)
    adapter = module if hasattr(module, "get_base_layer") else None
    if adapter is not None:
        module = adapter.get_base_layer()
    for name, parameter in module.named_parameters(recurse=False):
        yield prefix + name, parameter, adapter if name == "weight" else None
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            yield prefix + name, buffer, None
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.")


@torch.no_grad()
def _merge_lora(base: Tensor, layer: Any) -> Tensor:
    """Into a temporary: merging in place and unmerging would let rounding errors pile up in the base."""
    if layer.merged or layer.disable_adapters:
        return base
    return sum((layer.get_delta_weight(name) for name in layer.active_adapters if name in layer.r), start=base)
