"""Measuring and returning a device's memory."""

import ctypes
import gc
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from lightning_rollout.patches.torch import set_allocator_settings

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
# What `cache_host_allocations` does, for a process that is yet to start.
CACHING_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_host_bytes() -> int:
    """With the file cache that the system would give up."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) << 10


def release_cached_memory(device: torch.device) -> None:
    """Hands the allocator's unused memory back, so that another process can have it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    else:
        ctypes.CDLL(None).malloc_trim(0)


def use_expandable_segments() -> None:
    """Without them, a few live tensors pin gigabytes that the engine needs. A choice in the environment wins."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    if "expandable_segments" not in settings and torch.cuda.get_allocator_backend() == "native":
        set_allocator_settings(f"{settings},expandable_segments:True".lstrip(","))


def pinned_bytes(size: int) -> Tensor:
    """Page-locked host memory of just that size. Torch's own would round it up to a power of two."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    buffer = torch.frombuffer(pages, dtype=torch.uint8)
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), size, 0))
    # It holds `pages`, so that they stay mapped until they are unlocked.
    unlock = weakref.finalize(buffer, lambda address, _: runtime.cudaHostUnregister(address), buffer.data_ptr(), pages)
    unlock.atexit = False
    return buffer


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
