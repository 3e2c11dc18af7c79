"""The order of the training prompts. Each follows from its place and the seed alone."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from lightning_rollout.records import Prompt


class PromptOrder:
    """An epoch has as many prompts as all the sets together, spread evenly in the proportions of `weights`.

    Each set goes through its own rows in turn, and begins again when they run out.
    """

    def __init__(self, sets: list[list[Prompt]], weights: list[float], shuffle: bool) -> None:
        self._sets = sets
        self._shuffle = shuffle
        total = sum(map(len, sets))
        self._quotas = [max(1, round(total * weight / sum(weights))) for weight in weights]
        # Each set's turns are spread evenly between 0 and 1, and all are then taken in that order.
        moments = np.concatenate([(np.arange(quota) + 0.5) / quota for quota in self._quotas])
        places = np.argsort(moments, kind="stable")
        self._set_at = np.repeat(np.arange(len(sets)), self._quotas)[places]
        self._turn_at = np.concatenate([np.arange(quota) for quota in self._quotas])[places]
        self._shuffles: dict[int, tuple[list[int], np.ndarray]] = {}  # by set: the latest key and its order

    def __len__(self) -> int:
        return len(self._set_at)

    def at(self, place: int, seed: int) -> Prompt:
        """`place` counts over all epochs."""
        epoch, place = divmod(place, len(self))
        number = int(self._set_at[place])
        return self._prompt(number, epoch * self._quotas[number] + int(self._turn_at[place]), seed)

    def substitute(self, prompt: Prompt, key: list[int], attempt: int, taken: Collection[tuple[str, int]]) -> Prompt:
        """Another from the same set, at random, and if it can be one whose `(source, index)` is not `taken`."""
        prompts = next(one for one in self._sets if one[0].source == prompt.source)
        start = int(np.random.default_rng([*key, attempt]).integers(len(prompts)))
        following = (prompts[(start + step) % len(prompts)] for step in range(len(prompts)))
        free = next((one for one in following if (one.source, one.index) not in taken), prompt)
        return replace(free, epoch=-attempt)  # an epoch that no other use of the row has, for seeds of its own

    def _prompt(self, number: int, turn: int, seed: int) -> Prompt:
        prompts = self._sets[number]
        epoch, place = divmod(turn, len(prompts))
        if self._shuffle:
            key = [seed, epoch, number] if number else [seed, epoch]
            if number not in self._shuffles or self._shuffles[number][0] != key:
                self._shuffles[number] = key, np.random.default_rng(key).permutation(len(prompts))
            place = self._shuffles[number][1][place]
        return replace(prompts[place], epoch=epoch)
