"""`kerntrace compile` of a Python file with TileLang kernels."""

from __future__ import annotations

import importlib.util
import inspect
import json
import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kerntrace.cli.compile_report import show_build
from kerntrace.common.messages import print_warning
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import CompileError, InstrumentError, KerntraceError, MissingToolError

_REMEDY = "compile it at the top level, as in `kernel = {}.compile(...)`"


def report_kernels(file: Path, arch: str, auto: Auto) -> None:
    """Import the file, and report on each kernel among its globals."""
    if b"tilelang" not in file.read_bytes():
        raise KerntraceError(f"only TileLang's kernels are compiled from Python; {file} has none")
    if not importlib.util.find_spec("tilelang"):
        raise MissingToolError("TileLang is not installed; install it with: pip install tilelang")
    os.environ["TILELANG_DEFAULT_TARGET"] = json.dumps({"kind": "cuda", "arch": arch})
    from kerntrace.frontends import tilelang_checks, tilelang_lowering, tilelang_markers

    tilelang_markers.check_version()
    tilelang_lowering.hook_passes()
    sys.path.insert(0, str(file.resolve().parent))
    try:
        found = dict(_kernels_among(runpy.run_path(str(file.resolve()))))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{each.lineno}" for each in frames if each.filename == str(file.resolve())]
        raise CompileError(
            f"{file}{''.join(lines[-1:])}: {type(error).__name__}: {error}\nThis command imports "
            'the file, so keep what needs a GPU under `if __name__ == "__main__"`'
        ) from None
    if not found:
        raise KerntraceError(f"{file} has no kernel to report on; {_REMEDY.format('function')}")
    for name, each in found.items():
        try:
            kernel = tilelang_checks.as_kernel(each, arch)
            build, warnings = tilelang_checks.check(kernel, ProbeConfig(auto=auto))
        except InstrumentError as error:
            raise InstrumentError(f"{name} would run untraced: {error}") from None
        show_build(build, arch)
        for warning in warnings:
            print_warning(f"{name}: {warning}")


def _kernels_among(names: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    import tilelang
    from tilelang.autotuner.tuner import AutoTuneImpl
    from tilelang.jit import JITImpl

    for name, value in names.items():
        if isinstance(value, tilelang.JITKernel | tilelang.tvm.tirx.PrimFunc):
            yield name, value
        elif isinstance(value, AutoTuneImpl):
            remedy = _REMEDY.format(f"{name}.jit_impl")
            print_warning(f"{name} is left out, as tuning needs a GPU; {remedy}")
        elif isinstance(value, JITImpl):
            defaults = [each.default for each in value.signature.parameters.values()]
            if all(each is not inspect.Parameter.empty for each in defaults):
                yield name, value.compile()
            else:
                print_warning(f"{name} is left out, as it needs arguments; {_REMEDY.format(name)}")
