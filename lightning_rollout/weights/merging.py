"""Adds LoRA adapters to the part of a weight that this rank holds.

Always into a temporary: merging in place and unmerging would let rounding errors pile up in the base.
"""

from functools import cache

import torch
from torch import Tensor, distributed

from lightning_rollout.patches.peft import Lora
from lightning_rollout.weights.shards import Layout, Shard

_PERIOD = 65_521  # a prime, so that no two rows near each other get the same thresholds
_DROPPED_BY_BF16 = 1 << 16


def merged(base: Shard, loras: list[Lora], layout: Layout, device: torch.device) -> Shard:
    """Where the model is split, all ranks must call it together."""
    first, *others = loras
    values = base.values.to(device)
    is_whole = base.start == 0 and len(values) == base.shape.numel()
    # Where the trainer rounds the sum itself, rounding it alike gives the same policy.
    dithers = base.dtype == torch.bfloat16 and not first.is_summed_first
    if dithers:
        values = values.to(base.dtype)  # as the trainer computes with them
    elif is_whole and not others and first.magnitude is None and values.dtype == base.dtype:
        # One product in the type that is sent, which sums in fp32 and rounds once.
        left, right = _factors(first, layout, device)
        stack = values.view(first.matrices, *base.shape[-2:])
        return base._replace(values=torch.baddbmm(stack, left.to(base.dtype), right.to(base.dtype)).flatten())
    width = base.shape[-1]
    rows = range(base.start // width, -(-(base.start + len(values)) // width))  # that this rank holds any part of
    padded = torch.zeros(len(rows), width, device=device)
    own = slice(base.start % width, base.start % width + len(values))
    padded.view(-1)[own] = values
    for lora in loras:
        _add_product(padded, rows, *_factors(lora, layout, device))
        if lora.magnitude is not None:
            padded.view(-1)[: own.start] = 0  # these count on the ranks that hold them
            padded.view(-1)[own.stop :] = 0
            _rescale(padded, rows, layout.gather(lora.magnitude, device), lora.transposed, layout)
    if dithers:
        _round_without_bias(padded.view(-1)[own], base.start)
    return base._replace(values=padded.view(-1)[own])


def _round_without_bias(values: Tensor, start: int) -> None:
    """In place, from fp32 to numbers that bf16 has. Rounding to the nearest would drop most of a young adapter.

    Each place in a weight rounds up beyond a fixed threshold of its own, so the result is the same on any ranks.
    """
    bits = values.view(torch.int32)
    thresholds = _thresholds(values.device)[start % _PERIOD :][:_PERIOD]
    in_whole_periods = len(bits) - len(bits) % _PERIOD
    bits[:in_whole_periods].view(-1, _PERIOD).add_(thresholds)
    bits[in_whole_periods:].add_(thresholds[: len(bits) % _PERIOD])
    bits.bitwise_and_(-_DROPPED_BY_BF16)


@cache
def _thresholds(device: torch.device) -> Tensor:
    """Two periods, so that one can begin anywhere."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(_DROPPED_BY_BF16, (_PERIOD,), generator=generator, dtype=torch.int32).repeat(2).to(device)


def _factors(lora: Lora, layout: Layout, device: torch.device) -> tuple[Tensor, Tensor]:
    left, right = lora.factors(layout.gather(lora.down, device), layout.gather(lora.up, device))
    return left * lora.scaling, right


def _add_product(held: Tensor, rows: range, left: Tensor, right: Tensor) -> None:
    """`rows` counts through the whole stack of matrices."""
    if not len(rows):
        return
    height = left.shape[1]
    for matrix in range(rows.start // height, -(-rows.stop // height)):
        top = matrix * height
        first = max(rows.start, top)
        last = min(rows.stop, top + height)
        held[first - rows.start : last - rows.start].addmm_(left[matrix, first - top : last - top], right[matrix])


def _rescale(held: Tensor, rows: range, magnitude: Tensor, transposed: bool, layout: Layout) -> None:
    """DoRA gives each output's vector a length of its own."""
    outputs = slice(None) if transposed else slice(rows.start, rows.stop)
    inputs = 0 if transposed else 1
    squares = torch.zeros_like(magnitude)
    squares[outputs] = torch.linalg.vector_norm(held, dim=inputs).square()
    if layout.group is not None:
        distributed.all_reduce(squares, group=layout.group)
    held *= (magnitude / squares.sqrt())[outputs].unsqueeze(inputs)
