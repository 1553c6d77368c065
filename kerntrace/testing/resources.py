"""What probes cost a kernel in registers and occupancy. Needs no GPU."""

from __future__ import annotations

import dataclasses
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerntrace.common.text import decode
from kerntrace.compiler.cache import cached_build
from kerntrace.compiler.module import InstrumentedModule
from kerntrace.compiler.options import DEFAULT_ARCH, read_arch
from kerntrace.compiler.origin import Origin, user_files
from kerntrace.compiler.ptx.build import standalone_source
from kerntrace.config import DEFAULT_CONFIG
from kerntrace.errors import CompileError, DeclinedError, InstrumentError


def assert_resources(
    source: str | os.PathLike[str] | Any,
    *,
    arch: str = DEFAULT_ARCH,
    max_extra_registers: int | None = None,
    options: Sequence[str] = (),
    name_expressions: Sequence[str] = (),
    block: int | Sequence[int] | None = None,
    shared_mem: int = 0,
) -> None:
    """Fail if tracing adds spills, loses occupancy, serialises wgmma or changes rounding.

    `source` is CUDA text, or a `Path` to it. Give the launch's `block` and `shared_mem` to have
    occupancy judged for that launch. Otherwise its launch bounds, or registers alone, count.

    It may also be a compiled TileLang kernel or a `PrimFunc`. Then this fails too if the kernel
    would run without its markers, or TileLang leaves a range empty.
    """
    __tracebackhide__ = True
    if isinstance(source, str | os.PathLike):
        build, problems = _build_cuda(source, read_arch(arch), options, name_expressions)
    elif options or name_expressions or shared_mem:
        raise TypeError("a TileLang kernel has its own options and shared memory; leave them out")
    else:
        build, problems = _build_tilelang(source, read_arch(arch))
    if not build.kernels:
        raise InstrumentError(
            "no kernel in the source has a marker, so there is nothing to check; "
            "if the kernels are templates, list them in name_expressions"
        )
    threads = math.prod(block) if isinstance(block, Sequence) else block
    for kernel in build.kernels:
        shape: dict[str, Any] = {"block_limit": threads, "has_fixed_block": True} if threads else {}
        shape["dynamic_shared"] = shared_mem or kernel.dynamic_shared
        effects = dataclasses.replace(kernel, **shape).side_effects()
        before, after = kernel.untraced.registers, kernel.traced.registers
        if max_extra_registers is not None and after - before > max_extra_registers:
            effects.append(
                f"tracing adds {after - before} registers ({before} -> {after}), "
                f"and the limit is {max_extra_registers}"
            )
        problems += [f"{kernel.name}: {effect}" for effect in effects]
    if problems:
        raise AssertionError("\n".join(problems))


def _build_cuda(
    source: str | os.PathLike[str], arch: str, options: Sequence[str], names: Sequence[str]
) -> tuple[InstrumentedModule, list[str]]:
    file = None if isinstance(source, str) else Path(source)
    text = decode(file.read_bytes()) if file else str(source)
    origin = Origin(text, user_files())
    try:
        # CuPy flushes denormals, which can change the register count.
        build = cached_build(standalone_source(text, arch, ("-ftz=true", *options), file, names))
    except (CompileError, InstrumentError) as error:
        raise type(error)(origin.translate_log(str(error))) from None
    return build, origin.rounding_warnings(build)


def _build_tilelang(kernel: Any, arch: str) -> tuple[InstrumentedModule, list[str]]:
    __tracebackhide__ = True
    if "tilelang" not in sys.modules:
        raise TypeError("give CUDA text, a Path to it, or a TileLang kernel")
    from kerntrace.frontends.tilelang_checks import as_kernel, check

    try:
        return check(as_kernel(kernel, arch), DEFAULT_CONFIG)
    except DeclinedError as error:
        raise AssertionError(f"it would run untraced: {error}") from None
