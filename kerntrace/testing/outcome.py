"""Tells apart the ways in which a launch can end."""

from __future__ import annotations

import functools
import math
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kerntrace.api.kernel import Kernel
from kerntrace.device import driver
from kerntrace.errors import CompileError, DeviceError

_REFUSALS = ("INVALID_VALUE", "LAUNCH_OUT_OF_RESOURCES", "COOPERATIVE_LAUNCH_TOO_LARGE")
_TOO_MUCH_SHARED = re.compile(r"too much shared data \((\w+) bytes, (\w+) max\)")


@dataclass(frozen=True)
class Outcome:
    kind: Literal["ran", "did_not_compile", "too_many_resources", "faulted"]
    message: str = ""
    request: dict[str, int] = field(default_factory=dict)
    limits: dict[str, int] = field(default_factory=dict)
    error: BaseException | None = None

    def __bool__(self) -> bool:
        return self.kind == "ran"


@dataclass(frozen=True)
class _RefusedLaunch:
    function: int
    grid: Sequence[int]
    block: Sequence[int]
    shared_mem: int


def launch_outcome(fn: Callable[..., object], *args: Any, **kwargs: Any) -> Outcome:
    """Call `fn(*args, **kwargs)`, which launches a kernel, and say how that went.

    It waits for the GPU before and after. An error left by an earlier launch is raised, not blamed
    on this one, and so is any error that has nothing to do with the launch.
    """
    import cupy

    gpu_errors = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
    try:
        cupy.cuda.runtime.deviceSynchronize()
    except gpu_errors as earlier:
        raise DeviceError(
            f"the GPU had failed before this launch ({earlier}); start a new process"
        ) from earlier
    error: Exception | None = None
    try:
        fn(*args, **kwargs)
    except (cupy.cuda.compiler.CompileException, CompileError) as failure:
        return _compile_outcome(failure)
    except (*gpu_errors, DeviceError) as failure:
        error = failure
    try:
        cupy.cuda.runtime.deviceSynchronize()
    except gpu_errors as fault:
        return Outcome("faulted", str(error or fault), error=error or fault)
    if error is None:
        return Outcome("ran")
    calls = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    is_launch = any(re.search(r"launch\w*Kernel|funcSetAttribute", call) for call in calls)
    if not is_launch or not any(refusal in str(error) for refusal in _REFUSALS):
        raise error
    request = _failed_launch(error, fn, args, kwargs)
    return _resource_outcome(error, request, cupy.cuda.runtime.getDevice())


def _failed_launch(
    error: Exception, fn: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> _RefusedLaunch | None:
    """CuPy's frames show no arguments, but ours do, and those of a kerntrace.Kernel."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is Kernel.__call__.__code__:
            seen = frame.f_locals
            fn, args, kwargs = seen["self"], (seen["grid"], seen["block"]), seen["keywords"]
    while isinstance(fn, functools.partial):
        fn, args, kwargs = fn.func, (*fn.args, *args), {**fn.keywords, **kwargs}
    if not hasattr(fn, "kernel") or len(args) < 2:
        return None
    return _RefusedLaunch(fn.kernel.ptr, args[0], args[1], kwargs.get("shared_mem", 0))


def _compile_outcome(error: Exception) -> Outcome:
    if match := _TOO_MUCH_SHARED.search(str(error)):
        request, limit = ({"static_shared_bytes": int(size, 0)} for size in match.groups())
        return Outcome("too_many_resources", str(error), request, limit, error)
    return Outcome("did_not_compile", str(error), error=error)


def _resource_outcome(error: Exception, launch: _RefusedLaunch | None, device: int) -> Outcome:
    def attribute(name: str) -> int:
        return driver.attribute(device, name)

    limits = {
        "threads": attribute("MAX_THREADS_PER_BLOCK"),
        "registers": attribute("MAX_REGISTERS_PER_BLOCK"),
        "shared_bytes": attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    }
    limits |= {
        f"{shape}_{axis}": attribute(f"MAX_{shape}_DIM_{axis}".upper())
        for shape in ("grid", "block")
        for axis in "xyz"
    }
    if launch is None:
        advice = "for the request too, pass the kernel and its arguments to launch_outcome"
        return Outcome("too_many_resources", f"{error}; {advice}", {}, limits, error)

    def of_kernel(name: str) -> int:
        return driver.function_attribute(launch.function, name)

    threads = math.prod(launch.block)
    request = {
        "threads": threads,
        "registers": threads * of_kernel("NUM_REGS"),
        "shared_bytes": launch.shared_mem + of_kernel("SHARED_SIZE_BYTES"),
        "dynamic_shared_bytes": launch.shared_mem,
    }
    for shape, extents in (("grid", launch.grid), ("block", launch.block)):
        request |= {f"{shape}_{axis}": n for axis, n in zip("xyz", extents, strict=False)}
    limits["threads"] = of_kernel("MAX_THREADS_PER_BLOCK")
    limits["dynamic_shared_bytes"] = of_kernel("MAX_DYNAMIC_SHARED_SIZE_BYTES")
    if "COOPERATIVE" in str(error):
        launch_of = launch.function, threads, launch.shared_mem
        per_sm = driver.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", *launch_of)
        request["blocks"] = math.prod(launch.grid)
        limits["blocks"] = per_sm * attribute("MULTIPROCESSOR_COUNT")
    excesses = [
        f"{name} is {asked:,} and the limit is {limits[name]:,}"
        for name, asked in request.items()
        if asked > limits[name]
    ]
    return Outcome("too_many_resources", "; ".join(excesses) or str(error), request, limits, error)
