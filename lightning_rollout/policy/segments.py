"""Lays token trees out as plain rows, for convolutions and scans that know nothing of trees.

The layouts are made on the host from the tokens' depths, so a pass never waits for the GPU.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# Scans work in chunks of at least so many tokens.
SCAN_CHUNK = 64
# A segment costs a state, a rounded-up chunk and perhaps a call. It must save more tokens than this.
_WORTH_A_SEGMENT = 2 * SCAN_CHUNK
# A call may have so much padding before shorter rows get a call of their own.
_PADDING_SHARE = 0.25
_PADDING_TOKENS = 4 * SCAN_CHUNK
START = -1  # the parent of a token of depth 0


class Layout(NamedTuple):
    sources: np.ndarray  # for each place, its token. One past the last token stands for zeros.
    places: np.ndarray  # for each token, a place that has its output


class ScanCall(NamedTuple):
    lengths: list[int]  # of its rows, with their padding
    parents: list[int]  # for each row, the token whose state it starts from. For a root of depth d, START - d.
    lasts: list[int]  # for each row, its last token


@dataclass(eq=False)
class _Segment:
    tokens: np.ndarray
    parent: "_Segment | None"
    after: int  # as in a ScanCall's `parents`
    height: int = 0  # segments on the longest way down from it


@dataclass
class _Run:
    """Tokens without a branch between them."""

    start: int
    end: int
    children: list["_Run"] = field(default_factory=list)


def convolution_layout(depths: np.ndarray, reach: int) -> Layout:
    """One row, in which each token has its `reach` nearest ancestors just before it."""
    count = len(depths)
    starts = path_starts(depths)
    path = np.full(reach + depths.max() + 1, count)  # the latest token at each depth, after zeros
    pieces = []
    for start, end in zip(starts, [*starts[1:], count], strict=True):
        first = depths[start]
        last = first + reach + end - start
        path[first + reach : last] = np.arange(start, end)
        pieces.append(path[first:last].copy())
    tokens = np.arange(count)
    return Layout(np.concatenate(pieces), tokens + reach * np.searchsorted(starts, tokens, side="right"))


def scan_layout(depths: np.ndarray, stops: Collection[int] = (), packed: bool = False) -> tuple[Layout, list[ScanCall]]:
    """Right-padded rows for one call after another, each row a segment that starts from its parent's final state.

    Each token in `stops` ends a row. With `packed`, rows have no padding, and all of one height are in one call.
    """
    count = len(depths)
    segments = _segments(depths, set(stops))
    calls = []
    rows = []
    for batch in _batches(segments, packed):
        lengths = [len(one.tokens if packed else batch[0].tokens) for one in batch]
        calls.append(ScanCall(lengths, [one.after for one in batch], [int(one.tokens[-1]) for one in batch]))
        for segment, length in zip(batch, lengths, strict=True):
            row = np.full(length, count)
            row[: len(segment.tokens)] = segment.tokens
            rows.append(row)
    sources = np.concatenate(rows)
    places = np.empty(count + 1, np.int64)
    places[sources] = np.arange(len(sources))  # a token that is in several rows has the same output in all
    return Layout(sources, places[:count]), calls


def path_starts(depths: np.ndarray) -> list[int]:
    """The tokens whose parent is not the token before them."""
    return [0, *(np.flatnonzero(np.diff(depths) != 1) + 1).tolist()]


def _roots(depths: np.ndarray, stops: set[int]) -> list[_Run]:
    starts = sorted({*path_starts(depths), *(stop + 1 for stop in stops)} - {len(depths)})
    roots: list[_Run] = []
    path: list[_Run] = []
    for start, end in zip(starts, [*starts[1:], len(depths)], strict=True):
        while path and depths[path[-1].start] >= depths[start]:
            path.pop()
        run = _Run(start, end)
        if path:
            _branch(path[-1], int(depths[start] - depths[path[-1].start]), run)
        else:
            roots.append(run)
        path.append(run)
    return roots


def _branch(parent: _Run, shared: int, child: _Run) -> None:
    cut = parent.start + shared
    if cut < parent.end:
        parent.children = [_Run(cut, parent.end, parent.children)]
        parent.end = cut
    parent.children.append(child)


def _segments(depths: np.ndarray, stops: set[int]) -> list[_Segment]:
    """A few shared tokens get no segment, and are scanned again at the start of each branch."""
    segments = []
    nothing = np.empty(0, np.int64)
    waiting: list[tuple[_Run, np.ndarray, _Segment | None]] = [(root, nothing, None) for root in _roots(depths, stops)]
    while waiting:
        run, before, parent = waiting.pop()
        tokens = np.concatenate([before, np.arange(run.start, run.end)])
        saves_little = len(tokens) * (len(run.children) - 1) <= _WORTH_A_SEGMENT
        if run.children and saves_little and run.end - 1 not in stops:
            waiting += [(child, tokens, parent) for child in run.children]
        else:
            after = parent.tokens[-1] if parent else START - depths[tokens[0]]
            segments.append(_Segment(tokens, parent, int(after)))
            waiting += [(child, nothing, segments[-1]) for child in run.children]
    for segment in reversed(segments):
        if segment.parent:
            segment.parent.height = max(segment.parent.height, segment.height + 1)
    return segments


def _batches(segments: list[_Segment], packed: bool) -> list[list[_Segment]]:
    """By height and not by depth, so that all answers go together, wherever their prompts were cut."""
    batches: list[list[_Segment]] = []
    needed = 0
    for segment in sorted(segments, key=lambda one: (one.height, len(one.tokens)), reverse=True):
        needed += _rounded(segment)
        is_as_high = bool(batches) and segment.height == batches[-1][0].height
        if is_as_high and (packed or _pads_little(batches[-1], needed)):
            batches[-1].append(segment)
        else:
            batches.append([segment])
            needed = _rounded(segment)
    return batches


def _pads_little(batch: list[_Segment], needed: int) -> bool:
    """With one more row, which makes `needed` tokens."""
    padding = (len(batch) + 1) * _rounded(batch[0]) - needed
    return padding <= _PADDING_SHARE * needed + _PADDING_TOKENS


def _rounded(segment: _Segment) -> int:
    return -(-len(segment.tokens) // SCAN_CHUNK) * SCAN_CHUNK
