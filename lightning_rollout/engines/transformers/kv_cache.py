"""Decoding steps that read the KV cache once, and copy none of it.

Transformers' own cache is copied whole for each new token, and its attention copies it again for each query head.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import DynamicLayer

from lightning_rollout.patches.transformers import attention_implementation
from lightning_rollout.policy.attention import use_attention

GROUPED_ATTENTION = "rollout_grouped"
_SPARE_TOKENS = 64


class _RoomyLayer(DynamicLayer):
    """Its keys and values are the beginnings of larger tensors."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: Any) -> None:
        self.__dict__ = vars(filled).copy()
        self._rooms = [self.keys, self.values]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[2]
        end = start + key_states.shape[2]
        if end > self._rooms[0].shape[2]:
            self._rooms = [_widened(states, end + _SPARE_TOKENS) for states in (self.keys, self.values)]
        key_room, value_room = self._rooms
        key_room[:, :, start:end] = key_states
        value_room[:, :, start:end] = value_states
        self._show(end)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        self._rooms = [room.index_select(0, rows) for room in self._rooms]
        self._show(self.keys.shape[2])

    def _show(self, length: int) -> None:
        key_room, value_room = self._rooms
        self.keys = key_room[:, :, :length]
        self.values = value_room[:, :, :length]


def _widened(states: Tensor, length: int) -> Tensor:
    room = states.new_empty(*states.shape[:2], length, states.shape[3])
    room[:, :, : states.shape[2]] = states
    return room


def make_room(cache: Any) -> None:
    """After the prefill. Sliding and recurrent layers have a bounded size, and stay as they are."""
    for place, layer in enumerate(getattr(cache, "layers", ())):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[place] = _RoomyLayer(layer)


def _grouped(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """With one token a row, the heads that share a key head can stand in for its tokens."""
    mask = attention_mask
    if query.shape[2] > 1 or (mask is not None and mask.shape[1] > 1) or torch.is_tensor(options.get("position_bias")):
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    output = scaled_dot_product_attention(grouped, key, value, mask, scale=options.get("scaling"))
    return output.reshape(len(query), 1, query.shape[1], -1), None


def group_attention(model: Any) -> None:
    if attention_implementation(model) == "sdpa" and model.is_backend_compatible():
        use_attention(model, GROUPED_ATTENTION)


AttentionInterface.register(GROUPED_ATTENTION, _grouped)
AttentionMaskInterface.register(GROUPED_ATTENTION, AttentionMaskInterface()["sdpa"])
