"""The memory that each token of a micro-batch takes until the backward pass has run."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.policy.head import compute_dtype
from lightning_rollout.policy.layers import decoder_layers
from lightning_rollout.policy.tracing import trace_layers
from lightning_rollout.records import Chunking, Completion, Sampling
from lightning_rollout.utils.layer_configs import layer_configs
from lightning_rollout.weights.export import unwrap

_SEQUENCE = 64
# The tokens of the two passes, in whole blocks of attention.
_FEWER = 256
_MORE = 512
# These are a little above what the allocator shows.
_RECOMPUTED_LAYER = 1.5  # times what it keeps, with its gradients
_LAYERS_ON_THE_GPU = 2  # while the others' activations are offloaded
# Copies for all tokens at once, in a pass in chunks.
_STATES_AT_THE_HEAD = 5  # before and after the last norm, those that predict a token, and their gradients
_STATES_IN_A_LAYER = 2  # its output, in pieces and joined
_KEYS_IN_A_LAYER = 3.3  # with the values: joined, padded, and their gradients
_OWN_EMBEDDING_BYTES = 28  # for a number of the layers' own embeddings: mostly their norm's backward pass, in fp32
_MASK_BYTES = 32  # for each chunk, and each token before it


class TokenBytes(NamedTuple):
    """For each token of a training pass."""

    all_layers: float = 0  # that they keep if none is recomputed
    one_layer: float = 0  # the most that one keeps
    inputs: float = 0  # of all layers
    keys: float = 0  # of all layers, with the values
    at_the_head: float = 0  # in chunks: what is made there for all tokens at once
    in_a_layer: float = 0  # the same
    layers: int = 1

    @classmethod
    def total(cls, of_models: Iterable["TokenBytes"]) -> "TokenBytes":
        """For a pass through them all."""
        return cls(*map(sum, zip(*of_models, strict=True)))

    def at_once(self, tokens: int, checkpointing: bool, logits: float = 0) -> float:
        """Beside so many bytes of `logits`, which are gone before a layer is computed again."""
        if not checkpointing:
            return tokens * (self.all_layers + self.one_layer)
        one_layer = tokens * self.one_layer
        return tokens * self.inputs + max(one_layer, _RECOMPUTED_LAYER * one_layer - logits)

    def in_chunks(self, tokens: int, chunking: Chunking, logits: float = 0) -> float:
        """Beside `logits`, as for `at_once`."""
        kept = self._kept(tokens, chunking)
        in_a_layer = tokens * self.in_a_layer + _RECOMPUTED_LAYER * min(tokens, chunking.tokens) * self.one_layer
        if chunking.offload:
            in_a_layer += kept * min(1, _LAYERS_ON_THE_GPU / self.layers)
            kept = 0
        masks = _MASK_BYTES * tokens**2 / (2 * chunking.tokens * chunking.ranks)
        return kept + masks + max(tokens * self.at_the_head, in_a_layer - logits)

    def on_host(self, tokens: int, chunking: Chunking) -> float:
        return self._kept(tokens, chunking) if chunking.offload else 0

    def _kept(self, tokens: int, chunking: Chunking) -> float:
        return tokens * (self.inputs / chunking.ranks + self.keys)


def estimated_bytes(model: nn.Module, width: int) -> TokenBytes:
    """From the config alone, for a model that is built like Llama and computes with `width` bytes for a number."""
    config = unwrap(model).config.get_text_config()
    by_layer = []
    for layer in layer_configs(config):
        inner = getattr(layer, "intermediate_size", None) or 4 * config.hidden_size
        if experts := getattr(layer, "num_experts_per_tok", None):
            inner = experts * getattr(layer, "moe_intermediate_size", inner)
        by_layer.append((16 + 9 * width) * config.hidden_size + 4 * width * inner)
    return _token_bytes(model, by_layer, width)


def measured_bytes(model: nn.Module, device: torch.device) -> TokenBytes:
    """From what two passes keep. Their difference leaves out the weights and their casts."""
    if not decoder_layers(model):
        return estimated_bytes(model, width=4)
    fewer = _kept_by_layer(model, device, _FEWER)
    more = _kept_by_layer(model, device, _MORE)
    by_layer = [(after - before) / (_MORE - _FEWER) for before, after in zip(fewer, more, strict=True)]
    return _token_bytes(model, by_layer, compute_dtype(unwrap(model).get_input_embeddings().weight).itemsize)


def _token_bytes(model: nn.Module, by_layer: list[float], width: int) -> TokenBytes:
    base = unwrap(model)
    config = base.config.get_text_config()
    layers = len(by_layer)
    keys = 2 * width * max(map(_key_size, layer_configs(config)))
    state = config.hidden_size * base.get_input_embeddings().weight.element_size()
    # Gemma 4 gives each layer an embedding of its own.
    own_embeddings = _OWN_EMBEDDING_BYTES * layers * (getattr(config, "hidden_size_per_layer_input", None) or 0)
    return TokenBytes(
        all_layers=sum(by_layer),
        one_layer=max(by_layer),
        inputs=layers * state,
        keys=layers * keys,
        at_the_head=_STATES_AT_THE_HEAD * state + own_embeddings,
        in_a_layer=_STATES_IN_A_LAYER * state + _KEYS_IN_A_LAYER * keys + own_embeddings,
        layers=layers,
    )


def _key_size(config: Any) -> float:
    heads = getattr(config, "num_attention_heads", None) or 1
    head_size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or config.hidden_size / heads
    return (getattr(config, "num_key_value_heads", None) or heads) * head_size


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
