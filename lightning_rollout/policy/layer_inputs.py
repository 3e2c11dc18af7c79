"""What a model's layers are given beside earlier layers' output. Unlike an output, that is free of rounding."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rollout.policy.layers import decoder_layers
from lightning_rollout.policy.logprobs import padded_inputs
from lightning_rollout.policy.sight import ImageBlocks
from lightning_rollout.records import MicroBatch
from lightning_rollout.weights.export import unwrap

# A rotary table's last bit depends on its size. One step in position changes it by far more.
_ROTARY_ROUNDING = 0.01


class Comparison(NamedTuple):
    what: str
    actual: Tensor
    expected: Tensor
    tolerance: float = 0.0


@dataclass
class LayerInputs:
    hidden: Tensor
    positions: list[Tensor]
    masks: list[Tensor]
    others: list[Tensor]  # all but `hidden`
    attended_before: int  # calls of attention in the earlier layers
    has_trees: bool


@contextmanager
def recording(model: nn.Module, windows: Sequence[int | None] = ()) -> Iterator[list[LayerInputs]]:
    """Of the text model's layers, in the order of their calls. `windows` grows by one with each call of attention."""
    calls: list[LayerInputs] = []

    def note(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = [*arguments, *keywords.values()]
        tables = [one for value in given if isinstance(value, tuple) for one in value]
        tables.append(keywords.get("position_embeddings"))
        positions = _tensors(tables) or _tensors([keywords.get("position_ids")])
        masks = [one for one in _tensors(given[1:]) if one.ndim == 4]
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        others = [one for one in _tensors(given + tables) if one is not hidden]
        calls.append(LayerInputs(hidden.clone(), positions, masks, others, len(windows), "token_forest" in keywords))

    # A graph that was traced with the hooks would be used again.
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for layer in decoder_layers(unwrap(model).get_decoder()).values():
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        yield calls


def comparisons(
    microbatch: MicroBatch,
    as_rows: list[LayerInputs],
    as_trees: list[LayerInputs],
    windows: list[int | None],
    blocks: ImageBlocks | None,
) -> Iterator[Comparison]:
    """Between what the model gives its layers for padded rows under eager attention, and what trees give them."""
    places = torch.arange(len(microbatch.input_ids), device=microbatch.input_ids.device)
    arguments = padded_inputs(replace(microbatch, input_ids=places, vision={})).arguments
    rows = arguments["input_ids"]
    is_real = arguments["attention_mask"].bool()[..., None]

    def by_token(what: str, in_trees: Tensor, in_rows: Tensor, tolerance: float = 0.0) -> Comparison:
        actual = _per_token(in_trees, 1, len(places))[0][rows]
        return Comparison(what, actual * is_real, _per_token(in_rows, *rows.shape) * is_real, tolerance)

    yield by_token("embeddings", as_trees[0].hidden, as_rows[0].hidden)
    ends = [tree.attended_before for tree in as_trees[1:]] + [len(windows)]
    for padded, tree, end in zip(as_rows, as_trees, ends, strict=True):
        for in_rows, in_trees in zip(padded.positions, tree.positions, strict=True):
            yield by_token("positions", in_trees, in_rows, _ROTARY_ROUNDING)
        for window in windows[tree.attended_before : end]:
            mask = padded.masks[0][:, 0, :, : rows.shape[1]]
            visible = mask if mask.dtype == torch.bool else mask == 0
            yield Comparison("mask", (_visible(rows, window, blocks) & is_real).float(), (visible & is_real).float())


def _visible(rows: Tensor, window: int | None, blocks: ImageBlocks | None) -> Tensor:
    """[rows, queries, keys] as tree attention has it. `rows` holds each token's place in the trees."""
    depths = torch.arange(rows.shape[1], device=rows.device)
    distances = depths[:, None] - depths
    is_near = distances < (window or len(depths))
    causal = (distances >= 0) & is_near
    if blocks is None or not (window or blocks.in_full_layers):
        return causal
    images = blocks.last[rows]
    same_image = (images[:, :, None] == images[:, None]) & (rows >= 0)[:, None]
    return causal | (same_image & is_near)


def _tensors(values: list[Any]) -> list[Tensor]:
    return [one for one in values if torch.is_tensor(one)]


def _per_token(values: Tensor, rows: int, length: int) -> Tensor:
    """As [rows, length, features], from any layout that has the rows just before the tokens, or leaves them out."""
    if values.is_complex():
        values = torch.view_as_real(values)
    if values.shape[0] == length and values.shape[1:2] != (length,):
        values = values[None]
    tokens = values.shape.index(length, 1)
    return values.movedim((tokens - 1, tokens), (0, 1)).float().unsqueeze(-1).flatten(2).expand(rows, -1, -1)
