"""The script's side of `kerntrace overhead`: it measures launches just before they happen."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import threading
from collections import defaultdict
from typing import Any

from kerntrace.client.recorders import recorder
from kerntrace.device import driver
from kerntrace.errors import KerntraceError
from kerntrace.frontends import cupy as frontend
from kerntrace.frontends.cupy_launches import copy_settings, intercept_launches
from kerntrace.protocol import BUDGET_VARIABLE, RESULTS_VARIABLE

_SHAPES_PER_KERNEL = 8


def start_in_child(front_end: str) -> None:
    if front_end != "cupy":
        return
    hook = frontend.install(recorder)
    hook.traces_everything = True
    hook.choose = lambda loaded: _MeasuredModule(loaded).stand_in


def _report(**fields: object) -> None:
    with open(os.environ[RESULTS_VARIABLE], "a") as file:
        file.write(json.dumps(fields) + "\n")


class _MeasuredModule:
    """The script runs the untraced build. The traced one is launched only to be measured."""

    def __init__(self, loaded: frontend.Loaded) -> None:
        self._build, self._traced = loaded.build, loaded.traced
        self._untraced = loaded.load_untraced()
        self._names = {kernel.symbol: kernel.name for kernel in loaded.build.kernels}
        self._measured: dict[str, set[str]] = defaultdict(set)
        self._lock = threading.Lock()
        self.stand_in = intercept_launches(self._untraced, self._before_launch)

    def _before_launch(self, symbol: str, grid: Any, block: Any, args: Any, **options: Any) -> None:
        import cupy

        shape = " x ".join(",".join(map(str, extents)) for extents in (grid, block))
        with self._lock:
            measured = self._measured[symbol]
            if symbol not in self._names or shape in measured:
                return
            stream = options.pop("stream", None) or cupy.cuda.get_current_stream()
            name = self._names[symbol]
            if stream.is_capturing():
                _report(name=name, shape=shape, skipped="it was launched only into a graph")
                return
            measured.add(shape)
            if len(measured) > _SHAPES_PER_KERNEL:
                reason = f"only a kernel's first {_SHAPES_PER_KERNEL} launch shapes are measured"
                _report(name=name, shape=shape, skipped=reason)
                return
            try:
                with stream:
                    result = self._measure(symbol, (grid, block, args), options)
            except (KerntraceError, cupy.cuda.driver.CUDADriverError) as error:
                _report(name=name, shape=shape, error=str(error))
            else:
                _report(name=name, shape=shape, result=result)

    def _measure(self, symbol: str, launch: tuple[Any, ...], options: Any) -> dict[str, Any]:
        from kerntrace.testing.launches import device_arrays
        from kerntrace.testing.overhead import compare

        untraced, traced = (each.get_function(symbol) for each in (self._untraced, self._traced))
        copy_settings(untraced.ptr, traced.ptr)
        arrays = device_arrays("args", launch[2])
        scratch: dict[str, Any] = {}
        for variable in self._build.variables:
            own, twin = (_variable(each, variable) for each in (self._untraced, self._traced))
            if own is not None and twin is not None:
                twin[...] = own
                scratch |= {variable: own, f"{variable}, traced": twin}
        builds = (functools.partial(each, *launch, **options) for each in (untraced, traced))
        first, second = builds
        budget = float(os.environ[BUDGET_VARIABLE])
        return dataclasses.asdict(
            compare(self._names[symbol], first, second, arrays, budget, scratch)
        )


def _variable(module: Any, name: str) -> Any:
    """A module's variable as an array of bytes, unless the assembler has removed it."""
    from kerntrace.testing.launches import bytes_at

    try:
        address, size = driver.call("cuModuleGetGlobal", module.ptr, name.encode())
    except KerntraceError:
        return None
    return bytes_at(int(address), size, module)
