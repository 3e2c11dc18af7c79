"""Memory that two processes map on one GPU.

It comes straight from the CUDA driver. Torch's own IPC depends on the allocator's settings (expandable segments
cannot always be exported), and keeps reference counts in a /dev/shm file that outlives a killed process.
"""

import ctypes
from contextlib import AbstractContextManager, nullcontext
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from lightning_rollout.errors import EngineError

_LAZY_ENABLE_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def _call_driver(device: torch.device, function: str, *args: object) -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    with torch.cuda.device(device):
        # A runtime call makes the device's primary context, the one torch uses, current on this thread.
        torch.cuda.synchronize()
        status = getattr(driver, function)(*args)
        if status:
            name = ctypes.c_char_p()
            driver.cuGetErrorName(status, ctypes.byref(name))
            raise EngineError(f"{function} failed on the weight staging buffers: {(name.value or b'?').decode()}.")


class CudaMemory:
    def __init__(self, pointer: ctypes.c_uint64, size: int, device: torch.device, release: str) -> None:
        self._pointer = pointer
        self._device = device
        self._release = release
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (pointer.value, False),
            "version": 2,
        }
        self.tensor: Tensor = torch.as_tensor(self, device=device)

    @classmethod
    def allocate(cls, size: int, device: torch.device) -> "CudaMemory":
        pointer = ctypes.c_uint64()
        _call_driver(device, "cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
        return cls(pointer, size, device, release="cuMemFree_v2")

    def export(self, connection: Connection) -> None:
        handle = _IpcHandle()
        _call_driver(self._device, "cuIpcGetMemHandle", ctypes.byref(handle), self._pointer)
        connection.send_bytes(bytes(handle))

    @classmethod
    def open(cls, connection: Connection, size: int, device: torch.device) -> "CudaMemory":
        handle = _IpcHandle.from_buffer_copy(connection.recv_bytes())
        pointer = ctypes.c_uint64()
        _call_driver(device, "cuIpcOpenMemHandle_v2", ctypes.byref(pointer), handle, _LAZY_ENABLE_PEER_ACCESS)
        return cls(pointer, size, device, release="cuIpcCloseMemHandle")

    def filling(self) -> AbstractContextManager[None]:
        return nullcontext()

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def fence(self) -> None:
        """Waits for this process's copies, so that the other one may be told to go ahead."""
        torch.cuda.current_stream(self._device).synchronize()

    def close(self) -> None:
        del self.tensor
        _call_driver(self._device, self._release, self._pointer)
