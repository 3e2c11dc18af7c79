"""Ranks that hold the same micro-batch, and each compute a share of its tokens."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed

from lightning_rollout.records import Chunking


def group_of(chunking: Chunking | None) -> Any:
    """None for a rank that works alone. All ranks make the first call for a size together."""
    if chunking is None or chunking.ranks == 1:
        return None
    return _neighbours(distributed.group.WORLD, chunking.ranks)


@cache
def _neighbours(world: object, size: int) -> Any:
    """`world` is only part of the cache's key, so that a new process group gets new groups."""
    return distributed.new_subgroups(size)[0]


def share_of(count: int, group: Any) -> slice:
    """This rank's. All shares are equally long, so the last ones may overlap."""
    if group is None:
        return slice(0, count)
    size = -(-count // group.size())
    start = min(group.rank() * size, count - size)
    return slice(start, start + size)


def gather_shares(share: Tensor, dim: int, count: int, group: Any) -> Tensor:
    """All `count` tokens, from each rank's share along `dim`. A share's gradient is the sum of all ranks' for it."""
    if group is None:
        return share
    shares = _AllGather.apply(share.movedim(dim, 0).contiguous(), group)
    size = share.shape[dim]
    before_the_last = count // size * size
    if len(shares) > count:  # the last share ends with the tokens that the whole shares lack
        shares = torch.cat([shares[:before_the_last], shares[len(shares) - (count - before_the_last) :]])
    whole: Tensor = shares.movedim(0, dim)
    return whole


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, group: Any) -> Tensor:
        ctx.group = group
        shares = share.new_empty(group.size() * len(share), *share.shape[1:])
        distributed.all_gather(list(shares.chunk(group.size())), share, group)
        return shares

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor, None]:
        parts = list(gradients[0].contiguous().chunk(ctx.group.size()))
        own = torch.empty_like(parts[0])
        distributed.reduce_scatter(own, parts, group=ctx.group)
        return own, None
