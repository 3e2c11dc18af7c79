"""Weights on their way to engines, whichever transport takes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from lightning_rollout.weights.export import Export, Load
from lightning_rollout.weights.filling import Buckets, align, drain
from lightning_rollout.weights.shards import Shard


@dataclass
class Transfer:
    """One pass over a model or its adapter. A transport reads either this rank's `shards` or the gathered `buckets`."""

    load: Load
    shards: Iterator[Shard]
    export: Export
    dtype: torch.dtype
    buffer_bytes: int

    @cached_property
    def buckets(self) -> Buckets:
        export = self.export
        size = align(min(self.buffer_bytes, export.size(self.dtype)))
        buffer = torch.empty(size, dtype=torch.uint8, device=export.device)
        return Buckets(buffer, self.shards, export.layout.group, export.contents(self.dtype))

    def finish_buckets(self) -> None:
        """The other ranks of a split model need this one's shards to the end, whether or not it sends any."""
        if self.export.layout.group is not None:
            drain(self.buckets)


def transfers(
    export: Export, dtype: torch.dtype, buffer_bytes: int, served: bool, send_base: bool
) -> Iterator[Transfer]:
    """Those that bring an engine up to date. See `Export.loads`."""
    for load, shards in export.loads(dtype, served, send_base).items():
        yield Transfer(load, shards, export, dtype, buffer_bytes)
