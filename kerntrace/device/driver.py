"""The CUDA driver, with errors as exceptions."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import time
from collections.abc import Iterator
from typing import Any

from kerntrace.errors import INSTALL_HINT, DeviceError


@functools.cache
def cuda() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(f"cuda-bindings is not installed; {INSTALL_HINT}") from error
    return driver


def call(function: str, *arguments: object) -> Any:
    """Call a driver function, and return its one result, its several results, or nothing."""
    try:
        status, *results = getattr(cuda(), function)(*arguments)
    except RuntimeError as error:
        raise DeviceError("no NVIDIA driver was found") from error
    if status != 0:
        raise DeviceError(f"{function} failed with {status.name}")
    return results[0] if len(results) == 1 else results or None


def why_no_gpu() -> str | None:
    """Start the driver, though no context. Return nothing if there is a GPU to use."""
    try:
        call("cuInit", 0)
    except DeviceError as error:
        return str(error)
    return None if call("cuDeviceGetCount") else "the driver sees no GPU"


def why_no_cupy_kernels() -> str | None:
    return why_no_gpu() or (None if importlib.util.find_spec("cupy") else "CuPy is not installed")


def function_attribute(function: int, name: str) -> int:
    which = getattr(cuda().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    return int(call("cuFuncGetAttribute", which, function))


def attribute(device: int, name: str) -> int:
    which = getattr(cuda().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", which, device))


def device_name(device: int) -> str:
    return bytes(call("cuDeviceGetName", 256, device)).partition(b"\0")[0].decode()


def device_uuid(device: int) -> str:
    """Unlike its number, this names a device in every process."""
    function = "cuDeviceGetUuid_v2" if hasattr(cuda(), "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    return bytes(call(function, device).bytes).hex()


def find_device(uuid: str) -> int:
    call("cuInit", 0)
    for device in range(call("cuDeviceGetCount")):
        if device_uuid(device) == uuid:
            return device
    raise DeviceError("CUDA_VISIBLE_DEVICES hides the script's GPU from kerntrace")


def has_started() -> bool:
    """Whether this process has initialised CUDA. Asking does not."""
    try:
        return _is_installed() and bool(call("cuDeviceGetCount"))
    except DeviceError:
        return False


@functools.cache
def _is_installed() -> bool:
    """Looking for a driver that is not there takes a millisecond each time."""
    try:
        call("cuDriverGetVersion")
    except DeviceError:
        return False
    return True


def is_active(device: int) -> bool:
    """Whether this process has a context on the device."""
    return bool(call("cuDevicePrimaryCtxGetState", device)[1])


def is_capturing(device: int, stream: int) -> bool:
    """Whether work sent to a stream now would go into a graph, or break the capture of one."""
    if not is_active(device):
        return False
    with on_device(device):
        return any(cuda().cuStreamIsCapturing(stream))


def has_happened(event: Any) -> bool:
    (status,) = cuda().cuEventQuery(event)
    if status not in (0, cuda().CUresult.CUDA_ERROR_NOT_READY):
        raise DeviceError(f"cuEventQuery failed with {status.name}")
    return not status


def wait_for_gpus() -> None:
    """Wait for all this process's work on every device."""
    for device in _active_devices():
        with on_device(device):
            call("cuCtxSynchronize")


def becomes_idle(seconds: float) -> bool:
    """Wait so long at most for the default streams, and thereby for most of the process's work."""
    deadline = time.monotonic() + seconds
    while (
        set(_default_streams().values()) == {"CUDA_ERROR_NOT_READY"} and time.monotonic() < deadline
    ):
        time.sleep(0.001)
    return not _default_streams()


def fault_states() -> dict[int, str]:
    """For each device in use, the error that has ended its work, or nothing. It never waits."""
    faults = {key: name for key, name in _default_streams().items() if "NOT_READY" not in name}
    return dict.fromkeys(_active_devices(), "") | faults


def _default_streams() -> dict[int, str]:
    """The state of each that is not idle."""
    states = {}
    for device in _active_devices():
        try:
            with on_device(device):
                call("cuStreamQuery", 0)
        except DeviceError as error:
            states[device] = str(error).rpartition(" ")[2]
    return states


def _active_devices() -> Iterator[int]:
    return filter(is_active, range(call("cuDeviceGetCount") if has_started() else 0))


def why_faults_spread(device: int) -> str | None:
    """Whether a fault in one process can end another's context too."""
    with contextlib.suppress(DeviceError):  # a driver before CUDA 12.3 cannot tell
        if attribute(device, "MPS_ENABLED"):
            return (
                "the GPU is shared through MPS, where a fault in the script can end kerntrace's "
                "context too, and take the records not yet drained; to study a fault, stop MPS"
            )
    return None


def why_no_sharing(device: int) -> str | None:
    """Whether another process's context and memory would be in the script's way. Makes neither."""
    if attribute(device, "COMPUTE_MODE"):
        return "the GPU admits one process only"
    if not attribute(device, "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED"):
        return "the driver cannot share memory between processes"
    return None


@functools.cache
def _primary_context(device: int) -> Any:
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", device)


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Work in a device's primary context, without disturbing a graph capture in any thread."""
    call("cuCtxPushCurrent", _primary_context(device))
    relaxed = cuda().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        cuda().cuThreadExchangeStreamCaptureMode(mode)
        cuda().cuCtxPopCurrent()
