"""Tells models and tokenizers apart, from a few values of each weight."""

import json
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rollout.patches.peft import (
    has_trained_copy,
    is_adapter_weight,
    is_lora_up_weight,
    original_and_running,
    without_adapter,
)
from lightning_rollout.weights.export import Export

_VALUES_PER_WEIGHT = 256


class Fingerprint(NamedTuple):
    weights: str  # without any adapter
    adapter: str | None  # None if there is none, or it adds nothing yet


def fingerprint(model: nn.Module) -> Fingerprint:
    """Before the model is sharded."""
    adapter = {name: one for name, one in model.named_parameters() if is_adapter_weight(name) and not one.is_meta}
    adds = any(one.any() for name, one in adapter.items() if is_lora_up_weight(name)) or _has_changed_copies(model)
    with without_adapter(model):
        base = Export(model, torch.device("cpu")).tensors
    return Fingerprint(
        weights=_digest(base[name] for name in sorted(base)),
        adapter=_digest(adapter.values()) if adds else None,
    )


def _has_changed_copies(model: nn.Module) -> bool:
    """Whether any of `modules_to_save` differs from its original."""
    for layer in filter(has_trained_copy, model.modules()):
        original, running = original_and_running(layer)
        for before, now in zip(original.parameters(), running.parameters(), strict=True):
            if not now.is_meta and not torch.equal(before.to(now.dtype), now):
                return True
    return False


def weight_digest(weight: Tensor) -> str:
    return _digest([weight])


def sample_of(weight: Any) -> Tensor:
    """In bf16, so that it is the same in whichever type the model is loaded."""
    if hasattr(weight, "share"):  # a stand-in, whose values are spread over the ranks
        return weight.sample
    middle = weight.detach().reshape(-1)[weight.numel() // 2 :][:_VALUES_PER_WEIGHT]
    return middle.to("cpu", torch.bfloat16, copy=True)


def vocabulary_digest(tokenizer: Any) -> str:
    return blake2b(json.dumps(sorted(tokenizer.get_vocab().items())).encode(), digest_size=16).hexdigest()


def _digest(weights: Iterable[Tensor]) -> str:
    digest = blake2b(digest_size=8)
    for weight in weights:
        if not weight.is_meta:
            digest.update(sample_of(weight).view(torch.int16).numpy().tobytes())
    return digest.hexdigest()
