"""A trainer's weights under their Hugging Face names, whatever wraps or splits the model."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rollout.patches.bitsandbytes import dequantised, is_quantised, unpacked_shape
from lightning_rollout.patches.peft import (
    Lora,
    active_loras,
    adapts_a_parameter,
    has_trained_copy,
    is_adapted,
    original_and_running,
)
from lightning_rollout.patches.torch import is_persistent, own_buffers, own_modules, own_parameters, wrapped_module
from lightning_rollout.weights.merging import merged as with_adapters
from lightning_rollout.weights.shards import Layout, Shard


class Adapter(NamedTuple):
    """The shape of a LoRA adapter."""

    rank: int
    layers: tuple[str, ...]


class Load(Enum):
    """What an engine is sent in one pass."""

    WEIGHTS = auto()
    ADAPTER = auto()


def peel(module: nn.Module) -> Any:
    """What is inside the wrappers of `torch.compile`, FSDP and activation checkpointing."""
    inner = wrapped_module(module)
    return module if inner is None else peel(inner)


def unwrap(model: nn.Module) -> Any:
    """The Hugging Face model inside those wrappers and PEFT's."""
    inner = peel(model)
    return unwrap(inner.get_base_model()) if hasattr(inner, "get_base_model") else inner


class _Entry(NamedTuple):
    name: str
    tensor: Tensor
    loras: list[Lora]
    must_be_merged: bool  # no engine serves what the adapter does to it


class Export:
    """Its generators work lazily. Where the model is split, all ranks must run through them together.

    A 4-bit weight comes dequantised, and one of `modules_to_save` as its trained copy.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.layout = Layout(model)
        self.device = device
        entries: dict[int, _Entry] = {}
        self.tied_names: dict[str, str] = {}  # a tied weight comes once, under its first name
        for entry in _walk(unwrap(model)):
            first = entries.setdefault(id(entry.tensor), entry)
            if first is not entry:
                self.tied_names[first.name] = entry.name
        self._entries = list(entries.values())
        adapted = {entry.name.removesuffix(".weight"): entry.loras for entry in self._entries if entry.loras}
        # A frozen part of an adapter travels merged into the base. It may be on a vision tower, where vLLM serves none.
        training = {name: loras for name, loras in adapted.items() if any(_trains(lora) for lora in loras)}
        self._adapted = training or adapted

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Every parameter and persistent buffer of the base model, as this rank holds it."""
        return {entry.name: entry.tensor for entry in self._entries}

    @property
    def adapter(self) -> Adapter | None:
        """The one adapter, if it is plain LoRA on linear layers and nothing else trains."""
        if not self._adapted or any(entry.must_be_merged or entry.tensor.requires_grad for entry in self._entries):
            return None
        return Adapter(max(lora.rank for (lora,) in self._adapted.values()), tuple(self._adapted))

    def contents(self, dtype: torch.dtype) -> list[tuple[str, torch.Size, torch.dtype]]:
        """What `weights` will yield."""
        return [
            (name, self._shape(tensor), dtype if isinstance(tensor, nn.Parameter) else tensor.dtype)
            for name, tensor in self.tensors.items()
        ]

    def size(self, dtype: torch.dtype) -> int:
        return sum(shape.numel() * own.itemsize for _, shape, own in self.contents(dtype))

    def loads(self, dtype: torch.dtype, served: bool, send_base: bool) -> dict[Load, Iterator[Shard]]:
        """What brings an engine up to date. If the adapter is not `served`, it is merged."""
        if not served:
            return {Load.WEIGHTS: self.weights(dtype, merged=True)}
        loads = {}
        if send_base:
            loads[Load.WEIGHTS] = self.weights(dtype, merged=False)
        loads[Load.ADAPTER] = self.adapter_weights(dtype)
        return loads

    def weights(self, dtype: torch.dtype, merged: bool = True) -> Iterator[Shard]:
        for entry, (name, _, own_dtype) in zip(self._entries, self.contents(dtype), strict=True):
            tensor = dequantised(entry.tensor) if is_quantised(entry.tensor) else entry.tensor
            shard = self.layout.shard(name, tensor, own_dtype)
            merges = entry.loras and (merged or name.removesuffix(".weight") not in self._adapted)
            yield with_adapters(shard, entry.loras, self.layout, self.device) if merges else shard

    def adapter_weights(self, dtype: torch.dtype) -> Iterator[Shard]:
        """With each layer's scaling folded into its B."""
        for name, (lora,) in self._adapted.items():
            yield self.layout.shard(f"{name}.lora_A.weight", lora.down, dtype)
            up = self.layout.shard(f"{name}.lora_B.weight", lora.up, dtype)
            yield up._replace(values=up.values.float() * lora.scaling)

    def _shape(self, tensor: Tensor) -> torch.Size:
        return unpacked_shape(tensor) if is_quantised(tensor) else self.layout.shape(tensor)


def _trains(lora: Lora) -> bool:
    return lora.down.requires_grad or lora.up.requires_grad


def _walk(root: nn.Module) -> Iterator[_Entry]:
    """It runs at every sync, so it reads the modules' own tables: torch's generators take several times as long."""
    waiting: list[tuple[str, Any]] = [("", root)]
    while waiting:
        prefix, module = waiting.pop()
        module = peel(module)
        if has_trained_copy(module):
            _, module = original_and_running(module)
        adapted = active_loras(module) if is_adapted(module) else {}
        is_linear = not adapts_a_parameter(module)
        if is_adapted(module):
            module = module.get_base_layer()
        for name, parameter in own_parameters(module).items():
            if parameter is not None:
                loras = adapted.get(name, [])
                is_plain = is_linear and len(loras) == 1 and loras[0].magnitude is None
                yield _Entry(prefix + name, parameter, loras, must_be_merged=bool(loras) and not is_plain)
        for name, buffer in own_buffers(module).items():
            if buffer is not None and is_persistent(module, name):
                yield _Entry(prefix + name, buffer, [], must_be_merged=False)
        children = [(f"{prefix}{name}.", child) for name, child in own_modules(module).items() if child is not None]
        waiting += reversed(children)
