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
    """Some of a run's processes, or by default this one alone. All of them must make the same calls.

    They talk over gloo: a rank that waited in NCCL would spin on a GPU where an engine is generating, and time out.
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
        sending = [len(part) for part in pickled]
        coming = [sizes[self.rank] for sizes in self.gather(sending)]
        received = torch.empty(sum(coming), dtype=torch.uint8)
        sent = torch.from_numpy(np.frombuffer(bytearray().join(pickled), np.uint8))
        distributed.all_to_all_single(received, sent, coming, sending, self._group)
        return [pickle.loads(part.numpy().data) for part in received.split(coming)]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all at the end of the block. One of this package's errors on one rank raises on each."""
        try:
            yield
        except RolloutError as error:
            self.gather((InputError if isinstance(error, InputError) else type(error), with_notes(error)))
            raise
        failures: list[Any] = self.gather(None)
        for failure in filter(None, failures):
            raise failure[0](f"On another rank: {failure[1]}")


@cache
def _team(world: object, size: int) -> Ranks:
    """`world` keeps the teams of a process group that was destroyed from being used again."""
    return Ranks(distributed.new_subgroups(size, timeout=_LONGEST_ROLLOUT, backend="gloo")[0])
