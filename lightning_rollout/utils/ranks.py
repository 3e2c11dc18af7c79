"""What the processes of a run tell each other."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import distributed

from lightning_rollout.errors import InputError, RolloutError, with_notes

T = TypeVar("T")
_LONGEST_ROLLOUT = timedelta(days=1)


class Ranks:
    """A group of a run's processes, and the collectives between them. By default it is this process alone.

    All of them must make the same calls in the same order. They talk over gloo: a rank that waited in NCCL would
    spin on a GPU where an engine is generating, and time out.
    """

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    @staticmethod
    def in_teams(size: int) -> "Ranks":
        """This process's team, when the run is cut into teams of `size` neighbours."""
        return Ranks() if size == 1 else _team(distributed.group.WORLD, size)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self._group)
        return values

    def exchange(self, parcels: Sequence[T]) -> list[T]:
        """Sends each rank its parcel, and returns the one that each sent here."""
        if self.size == 1:
            return list(parcels)
        pickled = [pickle.dumps(parcel) for parcel in parcels]
        send_sizes = [len(part) for part in pickled]
        receive_sizes = [sizes[self.rank] for sizes in self.gather(send_sizes)]
        received = torch.empty(sum(receive_sizes), dtype=torch.uint8)
        sent = torch.from_numpy(np.frombuffer(bytearray().join(pickled), np.uint8))
        distributed.all_to_all_single(received, sent, receive_sizes, send_sizes, self._group)
        return [pickle.loads(part.numpy().data) for part in received.split(receive_sizes)]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all ranks at the end of the block. If one raised a `RolloutError` in it, every rank raises."""
        try:
            yield
        except RolloutError as error:
            # The others rebuild it from its message alone, which a subclass of InputError may not take.
            kind = InputError if isinstance(error, InputError) else type(error)
            self.gather((kind, with_notes(error)))
            raise
        outcomes: list[Any] = self.gather(None)
        failures = [outcome for outcome in outcomes if outcome is not None]
        if failures:
            kind, message = failures[0]
            raise kind(f"On another rank: {message}")


@cache
def _team(world: object, size: int) -> Ranks:
    """Makes the teams once. `world` is only part of the cache's key, so that a new process group gets new teams."""
    return Ranks(distributed.new_subgroups(size, timeout=_LONGEST_ROLLOUT, backend="gloo")[0])
