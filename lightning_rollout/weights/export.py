"""A trainer's weights under their Hugging Face names, whatever wraps or splits the model."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rollout.patches.peft import Lora, active_loras, is_adapted
from lightning_rollout.patches.torch import is_persistent, own_buffers, own_modules, own_parameters, wrapped_module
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


class Export:
    """Its generators work lazily. Where the model is split, all ranks must run through them together."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.layout = Layout(model)
        self.device = device
        entries: dict[int, tuple[str, Tensor, Any]] = {}
        self.tied_names: dict[str, str] = {}  # a tied weight comes once, under its first name
        for entry in _walk(unwrap(model)):
            name, tensor, _ = entry
            first = entries.setdefault(id(tensor), entry)
            if first is not entry:
                self.tied_names[first[0]] = name
        self._entries = list(entries.values())
        self._adapted = {name.removesuffix(".weight"): layer for name, _, layer in self._entries if _active(layer)}

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Every parameter and persistent buffer of the base model, as this rank holds it."""
        return {name: tensor for name, tensor, _ in self._entries}

    @property
    def adapter(self) -> Adapter | None:
        """The one adapter, if nothing else trains."""
        layers = self._adapted.values()
        frozen = not any(tensor.requires_grad for tensor in self.tensors.values())
        if not (layers and frozen and all(len(_active(layer)) == 1 for layer in layers)):
            return None
        return Adapter(max(_active(layer)[0].rank for layer in layers), tuple(self._adapted))

    def contents(self, dtype: torch.dtype) -> list[tuple[str, torch.Size, torch.dtype]]:
        """What `weights` will yield."""
        return [
            (name, self.layout.shape(tensor), dtype if isinstance(tensor, nn.Parameter) else tensor.dtype)
            for name, tensor, _ in self._entries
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
        for (name, tensor, layer), (_, _, own_dtype) in zip(self._entries, self.contents(dtype), strict=True):
            shard = self.layout.shard(name, tensor, own_dtype)
            yield self._merge(shard, layer) if merged and _active(layer) else shard

    def adapter_weights(self, dtype: torch.dtype) -> Iterator[Shard]:
        """With each layer's scaling folded into its B."""
        for name, layer in self._adapted.items():
            (lora,) = _active(layer)
            yield self.layout.shard(f"{name}.lora_A.weight", lora.down, dtype)
            up = self.layout.shard(f"{name}.lora_B.weight", lora.up, dtype)
            yield up._replace(values=up.values.float() * lora.scaling)

    def _merge(self, base: Shard, layer: Any) -> Shard:
        """Into a temporary: merging in place and unmerging would let rounding errors pile up in the base."""
        first, *others = _active(layer)
        width = base.shape[1]
        end = base.start + len(base.values)
        rows = slice(base.start // width, -(-end // width))  # that this rank holds any part of

        def factors(lora: Lora) -> tuple[Tensor, Tensor]:
            up = self.layout.gather(lora.up, self.device)
            down = self.layout.gather(lora.down, self.device)
            left, right = (down.T, up.T) if lora.transposed else (up, down)
            return left[rows] * lora.scaling, right

        values = base.values.to(self.device)
        is_whole = base.start == 0 and len(values) == base.shape.numel()
        if is_whole and not others and values.dtype == base.dtype:
            # One product in the type that is sent, which sums in fp32 and rounds once.
            left, right = factors(first)
            whole = torch.addmm(values.view(base.shape), left.to(base.dtype), right.to(base.dtype))
            return base._replace(values=whole.flatten())
        values = values.to(torch.float32, copy=True)
        for lora in (first, *others):
            left, right = factors(lora)
            values += torch.mm(left, right).flatten()[base.start % width :][: len(values)]
        return base._replace(values=values)


def _active(layer: Any) -> list[Lora]:
    return [] if layer is None else active_loras(layer)


def _walk(root: nn.Module) -> Iterator[tuple[str, Tensor, Any]]:
    """Yields a name, its tensor, and the LoRA layer that adapts it or None.

    It runs at every sync, so it reads the modules' own tables: torch's generators take several times as long.
    """
    waiting: list[tuple[str, Any]] = [("", root)]
    while waiting:
        prefix, module = waiting.pop()
        module = peel(module)
        layer = module if is_adapted(module) else None
        if layer is not None:
            module = layer.get_base_layer()
        for name, parameter in own_parameters(module).items():
            if parameter is not None:
                yield prefix + name, parameter, layer if name == "weight" else None
        for name, buffer in own_buffers(module).items():
            if buffer is not None and is_persistent(module, name):
                yield prefix + name, buffer, None
        children = [(f"{prefix}{name}.", child) for name, child in own_modules(module).items() if child is not None]
        waiting += reversed(children)
