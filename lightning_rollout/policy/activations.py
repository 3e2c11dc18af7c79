"""The memory that each token of a micro-batch takes until the backward pass has run."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.policy.layers import decoder_layers, is_checkpointed
from lightning_rollout.policy.tracing import trace_layers
from lightning_rollout.records import Completion, Sampling
from lightning_rollout.weights.export import unwrap

_SEQUENCE = 64
# The tokens of the two passes, in whole blocks of attention.
_FEWER = 256
_MORE = 512


def estimated_bytes(model: nn.Module, width: int) -> float:
    """From the config alone, for a model that is built like Llama and computes with `width` bytes for a number."""
    config = unwrap(model).config.get_text_config()
    hidden = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = experts * getattr(config, "moe_intermediate_size", inner)
    layer = (16 + 9 * width) * hidden + 4 * width * inner
    return _at_the_peak(model, [layer] * config.num_hidden_layers)


def measured_bytes(model: nn.Module, device: torch.device) -> float:
    """From what two passes keep. Their difference leaves out the weights and their casts."""
    if not decoder_layers(model):
        return estimated_bytes(model, width=4)
    fewer = _kept_by_layer(model, device, _FEWER)
    more = _kept_by_layer(model, device, _MORE)
    return _at_the_peak(model, [(after - before) / (_MORE - _FEWER) for before, after in zip(fewer, more, strict=True)])


def _at_the_peak(model: nn.Module, by_layer: list[float]) -> float:
    """While a layer's backward pass runs, its gradients take about as much again as it kept."""
    if is_checkpointed(model):
        inputs = 4 * unwrap(model).config.get_text_config().hidden_size * len(by_layer)
        return float(inputs + 2 * max(by_layer))
    return sum(by_layer) + max(by_layer)


def _kept_by_layer(model: nn.Module, device: torch.device, tokens: int) -> list[int]:
    sizes: list[int] = []
    kept: dict[int, UntypedStorage] = {}  # alive until the layer ends, so that no address stands for two of them

    def keep(tensor: Tensor) -> None:
        if not isinstance(tensor, nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    def end_layer(*_: Any) -> None:
        sizes.append(sum(storage.nbytes() for storage in kept.values()))
        kept.clear()

    prompts = [[first] * _SEQUENCE for first in range(tokens // _SEQUENCE)]
    samples = [Sample([Completion(prompt, [0], [0.0], "length", 0)], 0.0) for prompt in prompts]
    (microbatch,) = pack(samples, Sampling(1), loss_weight=0.0, max_tokens=tokens)
    trace_layers(model, microbatch.to(device), decoder_layers(model).values(), keep, end_layer)
    return sizes
