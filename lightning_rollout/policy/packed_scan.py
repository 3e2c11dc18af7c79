"""Scans that take rows of any lengths end to end, as `fla`'s kernels do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rollout.policy.segments import SCAN_CHUNK


def row_arguments(lengths: list[int], device: torch.device) -> dict[str, Tensor]:
    """Where the rows and their chunks lie. `fla` would wait for the GPU if it had to work out the chunks."""
    offsets = torch.from_numpy(np.cumsum([0, *lengths]))
    chunks = [(row, chunk) for row, length in enumerate(lengths) for chunk in range(-(-length // SCAN_CHUNK))]
    return {
        "cu_seqlens": offsets.to(device, non_blocking=True),
        "cu_seqlens_cpu": offsets,
        "chunk_indices": torch.tensor(chunks).to(device, non_blocking=True),
    }


class PackedScan(NamedTuple):
    """`packed` is a scan that takes tensors of [1, tokens, ...], and `row_arguments` as keywords."""

    packed: Callable[..., tuple[Tensor, Tensor]]

    def __call__(self, rows: list[Tensor], states: Tensor | None) -> tuple[Tensor, Tensor]:
        count, length = rows[0].shape[:2]
        tensors = [one.flatten(0, 1)[None] for one in rows]
        output, final = self.packed(tensors, states, **row_arguments([length] * count, rows[0].device))
        return output[0].unflatten(0, (count, length)), final


_keeps_rows_apart: dict[tuple[Any, str], bool] = {}


def packed_if_possible(kernel: Any, scan: Callable[..., tuple[Tensor, Tensor]], like: list[Tensor]) -> Any:
    """`scan` calls `kernel`, for which Transformers may have put a fallback that refuses `cu_seqlens` or drops it."""
    key = (kernel, like[0].device.type)
    if key not in _keeps_rows_apart:
        try:
            # A layer that is recomputed must save the same tensors as it did the first time.
            with torch.no_grad():
                _, states = PackedScan(scan)([one.new_zeros(2, 1, *one.shape[2:]) for one in like], None)
            _keeps_rows_apart[key] = len(states) == 2
        except ValueError:
            _keeps_rows_apart[key] = False
    return PackedScan(scan) if _keeps_rows_apart[key] else scan
