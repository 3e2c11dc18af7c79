"""Packs completions into micro-batches of token trees, in which a shared prefix stands once.

Sorted sequences are the paths of a trie in depth-first order, so each one adds only what follows the prefix that it
shares with the one before.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from lightning_rollout.records import NO_ENGINE, Completion, MicroBatch, Sampling


class Sample(NamedTuple):
    """Calls that stay in one micro-batch, and count there as one sequence."""

    turns: Sequence[Completion]
    advantage: float
    weight: float = 1.0  # of each of its tokens in the loss
    reward: float = 0.0
    number: int = -1


@dataclass(eq=False, slots=True)
class _Path:
    turn: Completion
    tokens: np.ndarray
    key: tuple[int, "array[int]"]  # sorts by images first, since equal tokens may stand for different ones
    sources: np.ndarray | None = None

    @classmethod
    def of(cls, turn: Completion) -> "_Path":
        # The last sampled token predicts nothing, so it never goes through the model.
        inputs = array("i", turn.prompt_ids) + array("i", turn.token_ids[:-1])
        return cls(turn, np.asarray(inputs), (turn.images.digest if turn.images else 0, inputs))

    def shares(self, other: "_Path | None", padded: bool) -> int:
        """Images are shared all together or not at all, and never in padded rows, each of which needs its own."""
        if other is None or self.key[0] != other.key[0]:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        different = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        shared = int(different[0]) if len(different) else length
        images = self.turn.images
        return 0 if images and (padded or shared < len(self.turn.prompt_ids) - images.tokens_after) else shared


_Forest = list[tuple[Sample, list[_Path]]]


def chains(turns: Sequence[Completion]) -> list[list[Completion]]:
    """Cuts an episode's calls wherever one does not go on from the one before."""
    found = [list(turns[:1])]
    for before, after in pairwise(turns):
        earlier, later = _Path.of(before), _Path.of(after)
        if later.shares(earlier, padded=False) < len(earlier.tokens):
            found.append([])
        found[-1].append(after)
    return found


def pack(
    samples: Iterable[Sample],
    sampling: Sampling,
    loss_weight: float,
    max_tokens: int,
    padded: bool = False,
    with_image: Sample | None = None,
    enough: float = math.inf,
) -> list[MicroBatch]:
    """A sample larger than `max_tokens` gets a micro-batch to itself.

    `padded` counts tokens for a model that will unroll the trees into padded rows. `with_image` joins each
    micro-batch that has no image. One that has `enough` tokens ends at the next prompt that shares little.
    """
    forests: list[_Forest] = []
    previous, size, rows, longest = None, 0, 0, 0
    for sample, paths in sorted(map(_with_paths, samples), key=lambda pair: min(path.key for path in pair[1])):
        ordered = sorted(paths, key=lambda path: path.key)
        shares = [(before, after.shares(before, padded)) for before, after in pairwise(ordered)]
        own_size = sum(len(path.tokens) for path in paths) - sum(shared for _, shared in shares)
        own_rows = 1 + sum(shared < len(before.tokens) for before, shared in shares)
        own_longest = max(len(path.tokens) for path in paths)
        rows, longest = rows + own_rows, max(longest, own_longest)
        shared = ordered[0].shares(previous, padded)
        cheap_cut = size >= max(enough, 16 * shared) and shared < len(ordered[0].turn.prompt_ids)
        size = rows * longest if padded else size + own_size - shared
        if not forests or size > max_tokens or cheap_cut:
            forests.append([])
            size, rows, longest = own_size, own_rows, own_longest
        forests[-1].append((sample, paths))
        previous = ordered[0]
    for forest in forests:
        if with_image and not any(path.turn.images for _, paths in forest for path in paths):
            forest.append(_with_paths(with_image))
    return [_build(forest, sampling, loss_weight, padded) for forest in forests]


def filler(sampling: Sampling, with_image: Sample | None = None) -> MicroBatch:
    """Adds no gradient, and lets a rank with little work run as many passes as the others."""
    sample = with_image or Sample([Completion([0], [0], [0.0], "length", 0, engine=NO_ENGINE)], 0.0)
    return pack([sample], sampling, loss_weight=0.0, max_tokens=1)[0]


def _with_paths(sample: Sample) -> tuple[Sample, list[_Path]]:
    return sample, [_Path.of(turn) for turn in sample.turns]


def _build(forest: _Forest, sampling: Sampling, loss_weight: float, padded: bool) -> MicroBatch:
    paths = [path for _, own in forest for path in own]
    ordered = sorted(paths, key=lambda path: path.key)
    placed = [(path, path.shares(before, padded)) for before, path in zip([None, *ordered], ordered, strict=False)]
    total = sum(len(path.tokens) - shared for path, shared in placed)
    input_ids, position_ids, subtree_ends = (np.empty(total, np.int64) for _ in range(3))
    ancestors, end = np.empty(0, np.int64), 0
    for path, shared in placed:
        added = np.arange(end, end + len(path.tokens) - shared)
        end += len(added)
        input_ids[added], position_ids[added] = path.tokens[shared:], np.arange(shared, len(path.tokens))
        ancestors = np.concatenate([ancestors[:shared], added])
        subtree_ends[ancestors] = end
        path.sources = ancestors[len(path.turn.prompt_ids) - 1 :]
    turns, samples = [path.turn for path in paths], [sample for sample, _ in forest]
    lengths = torch.tensor([sum(len(turn.token_ids) for turn in sample.turns) for sample in samples])
    sample_index = torch.repeat_interleave(lengths)
    advantages, weights, final_rewards = torch.tensor([sample[1:4] for sample in samples], dtype=torch.float32).T
    engines = np.repeat([turn.engine for turn in turns], [len(turn.token_ids) for turn in turns])
    shown = [path.turn.images for path, shared in placed if not shared]
    return MicroBatch(
        input_ids=torch.from_numpy(input_ids),
        position_ids=torch.from_numpy(position_ids),
        subtree_ends=torch.from_numpy(subtree_ends),
        source_index=torch.from_numpy(np.concatenate([path.sources for path in paths])),
        target_ids=torch.from_numpy(np.concatenate([turn.token_ids for turn in turns])),
        sample_index=sample_index,
        sample_ids=torch.tensor([sample.number for sample in samples]),
        engine_index=torch.from_numpy(engines),
        sampling_logprobs=torch.from_numpy(np.concatenate([turn.logprobs for turn in turns])).float(),
        rewards=torch.zeros(len(sample_index), dtype=torch.float32).index_copy(0, lengths.cumsum(0) - 1, final_rewards),
        advantages=advantages[sample_index],
        loss_weights=(weights * loss_weight)[sample_index],
        sampling=sampling,
        routed_experts=_routing(placed),
        ref_logprobs=_reference(turns),
        versions=torch.from_numpy(np.concatenate([turn.token_versions for turn in turns])),
        images=[file for images in shown if images for file in images.files],
    )


def _reference(turns: list[Completion]) -> torch.Tensor | None:
    """Zeros stand for calls that are not trained on."""
    if not any(turn.ref_logprobs for turn in turns):
        return None
    return torch.tensor([value for turn in turns for value in turn.ref_logprobs or [0.0] * len(turn.token_ids)])


def _routing(placed: list[tuple[_Path, int]]) -> torch.Tensor | None:
    """A shared token follows the first completion that has it."""
    recorded = [(path.turn.routed_experts, shared) for path, shared in placed]
    added = [experts[shared:] for experts, shared in recorded if experts is not None]
    return torch.from_numpy(np.concatenate(added, dtype=np.int16)) if len(added) == len(placed) else None
