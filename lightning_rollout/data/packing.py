"""Packs completions into micro-batches of token trees, in which a shared prefix stands once.

Sorted sequences are the paths of a trie in depth-first order, so each one adds only what follows the prefix that it
shares with the one before.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_rollout.records import NO_ENGINE, Completion, MicroBatch, Sampling


class Sample(NamedTuple):
    """Calls that stay in one micro-batch, and count there as one sequence.

    Args:
        turns: The calls, in order. A single-turn episode has one.
        advantage: For each of its tokens.
        weight: Of each of its tokens in the loss.
        reward: Goes to its last token.
        number: Comes back in the micro-batch's `sample_ids`.
        supervised: Its tokens were given and not sampled, so they go to the micro-batch's `supervised_` tensors.

    Example::

        samples = [Sample([completion], advantage) for completion, advantage in zip(completions, advantages)]
    """

    turns: Sequence[Completion]
    advantage: float
    weight: float = 1.0
    reward: float = 0.0
    number: int = -1
    supervised: bool = False


@dataclass(eq=False, slots=True)
class _Path:
    turn: Completion
    tokens: np.ndarray
    key: tuple[int, "array[int]"]  # sorts by images first, since equal tokens may stand for different ones
    sources: np.ndarray | None = None  # once it is in a tree, the places of the tokens that its own follow

    @classmethod
    def of(cls, turn: Completion) -> "_Path":
        # The last sampled token predicts nothing, so it never goes through the model.
        inputs = array("i", turn.prompt_ids) + array("i", turn.token_ids[:-1])
        digest = turn.images.digest if turn.images else 0
        return cls(turn=turn, tokens=np.asarray(inputs), key=(digest, inputs))

    def shares(self, other: "_Path | None", padded: bool) -> int:
        """Images are shared all together or not at all, and never in padded rows, each of which needs its own."""
        if other is None or self.key[0] != other.key[0]:
            return 0
        length = min(len(self.tokens), len(other.tokens))
        different = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        shared = int(different[0]) if len(different) else length
        images = self.turn.images
        if images and (padded or shared < len(self.turn.prompt_ids) - images.tokens_after):
            return 0
        return shared


_Forest = list[tuple[Sample, list[_Path]]]
_Placed = list[tuple[_Path, int]]  # in depth-first order, each with the tokens that it shares with the one before


class _Extent(NamedTuple):
    """The room that some paths take."""

    tokens: int  # as trees
    rows: int  # as padded rows
    longest: int

    def joined(self, other: "_Extent", shared: int) -> "_Extent":
        return _Extent(self.tokens + other.tokens - shared, self.rows + other.rows, max(self.longest, other.longest))

    def size(self, padded: bool) -> int:
        return self.rows * self.longest if padded else self.tokens


def chains(turns: Sequence[Completion]) -> list[list[Completion]]:
    """Cuts an episode's calls wherever one does not go on from the one before."""
    found = [list(turns[:1])]
    for before, after in pairwise(turns):
        earlier = _Path.of(before)
        later = _Path.of(after)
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
    overhead: int = 0,
    grow_to: int = 0,
) -> list[MicroBatch]:
    """Packs samples into micro-batches of token trees.

    Args:
        samples: In any order.
        sampling: The settings that they were sampled with, under which `token_logprobs` scores them.
        loss_weight: Multiplies each sample's weight. One over the number of sampled tokens gives their mean.
        max_tokens: In a micro-batch. A larger sample gets one to itself.
        padded: Counts tokens for a model that will unroll the trees into padded rows.
        with_image: Joins each micro-batch that has no image.
        enough: A micro-batch with so many tokens ends at the next prompt that shares little with it.
        overhead: So many more tokens count towards `max_tokens` for each call in a sample.
        grow_to: A micro-batch may have up to so many tokens, where a cut would repeat a long prefix.

    Example::

        tokens = sum(len(completion.token_ids) for completion in completions)
        microbatches = pack(samples, sampling, loss_weight=1 / tokens, max_tokens=4096)
    """
    forests = _cut_into_forests(samples, max_tokens, padded, enough, overhead, grow_to)
    for forest in forests:
        if with_image and not any(path.turn.images for _, paths in forest for path in paths):
            forest.append(_with_paths(with_image))
        if all(sample.supervised for sample, _ in forest):
            forest.append(_with_paths(_weightless_token(forest[0][0].turns[0])))
    return [_build(forest, sampling, loss_weight, padded) for forest in forests]


def filler(sampling: Sampling, with_image: Sample | None = None) -> MicroBatch:
    """Adds no gradient, and lets a rank with little work run as many passes as the others."""
    sample = with_image or Sample([Completion([0], [0], [0.0], "length", 0, engine=NO_ENGINE)], 0.0)
    return pack([sample], sampling, loss_weight=0.0, max_tokens=1)[0]


def _weightless_token(turn: Completion) -> Sample:
    """Every loss needs a sampled token. This one follows a prompt that is already in the trees."""
    token = replace(turn, token_ids=turn.token_ids[:1], logprobs=[0.0], engine=NO_ENGINE)
    return Sample([token], advantage=0.0, weight=0.0)


def _with_paths(sample: Sample) -> tuple[Sample, list[_Path]]:
    return sample, [_Path.of(turn) for turn in sample.turns]


def _in_order(paths: Iterable[_Path]) -> list[_Path]:
    return sorted(paths, key=lambda path: path.key)


def _extent(ordered: list[_Path], padded: bool) -> _Extent:
    tokens = len(ordered[0].tokens)
    rows = 1
    for before, after in pairwise(ordered):
        shared = after.shares(before, padded)
        tokens += len(after.tokens) - shared
        if shared < len(before.tokens):  # or else it lengthens the row before it
            rows += 1
    return _Extent(tokens, rows, longest=max(len(path.tokens) for path in ordered))


def _cut_into_forests(
    samples: Iterable[Sample], max_tokens: int, padded: bool, enough: float, overhead: int, grow_to: int
) -> list[_Forest]:
    forests: list[_Forest] = []
    previous = None
    extent = _Extent(0, 0, 0)
    size = 0
    calls = 0
    for sample, paths in sorted(map(_with_paths, samples), key=lambda pair: min(path.key for path in pair[1])):
        ordered = _in_order(paths)
        own = _extent(ordered, padded)
        shared = ordered[0].shares(previous, padded)
        # A cut repeats the shared tokens, so it is cheap where they are few and the prompt is a new one.
        cheap_cut = size >= max(enough, 16 * shared) and shared < len(ordered[0].turn.prompt_ids)
        extent = extent.joined(own, shared)
        size = extent.size(padded)
        calls += len(paths)
        counted = size + calls * overhead
        # A larger micro-batch runs in chunks, which takes a third longer.
        may_grow = counted <= grow_to and 4 * shared > max_tokens
        if not forests or (counted > max_tokens and not may_grow) or cheap_cut:
            forests.append([])
            extent = own
            size = own.tokens
            calls = len(paths)
        forests[-1].append((sample, paths))
        previous = ordered[0]
    return forests


def _lay_out(placed: _Placed) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The trees' ids, positions and subtree ends. Gives each path its `sources`."""
    total = sum(len(path.tokens) - shared for path, shared in placed)
    input_ids = np.empty(total, np.int64)
    position_ids = np.empty(total, np.int64)
    subtree_ends = np.empty(total, np.int64)
    ancestors = np.empty(0, np.int64)
    end = 0
    for path, shared in placed:
        added = np.arange(end, end + len(path.tokens) - shared)
        end += len(added)
        input_ids[added] = path.tokens[shared:]
        position_ids[added] = np.arange(shared, len(path.tokens))
        ancestors = np.concatenate([ancestors[:shared], added])
        subtree_ends[ancestors] = end
        path.sources = ancestors[len(path.turn.prompt_ids) - 1 :]
    return input_ids, position_ids, subtree_ends


def _build(forest: _Forest, sampling: Sampling, loss_weight: float, padded: bool) -> MicroBatch:
    ordered = _in_order(path for _, paths in forest for path in paths)
    placed = [(path, path.shares(before, padded)) for before, path in zip([None, *ordered], ordered, strict=False)]
    input_ids, position_ids, subtree_ends = _lay_out(placed)
    shown = [path.turn.images for path, shared in placed if not shared]

    samples = [sample for sample, _ in forest if not sample.supervised]
    paths = [path for sample, own in forest if not sample.supervised for path in own]
    turns = [path.turn for path in paths]
    lengths = _lengths(samples)
    sample_index = torch.repeat_interleave(lengths)
    rewards = torch.zeros(len(sample_index), dtype=torch.float32)
    rewards[lengths.cumsum(0) - 1] = _fp32(sample.reward for sample in samples)
    engines = np.repeat([turn.engine for turn in turns], [len(turn.token_ids) for turn in turns])
    microbatch = MicroBatch(
        input_ids=torch.from_numpy(input_ids),
        position_ids=torch.from_numpy(position_ids),
        subtree_ends=torch.from_numpy(subtree_ends),
        source_index=_concatenated(path.sources for path in paths),
        target_ids=_concatenated(turn.token_ids for turn in turns),
        sample_index=sample_index,
        sample_ids=torch.tensor([sample.number for sample in samples]),
        engine_index=torch.from_numpy(engines),
        sampling_logprobs=_concatenated(turn.logprobs for turn in turns).float(),
        rewards=rewards,
        advantages=_fp32(sample.advantage for sample in samples)[sample_index],
        loss_weights=_token_weights(samples, loss_weight),
        sampling=sampling,
        routed_experts=_routing(placed),
        ref_logprobs=_reference(turns),
        versions=_concatenated(turn.token_versions for turn in turns),
        images=[file for images in shown if images for file in images.files],
    )

    supervised = [sample for sample, _ in forest if sample.supervised]
    if supervised:
        paths = [path for sample, own in forest if sample.supervised for path in own]
        microbatch.supervised_source_index = _concatenated(path.sources for path in paths)
        microbatch.supervised_target_ids = _concatenated(path.turn.token_ids for path in paths)
        microbatch.supervised_weights = _token_weights(supervised, loss_weight)
    return microbatch


def _lengths(samples: list[Sample]) -> torch.Tensor:
    return torch.tensor([sum(len(turn.token_ids) for turn in sample.turns) for sample in samples])


def _token_weights(samples: list[Sample], loss_weight: float) -> torch.Tensor:
    weights = _fp32(sample.weight for sample in samples) * loss_weight
    return weights.repeat_interleave(_lengths(samples))


def _fp32(values: Iterable[float]) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.float32)


def _concatenated(parts: Iterable[Any]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(list(parts)))


def _reference(turns: list[Completion]) -> torch.Tensor | None:
    """Zeros stand for calls that are not trained on."""
    if not any(turn.ref_logprobs for turn in turns):
        return None
    return torch.tensor([value for turn in turns for value in turn.ref_logprobs or [0.0] * len(turn.token_ids)])


def _routing(placed: _Placed) -> torch.Tensor | None:
    """A shared token follows the first completion that has it."""
    added = []
    for path, shared in placed:
        if path.turn.routed_experts is None:
            return None
        added.append(path.turn.routed_experts[shared:])
    return torch.from_numpy(np.concatenate(added, dtype=np.int16))
