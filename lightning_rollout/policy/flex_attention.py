"""Attention over token trees on a GPU: one FlexAttention kernel, which skips the blocks that nobody sees."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from lightning_rollout.policy.compiling import compiled
from lightning_rollout.policy.sight import BLOCK, Sight


def plan(sight: Sight) -> BlockMask:
    queries = _in_blocks(sight.query_places)
    keys = _in_blocks(sight.key_ends)
    # The padding repeats the last query, and has keys that no query sees.
    repeated = queries.flatten().clamp(max=len(sight.query_places) - 1)
    padding = (0, keys.numel() - len(sight.key_ends))
    padded = Sight(
        query_places=sight.query_places[repeated],
        last_keys=sight.last_keys[repeated],
        query_depths=sight.query_depths[repeated],
        key_ends=pad(sight.key_ends, padding),
        key_depths=pad(sight.key_depths, padding),
        window=sight.window,
    )
    some, every = padded.between(queries, keys)
    return BlockMask.from_kv_blocks(
        *_listed(some & ~every),
        *_listed(every),
        BLOCK_SIZE=BLOCK,
        mask_mod=lambda batch, head, query, key: padded.sees(query, key),
    )


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float, softcap: float | None, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Takes [1, heads, tokens, head size]. Returns [1, tokens, heads, head size], and [1, tokens, heads]."""
    length = query.shape[2]
    queries, keys = mask.seq_lengths
    padded = (_padded(query, queries), _padded(key, keys), _padded(value, keys))
    # Without `fullgraph`, a failed compilation would fall back in silence to a tokens x tokens score matrix.
    kernel = compiled(flex_attention, fullgraph=True)
    arguments = (*padded, _capped_scores(softcap), mask, scale)
    lse = None
    if with_lse:
        output, extras = kernel(*arguments, enable_gqa=True, return_aux=AuxRequest(lse=True))
        lse = extras.lse[:, :, :length].transpose(1, 2)
    else:
        output = kernel(*arguments, enable_gqa=True)
    return output[:, :, :length].transpose(1, 2).contiguous(), lse


def _in_blocks(tokens: Tensor) -> Tensor:
    blocks = max(2, math.ceil(len(tokens) / BLOCK))  # a single block would be compiled as a case of its own
    return torch.arange(blocks * BLOCK, device=tokens.device).view(blocks, BLOCK)


def _padded(states: Tensor, length: int) -> Tensor:
    return pad(states, (0, 0, 0, length - states.shape[2])).contiguous()


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many key blocks are chosen, and their numbers first in its row."""
    chosen = chosen[None, None].int()
    return chosen.sum(dim=-1, dtype=torch.int32), chosen.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _capped_scores(softcap: float | None) -> Callable[..., Tensor] | None:
    if not softcap:
        return None
    return lambda score, batch, head, query, key: (score / softcap).tanh() * softcap
