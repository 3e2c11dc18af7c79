"""Attention over a forest of token trees, as a Transformers attention implementation.

Blocks of queries visit only the keys that some of them can see, so the cost follows the trees and not the square
of the pack. A GPU does this in one FlexAttention kernel. On a CPU that has no backward pass, and plain
products for each block are over twice as fast as SDPA in bf16.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from lightning_rollout.patches.transformers import eager_attention
from lightning_rollout.policy.compiling import compiled
from lightning_rollout.policy.head import compute_dtype
from lightning_rollout.policy.mixers import TreeMixing

TREE_ATTENTION = "rollout_tree"
# The same on trees. Ordinary calls get the model's own eager attention, since SDPA leaves out sinks.
TREE_ATTENTION_WITH_SINKS = "rollout_tree_with_sinks"
BLOCK = 128
_KEYS_TO_KEEP = 512
_NO_WINDOW = 2**31 - 1
_UNSUPPORTED_ARGUMENTS = ("position_bias", "alibi")


class TokenForest:
    """Who sees whom in one micro-batch. Masks are built once and shared by all layers."""

    def __init__(self, position_ids: Tensor, subtree_ends: Tensor, mixing: TreeMixing | None = None) -> None:
        self.position_ids = position_ids
        self.subtree_ends = subtree_ends
        self.mixing = mixing  # for convolutions and scans
        self._plans: dict[tuple[str, int], Any] = {}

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
        attend = self.attend_flex if query.is_cuda else self.attend_blockwise
        return attend(query, key, value, scale, window or _NO_WINDOW, softcap, sinks)

    def attend_blockwise(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        dtype = compute_dtype(query)
        visible, masks = self._plan(self._dense_blocks, window)
        if not softcap and sinks is None:
            # It changes no probability, and keeps the scores small enough for half precision.
            key = key - key.detach().mean(dim=2, keepdim=True)
        # One gather for all blocks keeps the backward pass to a single scatter.
        sizes = [mask.shape[1] for mask in masks]
        keys = key[0].to(dtype).index_select(1, visible).split(sizes, dim=1)
        values = value[0].to(dtype).index_select(1, visible).split(sizes, dim=1)
        queries = (query[0] * scale).to(dtype).unflatten(0, (key.shape[1], -1)).split(BLOCK, dim=2)
        outputs = []
        for *block, mask in zip(queries, keys, values, masks, strict=True):
            # Keeping every block's probabilities would take memory by the square of the length.
            recompute = mask.shape[1] > _KEYS_TO_KEEP and torch.is_grad_enabled()
            attend: Any = partial(checkpoint, _attend, use_reentrant=False) if recompute else _attend
            outputs.append(attend(*block, mask, softcap, sinks))
        return torch.cat(outputs)[None].to(value.dtype)

    def attend_flex(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        dtype = compute_dtype(query)
        length = query.shape[2]
        block_mask = self._plan(self._block_mask, window)
        padding = (0, 0, 0, block_mask.seq_lengths[0] - length)
        padded = [pad(states.to(dtype), padding).contiguous() for states in (query, key, value)]
        # Without `fullgraph`, a failed compilation would fall back in silence to a tokens x tokens score matrix.
        attend = compiled(flex_attention, fullgraph=True)
        with torch.autocast(query.device.type, enabled=False):
            attend = partial(attend, *padded, _capped_scores(softcap), block_mask, scale, enable_gqa=True)
            if sinks is None:
                output = attend()
            else:
                output, extras = attend(return_aux=AuxRequest(lse=True))
                share_of_keys = (extras.lse - sinks[:, None]).sigmoid()
                output = (output * share_of_keys[..., None]).to(dtype)
        return output[:, :, :length].transpose(1, 2).contiguous()

    def _plan(self, build: Callable[[int], Any], window: int) -> Any:
        key = (build.__name__, window)
        if key not in self._plans:
            self._plans[key] = build(window)
        return self._plans[key]

    def _dense_blocks(self, window: int) -> tuple[Tensor, list[Tensor]]:
        sees = _visibility(self.position_ids, self.subtree_ends, window)
        visible = []
        masks = []
        for queries in torch.arange(len(self.position_ids), device=self.position_ids.device).split(BLOCK):
            keys = (self.subtree_ends[: queries[-1] + 1] > queries[0]).nonzero()[:, 0]
            allowed = sees(None, None, queries[:, None], keys)
            used = allowed.any(dim=0)
            visible.append(keys[used])
            masks.append(torch.where(allowed[:, used], 0.0, -torch.inf).bfloat16())
        return torch.cat(visible), masks

    def _block_mask(self, window: int) -> BlockMask:
        """Built from each block's extremes, so that nothing of the size tokens x tokens is ever made."""
        length = len(self.position_ids)
        device = self.position_ids.device
        blocks = max(2, math.ceil(length / BLOCK))  # a single block would be compiled as a case of its own
        # Each padding token is a tree of its own.
        ends = torch.cat([self.subtree_ends, torch.arange(length, blocks * BLOCK, device=device) + 1])
        positions = pad(self.position_ids, (0, blocks * BLOCK - length))
        first_end, last_end = ends.view(blocks, BLOCK).aminmax(dim=1)
        shallowest, deepest = positions.view(blocks, BLOCK).aminmax(dim=1)
        keys = torch.arange(blocks, device=device)
        queries = keys[:, None]
        some = (keys <= queries) & (last_end > queries * BLOCK) & (shallowest[:, None] - deepest < window)
        full = (keys < queries) & (first_end >= (queries + 1) * BLOCK) & (deepest[:, None] - shallowest < window)
        return BlockMask.from_kv_blocks(
            *_listed(some & ~full),
            *_listed(full),
            BLOCK_SIZE=BLOCK,
            mask_mod=_visibility(positions, ends, ends.new_full((), window)),
        )


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """The queries are [key heads, queries for each, tokens, head size]. Returns [tokens, heads, head size]."""
    scores = (query.flatten(1, 2) @ key.mT).unflatten(1, query.shape[1:3])
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.add(mask.to(scores.dtype))
    if sinks is None:
        weights = scores.softmax(dim=-1)
    else:
        column = sinks.to(scores.dtype).view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
        weights = torch.cat([scores, column], dim=-1).softmax(dim=-1)[..., :-1]
    output = weights.flatten(1, 2) @ value
    return output.view(-1, query.shape[2], value.shape[-1]).transpose(0, 1)


def _visibility(positions: Tensor, ends: Tensor, window: int | Tensor) -> Callable[..., Tensor]:
    def sees(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[query] - positions[key] < window)

    return sees


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many key blocks are chosen, and their numbers first in its row."""
    chosen = chosen[None, None].int()
    return chosen.sum(dim=-1, dtype=torch.int32), chosen.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _capped_scores(softcap: float | None) -> Callable[..., Tensor] | None:
    if not softcap:
        return None
    return lambda score, batch, head, query, key: (score / softcap).tanh() * softcap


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
