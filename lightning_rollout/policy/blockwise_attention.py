"""Attention over token trees on a CPU: plain products between each block of queries and the keys that it sees.

FlexAttention has no backward pass there, and in bf16 these products are over twice as fast as SDPA.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rollout.policy.sight import BLOCK, Sight

# Keeping every block's probabilities for the backward pass would take memory by the square of the length.
_KEYS_TO_KEEP = 512


class Block(NamedTuple):
    queries: slice
    runs: list[slice]  # of keys: first those that all its queries see
    mask: Tensor  # [queries, the other keys], to be added to their scores

    def gather(self, states: Tensor) -> Tensor:
        if len(self.runs) == 1:
            return states[:, self.runs[0]]
        return torch.cat([states[:, run] for run in self.runs], dim=1)

    def scatter(self, gradient: Tensor, total: Tensor) -> None:
        parts = gradient.split([run.stop - run.start for run in self.runs], dim=1)
        for run, part in zip(self.runs, parts, strict=True):
            total[:, run] += part


def plan(sight: Sight) -> list[Block]:
    blocks = []
    keys = torch.arange(len(sight.key_ends))
    for queries in torch.arange(len(sight.query_places)).split(BLOCK):
        some, every = sight.between(queries[None], keys[:, None])
        masked = keys[some[0] & ~every[0]]
        mask = torch.where(sight.sees(queries[:, None], masked), 0.0, -torch.inf).bfloat16()
        first = int(queries[0])
        blocks.append(Block(slice(first, first + len(queries)), _runs(torch.cat([keys[every[0]], masked])), mask))
    return blocks


def _runs(keys: Tensor) -> list[slice]:
    numbers = keys.numpy()
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs]


def attend(
    query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float, softcap: float | None, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Takes [1, heads, tokens, head size]. Returns [1, tokens, heads, head size], and [1, tokens, heads]."""
    grouped = (query[0] * scale).unflatten(0, (key.shape[1], -1))
    output, lse = _Attention.apply(grouped, key[0].contiguous(), value[0].contiguous(), blocks, softcap, with_lse)
    return output.flatten(1, 2)[None], lse.flatten(1, 2)[None] if with_lse else None


def _scores(queries: Tensor, keys: Tensor, block: Block, softcap: float | None) -> Tensor:
    scores = queries @ keys.mT
    if softcap:
        scores.div_(softcap).tanh_().mul_(softcap)
    rows, columns = block.mask.shape
    scores.unflatten(1, (-1, rows))[..., scores.shape[-1] - columns :] += block.mask
    return scores


class _Attention(torch.autograd.Function):
    """Queries are [key heads, queries for each, tokens, head size]. The output has the tokens first."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], softcap: float | None, with_lse: bool
    ) -> tuple[Tensor, Tensor]:
        key_heads, group, tokens, _ = query.shape
        output = query.new_empty(tokens, key_heads, group, value.shape[-1])
        lse = query.new_zeros(tokens, key_heads, group, dtype=torch.float32)
        kept = []
        for block in blocks:
            scores = _scores(query[:, :, block.queries].flatten(1, 2), block.gather(key), block, softcap)
            weights = scores.softmax(dim=-1)
            output[block.queries] = _by_token(weights @ block.gather(value), group)
            if with_lse:  # the largest score gave the largest weight
                largest = scores.amax(dim=-1).float() - weights.amax(dim=-1).float().log()
                lse[block.queries] = _by_token(largest, group)
            is_kept = any(ctx.needs_input_grad) and weights.shape[-1] <= _KEYS_TO_KEEP
            kept.append(weights if is_kept else None)
        ctx.save_for_backward(query, key, value, output, *kept)
        ctx.blocks = blocks
        ctx.softcap = softcap
        return output, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        query, key, value, output, *kept = ctx.saved_tensors
        of_output, of_lse = gradients
        group = query.shape[1]
        # What a softmax's backward pass subtracts from the gradient of each of its weights.
        offsets = ((of_output.float() * output).sum(dim=-1) - of_lse).to(query.dtype)
        of_query = torch.empty_like(query)
        of_key = torch.zeros_like(key, dtype=torch.float32)
        of_value = torch.zeros_like(value, dtype=torch.float32)
        with torch.autocast(query.device.type, enabled=False):
            for block, weights in zip(ctx.blocks, kept, strict=True):
                queries = query[:, :, block.queries].flatten(1, 2)
                keys = block.gather(key)
                if weights is None:
                    weights = _scores(queries, keys, block, ctx.softcap).softmax(dim=-1)
                upstream = _by_head(of_output[block.queries])
                block.scatter(weights.mT @ upstream, of_value)
                of_scores = upstream @ block.gather(value).mT
                of_scores.sub_(_by_head(offsets[block.queries])[..., None]).mul_(weights)
                if ctx.softcap:
                    of_scores.mul_(1 - (queries @ keys.mT / ctx.softcap).tanh().square())
                of_query[:, :, block.queries] = (of_scores @ keys).unflatten(1, (group, -1))
                block.scatter(of_scores.mT @ queries, of_key)
        return of_query, of_key, of_value, None, None, None


def _by_token(values: Tensor, group: int) -> Tensor:
    """From [key heads, group x tokens, ...] to [tokens, key heads, group, ...]."""
    return values.unflatten(1, (group, -1)).movedim(2, 0)


def _by_head(values: Tensor) -> Tensor:
    return values.movedim(0, 2).flatten(1, 2)
