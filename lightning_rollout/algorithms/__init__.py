"""An algorithm turns a group's rewards into advantages, and logprobs into a loss."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from lightning_rollout.algorithms.grpo import GRPO
from lightning_rollout.errors import InputError
from lightning_rollout.records import MicroBatch

__all__ = ["GRPO", "Algorithm", "make_algorithm"]


@runtime_checkable
class Algorithm(Protocol):
    def advantages(self, rewards: Sequence[float | None]) -> list[float]:
        """For one group. A reward of None marks an episode that could not be scored."""

    def loss(self, logprobs: Tensor, microbatch: MicroBatch) -> Tensor:
        """This micro-batch's share of the step's loss."""


def make_algorithm(algorithm: str | Algorithm) -> Algorithm:
    if algorithm == "grpo":
        return GRPO()
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"`algorithm` must be 'grpo' or an object with `advantages` and `loss`, not {algorithm!r}.")
    return algorithm
