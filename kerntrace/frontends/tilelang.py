"""Gives each TileLang kernel a twin at its launch, which the driver's boundary then probes.

The twin has the user's lines, and its markers are those of `-DKERNTRACE_MARKERS`. It has no probes
itself, and TileLang builds and launches it with the kernel's own backend.
"""

from __future__ import annotations

import functools
from typing import Any

import tilelang

from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import InstrumentError
from kerntrace.frontends import boundary
from kerntrace.frontends.linking import Recorder, report_omissions
from kerntrace.frontends.tilelang_checks import check, name_of, plain_cuda, why_not_probed
from kerntrace.frontends.tilelang_lowering import TileLowering, hook_passes
from kerntrace.frontends.tilelang_markers import check_version, switched_on
from kerntrace.frontends.twins import Twins, keep_untraced


def install(recorder: Recorder) -> None:
    check_version()
    hook_passes()
    kernels = tilelang.JITKernel
    set_adapter, call = kernels._set_adapter, kernels.__call__

    def add_launcher(kernel: Any) -> None:
        if kernel.adapter is not None and not isinstance(kernel.adapter.func, _TileLauncher):
            kernel.torch_function = kernel.adapter.func = _TileLauncher(recorder, kernel)

    @functools.wraps(set_adapter)
    def set_adapter_and_launcher(kernel: Any, adapter: Any) -> None:
        set_adapter(kernel, adapter)
        add_launcher(kernel)

    @functools.wraps(call)
    def call_by_launcher(kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
        add_launcher(kernel)  # it may be older than the first capture
        return call(kernel, *arguments, **keywords)

    kernels._set_adapter, kernels.__call__ = set_adapter_and_launcher, call_by_launcher
    keep_untraced(recorder, tilelang.autotuner.tuner.AutoTuner, "_benchmark_target")


class _TileLauncher:
    def __init__(self, recorder: Recorder, kernel: Any) -> None:
        self._untraced = kernel.adapter.func
        self._twins = Twins(
            recorder, name_of(kernel), functools.partial(make_twin, recorder, kernel)
        )

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return (self._twins.current() or self._untraced)(*arguments, **keywords)


def make_twin(recorder: Recorder, kernel: Any, config: ProbeConfig) -> Any:
    """Give what launches the twin, or nothing if the kernel's own build will do."""
    function = switched_on(kernel.prim_func)
    if function is kernel.prim_func:
        if config.auto is not Auto.WAITS or not boundary.probes_all() or why_not_probed(kernel):
            return None
        plain_cuda(kernel)
    elif not boundary.is_present():
        raise InstrumentError(
            "TileLang's markers need `kerntrace run`, with neither --in-process nor --route ptx"
        )
    elif not _is_worth_marking(recorder, kernel, config):
        return None
    with boundary.hands_off(0):  # unlike other front ends' twins, its module is for the boundary
        return TileLowering(kernel, function).adapter()


def _is_worth_marking(recorder: Recorder, kernel: Any, config: ProbeConfig) -> bool:
    build, warnings = check(kernel, ProbeConfig(kernels=config.kernels))
    report_omissions(recorder, build)
    if not build.kernels:
        return False
    for warning in warnings:
        recorder.warn(f"{name_of(kernel)}: {warning}")
    for each in build.kernels:
        for effect in each.side_effects():
            recorder.warn(f"{each.name}: {effect}")
    return True
