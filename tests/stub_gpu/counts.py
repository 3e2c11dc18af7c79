"""What the stub has counted."""

import ctypes
from typing import NamedTuple


def _function(name):
    function = getattr(ctypes.CDLL("libcuda.so.1"), name)
    function.restype = ctypes.c_int64
    return function


class Counts(NamedTuple):
    launches: int
    syncs: int
    bytes_to_card: int
    bytes_to_host: int
    bytes_pinned: int
    bytes_mapped: int

    @classmethod
    def now(cls, all_processes=False):
        count = _function("stub_gpu_count")
        return cls(*(count(counter, all_processes) for counter in range(len(cls._fields))))

    def since(self, earlier):
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def take_peak():
    """The most bytes that all processes together have held on a card, since the last call."""
    return _function("stub_gpu_take_peak")()
