"""The weight that each token of a completion has in an update's loss."""

from collections.abc import Callable
from typing import NamedTuple


class Totals(NamedTuple):
    """Of one update, over all ranks."""

    tokens: int
    sequences: int
    max_length: int


Aggregation = Callable[[int, Totals], float]  # of the completion's length

AGGREGATIONS: dict[str, Aggregation] = {
    "token": lambda length, totals: 1 / totals.tokens,
    "sequence": lambda length, totals: 1 / (length * totals.sequences),
    "sequence_sum": lambda length, totals: 1 / totals.sequences,
    "constant": lambda length, totals: 1 / (totals.max_length * totals.sequences),
}
