"""What a user's sampler of training prompts must do, and what it is told."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from lightning_rollout.errors import InputError
from lightning_rollout.records import Group, Prompt


@dataclass(frozen=True)
class GroupResult:
    """How the episodes of one prompt went. Each list has an entry for each episode, with None if it is unscored."""

    index: int  # of the prompt, as the sampler returned it
    rewards: list[float | None]
    outcomes: list[float | None]  # the main reward alone
    lengths: list[int]  # in sampled tokens

    @classmethod
    def of(cls, index: int, group: Group) -> "GroupResult":
        return cls(
            index=index,
            rewards=[episode.reward for episode in group.episodes],
            outcomes=[episode.outcome for episode in group.episodes],
            lengths=[episode.num_tokens for episode in group.episodes],
        )


class Sampler(Protocol):
    """Chooses the training prompts. Only the first rank's is called, and it sees the groups of all ranks.

    Example::

        class Uniform:
            def setup(self, prompts):
                self.size = len(prompts)

            def next(self, count, rng):
                return rng.integers(self.size, size=count)

            def observe(self, result):
                print(result.index, result.rewards)

            def state_dict(self):
                return {}

            def load_state_dict(self, state):
                pass

        data = RolloutDataModule("train.jsonl", sampler=Uniform())
    """

    def setup(self, prompts: Sequence[Prompt]) -> None:
        """At the start of each `fit`, before any `load_state_dict`. The prompts are those of all the training sets."""

    def next(self, count: int, rng: np.random.Generator) -> Sequence[int]:
        """Returns `count` indices into the prompts. Draw from `rng`, and a resumed run makes the same choices."""

    def observe(self, result: GroupResult) -> None:
        """Once for each index that `next` returned, when a rollout takes its group."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors, NumPy's scalars and Python's plain types, in lists, tuples and dicts. It is copied every rollout."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def check_sampler(sampler: object) -> None:
    methods = ("setup", "next", "observe", "state_dict", "load_state_dict")
    if isinstance(sampler, type):
        raise InputError(f"`sampler` must be an object, and {sampler.__name__} is a class. Call it.")
    if missing := [name for name in methods if not callable(getattr(sampler, name, None))]:
        raise InputError(f"`sampler` needs the methods {list(methods)}, and {type(sampler).__name__} lacks {missing}.")
