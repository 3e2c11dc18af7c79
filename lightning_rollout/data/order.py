"""Which prompts a batch holds. It follows from the batch's place alone, so a resumed run needs no cursor."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from lightning_rollout.records import Prompt


def batches_per_epoch(prompts: list[Prompt], size: int) -> int:
    return -(-len(prompts) // size)


def batch_prompts(prompts: list[Prompt], size: int, epoch: int, place: int, shuffle_seed: int | None) -> list[Prompt]:
    """An epoch's last batch may be smaller, and any after it are empty."""
    order = range(len(prompts)) if shuffle_seed is None else _shuffled(len(prompts), shuffle_seed, epoch)
    return [replace(prompts[index], epoch=epoch) for index in order[place * size : (place + 1) * size]]


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
