"""What whoever owns the rings must be told of a module."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

from kerntrace.compiler.module import InstrumentedModule
from kerntrace.compiler.origin import Origin


def describe_module(build: InstrumentedModule, origin: Origin) -> dict[str, Any]:
    """Give a module's table as JSON. Built programs carry it, so fields can only be added."""
    kernels = [
        {
            "name": each.name,
            "untraced_registers": each.untraced.registers,
            "traced_registers": each.traced.registers,
            "side_effects": [*each.side_effects(), *each.gaps],
        }
        for each in build.kernels
    ]
    placed = origin.sites(build)
    sites = list(map(dataclasses.asdict, placed))
    names = ", ".join(each.name for each in build.kernels)
    return {
        "digest": hashlib.sha256(build.traced.cubin + ascii((kernels, sites)).encode()).hexdigest(),
        "kernels": kernels,
        "sites": sites,
        "uses_side_rings": not build.is_machine_code,
        "files": origin.describe_files(placed),
        "code": [list(map(dataclasses.asdict, each.code)) for each in build.kernels],
        "warnings": [f"{names}: {each}" for each in origin.rounding_warnings(build)],
    }
