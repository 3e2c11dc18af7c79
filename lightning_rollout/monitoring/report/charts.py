"""Lays curves out as the coordinates of an SVG chart."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEFT = 52
RIGHT = 508
TOP = 10
BOTTOM = 210
_MOST_POINTS = 250

Curve = tuple[Sequence[int], Sequence[float]]


class Line(NamedTuple):
    label: str
    colour: int
    points: list[tuple[float, float, str]]  # x, y and what they stand for


class Chart(NamedTuple):
    title: str
    stacked: bool
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def lay_out(title: str, curves: dict[str, Curve | None], stacked: bool = False) -> Chart | None:
    """Lays out one chart, or returns None if it has no curve.

    A curve keeps its colour when others are missing. Stacked ones count as 0 at the steps that they lack.
    """
    present = {label: curve for label, curve in curves.items() if curve}
    if not present:
        return None
    if stacked:
        steps = sorted({step for own, _ in present.values() for step in own})
        by_step = {label: dict(zip(*curve, strict=True)) for label, curve in present.items()}
        present = {label: (steps, [own.get(step, 0.0) for step in steps]) for label, own in by_step.items()}
    thinned = [_thinned(curve) for curve in present.values()]
    heights = [values for _, values in thinned]
    heights = list(np.cumsum(heights, axis=0)) if stacked else heights
    first = min(xs[0] for xs, _ in thinned)
    last = max(xs[-1] for xs, _ in thinned)
    x_ticks = _ticks(first, max(last, first + 1), smallest=1)
    y_ticks = _ticks(min(0, *map(np.min, heights)), max(0, *map(np.max, heights)))

    def x_of(step: float) -> float:
        return round(float(np.interp(step, [x_ticks[0], x_ticks[-1]], [LEFT, RIGHT])), 1)

    def y_of(value: float) -> float:
        return round(float(np.interp(value, [y_ticks[0], y_ticks[-1]], [BOTTOM, TOP])), 1)

    lines = []
    for label, (xs, ys), tops in zip(present, thinned, heights, strict=True):
        points = [
            (x_of(x), y_of(top), f"{label}: {y:.4g} at step {x:.0f}") for x, y, top in zip(xs, ys, tops, strict=True)
        ]
        lines.append(Line(label, colour=list(curves).index(label), points=points))
    return Chart(
        title=title,
        stacked=stacked,
        lines=lines,
        x_ticks=[(x_of(x), f"{x:.0f}") for x in x_ticks],
        y_ticks=[(y_of(y), f"{y:g}") for y in y_ticks],
    )


def _thinned(curve: Curve) -> np.ndarray:
    """Steps and values, as the means of neighbours where there are too many to see."""
    points = np.array(curve, dtype=float).T
    return np.array([part.mean(axis=0) for part in np.array_split(points, min(len(points), _MOST_POINTS))]).T


def _ticks(low: float, high: float, smallest: float = 0) -> list[float]:
    """Round numbers, from at or below `low` to at or above `high`."""
    high = high if high > low else low + 1
    rough = max((high - low) / 6, smallest)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
