"""What probes cost a kernel in registers and occupancy. Needs no GPU."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerntrace.common.text import decode
from kerntrace.compiler.cache import cached_build
from kerntrace.compiler.options import DEFAULT_ARCH, read_arch
from kerntrace.compiler.origin import Origin, user_files
from kerntrace.compiler.ptx.build import standalone_source
from kerntrace.errors import CompileError, InstrumentError


def assert_resources(
    source: str | os.PathLike[str],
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
    """
    __tracebackhide__ = True
    file = None if isinstance(source, str) else Path(source)
    text = decode(file.read_bytes()) if file else str(source)
    origin = Origin(text, user_files())
    try:
        # CuPy flushes denormals, which can change the register count.
        flags = ("-ftz=true", *options)
        build = cached_build(
            standalone_source(text, read_arch(arch), flags, file, name_expressions)
        )
    except (CompileError, InstrumentError) as error:
        raise type(error)(origin.translate_log(str(error))) from None
    if not build.kernels:
        raise InstrumentError(
            "no kernel in the source has a marker, so there is nothing to check; "
            "if the kernels are templates, list them in name_expressions"
        )
    threads = math.prod(block) if isinstance(block, Sequence) else block
    problems = origin.rounding_warnings(build)
    for kernel in build.kernels:
        shape: dict[str, Any] = {"block_limit": threads, "has_fixed_block": True} if threads else {}
        effects = dataclasses.replace(kernel, dynamic_shared=shared_mem, **shape).side_effects()
        before, after = kernel.untraced.registers, kernel.traced.registers
        if max_extra_registers is not None and after - before > max_extra_registers:
            effects.append(
                f"tracing adds {after - before} registers ({before} -> {after}), "
                f"and the limit is {max_extra_registers}"
            )
        problems += [f"{kernel.name}: {effect}" for effect in effects]
    if problems:
        raise AssertionError("\n".join(problems))
