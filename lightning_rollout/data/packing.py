"""Packs completions into micro-batches of token trees, in which a shared prefix stands once.

Sorted sequences are the paths of a trie in depth-first order, so each one adds only what follows the prefix that it
shares with the one before.
"""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from lightning_rollout.records import NO_ENGINE, Completion, MicroBatch, Sampling


class Sample(NamedTuple):
    completion: Completion
    advantage: float
    weight: float = 1.0  # of each of its tokens in the loss
    reward: float = 0.0
    number: int = -1


class _Path(NamedTuple):
    tokens: np.ndarray
    shared: int  # leading tokens in common with the path before
    sample: Sample


def pack(
    samples: Iterable[Sample], sampling: Sampling, loss_weight: float, max_tokens: int, padded: bool = False
) -> list[MicroBatch]:
    """A sequence longer than `max_tokens` gets a micro-batch to itself.

    `padded` counts tokens for a model that will unroll the trees into padded rows.
    """
    forests: list[list[_Path]] = []
    previous, size, longest = np.empty(0, np.int64), 0, 0
    for inputs, sample in sorted(
        ((_inputs(sample.completion), sample) for sample in samples), key=lambda pair: pair[0]
    ):
        tokens = np.asarray(inputs)
        shared, longest = _common_prefix(previous, tokens), max(longest, len(tokens))
        if forests:
            size = (len(forests[-1]) + 1) * longest if padded else size + len(tokens) - shared
        if not forests or size > max_tokens:
            forests.append([])
            shared, size, longest = 0, len(tokens), len(tokens)
        forests[-1].append(_Path(tokens, shared, sample))
        previous = tokens
    return [_build(paths, sampling, loss_weight) for paths in forests]


def filler(sampling: Sampling) -> MicroBatch:
    """Adds no gradient, and lets a rank with little work run as many passes as the others."""
    return pack(
        [Sample(Completion([0], [0], [0.0], "length", 0, engine=NO_ENGINE), 0.0)],
        sampling,
        loss_weight=0.0,
        max_tokens=1,
    )[0]


def _inputs(completion: Completion) -> "array[int]":
    """The last sampled token predicts nothing, so it never goes through the model."""
    return array("q", completion.prompt_ids) + array("q", completion.token_ids[:-1])


def _common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length


def _build(paths: list[_Path], sampling: Sampling, loss_weight: float) -> MicroBatch:
    total = sum(len(path.tokens) - path.shared for path in paths)
    input_ids, position_ids, subtree_ends = (np.empty(total, np.int64) for _ in range(3))
    ancestors, end, sources = np.empty(0, np.int64), 0, []
    for tokens, shared, (completion, *_) in paths:
        added = np.arange(end, end + len(tokens) - shared)
        end += len(added)
        input_ids[added], position_ids[added] = tokens[shared:], np.arange(shared, len(tokens))
        ancestors = np.concatenate([ancestors[:shared], added])
        subtree_ends[ancestors] = end
        sources.append(ancestors[len(completion.prompt_ids) - 1 :])
    completions = [path.sample.completion for path in paths]
    lengths = torch.tensor([len(source) for source in sources])
    sample_index = torch.repeat_interleave(lengths)
    advantages, weights, final_rewards = torch.tensor([path.sample[1:4] for path in paths], dtype=torch.float32).T
    return MicroBatch(
        input_ids=torch.from_numpy(input_ids),
        position_ids=torch.from_numpy(position_ids),
        subtree_ends=torch.from_numpy(subtree_ends),
        source_index=torch.from_numpy(np.concatenate(sources)),
        target_ids=torch.from_numpy(np.concatenate([completion.token_ids for completion in completions])),
        sample_index=sample_index,
        sample_ids=torch.tensor([path.sample.number for path in paths]),
        engine_index=torch.tensor([completion.engine for completion in completions])[sample_index],
        sampling_logprobs=torch.from_numpy(np.concatenate([completion.logprobs for completion in completions])).float(),
        rewards=torch.zeros(len(sample_index), dtype=torch.float32).index_copy(0, lengths.cumsum(0) - 1, final_rewards),
        advantages=advantages[sample_index],
        loss_weights=(weights * loss_weight)[sample_index],
        sampling=sampling,
        routed_experts=_routing(paths),
    )


def _routing(paths: list[_Path]) -> torch.Tensor | None:
    """A shared token follows the first completion that has it."""
    recorded = [(path.sample.completion.routed_experts, path.shared) for path in paths]
    added = [experts[shared:] for experts, shared in recorded if experts is not None]
    return torch.from_numpy(np.concatenate(added, dtype=np.int16)) if len(added) == len(paths) else None
