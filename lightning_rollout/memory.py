"""Measuring and returning a device's memory."""

import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
# What `cache_host_allocations` does, for a process that is yet to start.
CACHING_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def release_cached_memory(device: torch.device) -> None:
    """Hands the allocator's unused memory back, so that another process can have it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    else:
        ctypes.CDLL(None).malloc_trim(0)


def cache_host_allocations() -> None:
    """Makes glibc reuse large blocks, as CUDA's allocator does, and not page-fault every temporary in afresh."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def sparing_old_objects(device: torch.device) -> Iterator[None]:
    """A full garbage collection would walk all of torch and Transformers, and stop every thread for 0.3 s."""
    if device.type == "cuda":
        gc.collect()  # what is garbage now may hold device memory
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
