"""What images change in token trees: rotary positions in several dimensions, and sight within an image.

Both are worked out on the host, so a pass does not wait for the GPU.
"""

import inspect
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_rollout.policy.sight import ImageBlocks
from lightning_rollout.records import MicroBatch

_MARK = "image_layout"


class BothWays(Enum):
    """The layers in which an image's tokens also see its later ones."""

    NOWHERE = auto()
    WITH_A_WINDOW = auto()
    EVERYWHERE = auto()


class ImageLayout(NamedTuple):
    token_id: int
    both_ways: BothWays = BothWays.NOWHERE


def layout_of(model: Any) -> ImageLayout | None:
    """None unless the probe has admitted images to the model's trees."""
    return vars(model).get(_MARK)


def set_layout(model: Any, layout: ImageLayout | None) -> None:
    vars(model)[_MARK] = layout


def image_blocks(layout: ImageLayout, microbatch: MicroBatch) -> ImageBlocks | None:
    if layout.both_ways is BothWays.NOWHERE:
        return None
    is_image = microbatch.ids_on_host() == layout.token_id
    goes_on = is_image[:-1] & is_image[1:] & (np.diff(microbatch.depths_on_host()) == 1)
    ends = np.flatnonzero(~np.append(goes_on, False))
    last = ends[np.searchsorted(ends, np.arange(len(is_image)))]
    moved = torch.from_numpy(last).to(microbatch.input_ids.device, non_blocking=True)
    return ImageBlocks(moved, in_full_layers=layout.both_ways is BothWays.EVERYWHERE)


def rotary_positions(model: Any, layout: ImageLayout, microbatch: MicroBatch) -> Tensor:
    """For the model's `position_ids`: [1, tokens], or [dimensions, 1, tokens] if it places an image's tokens in a grid.

    A tree's images all lie before its first branch. So the model itself places the first path, and every other token
    is text whose position is its depth, shifted as in generation.
    """
    place = getattr(model.base_model, "get_rope_index", None)
    if place is None:
        return microbatch.position_ids[None]
    ids = torch.from_numpy(microbatch.ids_on_host())
    depths = microbatch.depths_on_host()
    trees = [tree for tree in _trees(depths) if (ids[tree.start : tree.branch] == layout.token_id).any()]
    rows = [ids[tree.start : tree.branch] for tree in trees]
    padded = pad_sequence(rows, batch_first=True)
    arguments = vision_arguments(microbatch.vision, padded)
    arguments |= {"input_ids": padded, "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), True)}
    taken = inspect.signature(place).parameters
    in_rows, shifts = place(**{name: value for name, value in arguments.items() if name in taken})

    positions = torch.from_numpy(depths).repeat(len(in_rows), 1).to(in_rows.dtype)
    for row, tree in enumerate(trees):
        positions[:, tree.start : tree.branch] = in_rows[:, row, : tree.branch - tree.start]
        positions[:, tree.branch : tree.end] += shifts[row]
    return positions[:, None].to(microbatch.input_ids.device, non_blocking=True)


def vision_arguments(vision: dict[str, Any], input_ids: Tensor) -> dict[str, Tensor]:
    return {
        name: (input_ids == value).long() if isinstance(value, int) else value.to(input_ids.device, non_blocking=True)
        for name, value in vision.items()
    }


class _Tree(NamedTuple):
    start: int
    branch: int  # where its first path ends
    end: int


def _trees(depths: np.ndarray) -> list[_Tree]:
    starts = np.flatnonzero(depths == 0)
    path_ends = np.append(np.flatnonzero(np.diff(depths) != 1) + 1, len(depths))
    branches = path_ends[np.searchsorted(path_ends, starts, side="right")]
    return [_Tree(*map(int, places)) for places in zip(starts, branches, [*starts[1:], len(depths)], strict=True)]
