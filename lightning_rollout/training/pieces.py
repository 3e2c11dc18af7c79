"""Carries values for each token between micro-batches, where models compute them, and episodes, where credit does."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_rollout.algorithms.credit import Trace
from lightning_rollout.records import MicroBatch


class Piece(NamedTuple):
    """The sampled tokens of an episode that one sample holds. A micro-batch's `sample_ids` index a list of these."""

    trace: Trace
    tokens: slice


def copy_to_traces(microbatches: list[MicroBatch], pieces: list[Piece]) -> None:
    """Gives each trace its own tokens' part of what the models computed."""
    for microbatch in microbatches:
        for field in ("old_logprobs", "ref_logprobs", "values"):
            values = getattr(microbatch, field)
            if values is None:
                continue
            for (trace, tokens), part in _by_piece(values, microbatch, pieces):
                if field not in trace.tokens:
                    trace.tokens[field] = part.new_zeros(trace.episode.num_tokens)
                trace.tokens[field][tokens] = part


def credit_fields(microbatch: MicroBatch) -> list[str]:
    return ["rewards", "advantages"] if microbatch.values is None else ["rewards", "advantages", "returns"]


def copy_from_traces(microbatches: list[MicroBatch], pieces: list[Piece]) -> None:
    """Gives each micro-batch its tokens' credit. Those that are not trained on get zeros."""
    for microbatch in microbatches:
        for field in credit_fields(microbatch):
            values = torch.zeros_like(microbatch.advantages)
            for (trace, tokens), part in _by_piece(values, microbatch, pieces):
                if field in trace.tokens:
                    part.copy_(trace.tokens[field][tokens])
            setattr(microbatch, field, values)


def _by_piece(values: Tensor, microbatch: MicroBatch, pieces: list[Piece]) -> Iterator[tuple[Piece, Tensor]]:
    """Views of `values`, without those of probes and fillers."""
    lengths = microbatch.sample_index.bincount().tolist()
    for number, part in zip(microbatch.sample_ids.tolist(), values.split(lengths), strict=True):
        if number >= 0:
            yield pieces[number], part
