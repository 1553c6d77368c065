"""Device memory that two processes can share, and that outlives either of them."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.device.driver import call, cuda
from kerntrace.ring_layout import MAX_RING_BYTES


def _descriptor_type() -> Any:
    return cuda().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _locate(target: Any, device: int) -> Any:
    target.location.type = cuda().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    target.location.id = device
    return target


def reserve(size: int) -> int:
    """Set addresses aside, aligned for a ring of any size."""
    address = int(call("cuMemAddressReserve", size + MAX_RING_BYTES, 0, 0, 0))
    return address + -address % MAX_RING_BYTES


def round_up(size: int) -> int:
    """The next size that can be mapped, and after which a ring is aligned."""
    return size + -size % MAX_RING_BYTES


class Mapping:
    """Physical memory, mapped at reserved addresses."""

    def __init__(self, device: int, handle: Any, address: int, size: int) -> None:
        self.address, self.size, self._handle = address, size, handle
        access = _locate(cuda().CUmemAccessDesc(), device)
        access.flags = cuda().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        call("cuMemMap", address, size, 0, handle, 0)
        call("cuMemSetAccess", address, size, [access], 1)

    @classmethod
    def allocate(cls, device: int, address: int, size: int, *, shareable: bool) -> Mapping:
        properties = _locate(cuda().CUmemAllocationProp(), device)
        properties.type = cuda().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        if shareable:
            properties.requestedHandleTypes = _descriptor_type()
        return cls(device, call("cuMemCreate", size, properties, 0), address, size)

    @classmethod
    def adopt(cls, device: int, descriptor: int, address: int, size: int) -> Mapping:
        handle = call("cuMemImportFromShareableHandle", descriptor, _descriptor_type())
        return cls(device, handle, address, size)

    def share(self) -> int:
        """Return a new file descriptor for another process to adopt."""
        return int(call("cuMemExportToShareableHandle", self._handle, _descriptor_type(), 0))

    def free(self) -> None:
        call("cuMemUnmap", self.address, self.size)
        call("cuMemRelease", self._handle)


class PinnedBuffer:
    """Host memory that the copy engine can write to directly."""

    def __init__(self, size: int) -> None:
        self.address = int(call("cuMemHostAlloc", size, 0))
        self.bytes: Array = np.ctypeslib.as_array(
            (ctypes.c_uint8 * size).from_address(self.address)
        )


class Copier:
    """Moves memory on a stream of its own, which neither waits for the program's nor delays it."""

    def __init__(self) -> None:
        self.stream = call("cuStreamCreate", cuda().CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._box = cuda().CUDA_MEMCPY2D()
        self._box.srcMemoryType = cuda().CUmemorytype.CU_MEMORYTYPE_DEVICE
        self._box.dstMemoryType = cuda().CUmemorytype.CU_MEMORYTYPE_HOST

    def read(self, host: int, device: int, size: int) -> None:
        call("cuMemcpyDtoHAsync", host, device, size, self.stream)

    def read_rows(self, host: int, device: int, width: int, height: int, pitch: int) -> None:
        """Copy `width` bytes from each of `height` rows, and pack them together."""
        box = self._box
        box.dstHost, box.dstPitch, box.srcDevice, box.srcPitch = host, width, device, pitch
        box.WidthInBytes, box.Height = width, height
        call("cuMemcpy2DAsync", box, self.stream)

    def write_words(self, device: int, host: int, count: int, pitch: int) -> None:
        """Spread 32-bit words out, one to each row."""
        box, types = cuda().CUDA_MEMCPY2D(), cuda().CUmemorytype
        box.srcMemoryType, box.dstMemoryType = types.CU_MEMORYTYPE_HOST, types.CU_MEMORYTYPE_DEVICE
        box.srcHost, box.srcPitch, box.dstDevice, box.dstPitch = host, 4, device, pitch
        box.WidthInBytes, box.Height = 4, count
        call("cuMemcpy2DAsync", box, self.stream)

    def write(self, device: int, data: bytes) -> None:
        call("cuMemcpyHtoDAsync", device, data, len(data), self.stream)
        self.wait()

    def clear(self, device: int, size: int) -> None:
        call("cuMemsetD8Async", device, 0, size, self.stream)

    def wait(self) -> None:
        call("cuStreamSynchronize", self.stream)
