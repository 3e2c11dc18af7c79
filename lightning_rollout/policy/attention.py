"""Attention over a forest of token trees, as a Transformers attention implementation.

Blocks of queries visit only the keys that some of them can see, so the cost follows the trees and not the square
of the pack.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from lightning_rollout.patches.transformers import eager_attention
from lightning_rollout.policy import blockwise_attention, flex_attention
from lightning_rollout.policy.head import compute_dtype
from lightning_rollout.policy.mixers import TreeMixing
from lightning_rollout.policy.sight import NO_WINDOW, ImageBlocks, Sight

TREE_ATTENTION = "rollout_tree"
# The same on trees. Ordinary calls get the model's own eager attention, since SDPA leaves out sinks.
TREE_ATTENTION_WITH_SINKS = "rollout_tree_with_sinks"
_UNSUPPORTED_ARGUMENTS = ("position_bias", "alibi")


class TokenForest:
    """Who sees whom in one micro-batch. Masks are built once and shared by all layers.

    Args:
        mixing: For convolutions and scans.
        queries: The tokens that attend. The others only have keys and values.
    """

    def __init__(
        self,
        position_ids: Tensor,
        subtree_ends: Tensor,
        mixing: TreeMixing | None = None,
        image_blocks: ImageBlocks | None = None,
        queries: slice = slice(None),
    ) -> None:
        self.position_ids = position_ids
        self.subtree_ends = subtree_ends
        self.mixing = mixing
        self.image_blocks = image_blocks
        self._queries = queries
        self._plans: dict[int | None, Any] = {}  # by window

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Takes [1, heads, tokens, head size], and returns [1, tokens, heads, head size].

        A head's sink is one more score in each of its softmaxes, with no value.
        """
        kernel: Any = flex_attention if query.is_cuda else blockwise_attention
        if window not in self._plans:
            self._plans[window] = kernel.plan(self.sight(window))
        if not (query.is_cuda or softcap) and sinks is None:
            # It changes no probability, and keeps the scores small enough for half precision.
            key = key - key.detach().mean(dim=2, keepdim=True)
        dtype = compute_dtype(query)
        states = (query.to(dtype), key.to(dtype), value.to(dtype))
        with torch.autocast(query.device.type, enabled=False):
            output, lse = kernel.attend(*states, self._plans[window], scale, softcap, with_lse=sinks is not None)
        if sinks is not None:
            share_of_keys = (lse - sinks).sigmoid()
            output = output * share_of_keys[..., None]
        return output.to(value.dtype)

    def sight(self, window: int | None) -> Sight:
        places = torch.arange(len(self.position_ids), device=self.position_ids.device)
        last_keys = places
        if self.image_blocks and (window or self.image_blocks.in_full_layers):
            last_keys = self.image_blocks.last
        return Sight(
            query_places=places[self._queries],
            last_keys=last_keys[self._queries],
            query_depths=self.position_ids[self._queries],
            key_ends=self.subtree_ends,
            key_depths=self.position_ids,
            window=places.new_full((), window or NO_WINDOW),
        )


def use_attention(model: Any, name: str) -> None:
    """For the text model. An image encoder keeps its own."""
    model.set_attn_implementation(name if model.config.get_text_config() is model.config else {"text_config": name})


def _tree_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    forest = kwargs.get("token_forest")
    if forest is None:  # an ordinary call, such as `generate`
        return AttentionInterface()["sdpa"](module, query, key, value, *args, **kwargs)
    for name in _UNSUPPORTED_ARGUMENTS:
        if kwargs.get(name) is not None:
            raise NotImplementedError(f"its attention takes `{name}`")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    window = kwargs.get("sliding_window")
    return forest.attend(query, key, value, scale, window, kwargs.get("softcap"), kwargs.get("s_aux")), None


def _tree_attention_with_sinks(module: Any, *args: Any, **kwargs: Any) -> Any:
    attend = eager_attention(module) if kwargs.get("token_forest") is None else _tree_attention
    return attend(module, *args, **kwargs)


AttentionInterface.register(TREE_ATTENTION, torch.compiler.disable(_tree_attention))
AttentionMaskInterface.register(TREE_ATTENTION, AttentionMaskInterface()["sdpa"])
AttentionInterface.register(TREE_ATTENTION_WITH_SINKS, torch.compiler.disable(_tree_attention_with_sinks))
AttentionMaskInterface.register(TREE_ATTENTION_WITH_SINKS, AttentionMaskInterface()["eager"])
