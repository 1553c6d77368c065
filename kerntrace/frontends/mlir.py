"""Markers for compilers that build MLIR, and hand the driver machine code.

Those give no chance to make a twin. So the program's own build gets the markers that kerntrace.cuh
has under plain nvcc, which do nothing until the driver's boundary probes them.
"""

from __future__ import annotations

import hashlib
import os
from typing import Any

from kerntrace.compiler.ptx.markers import constraint_for
from kerntrace.compiler.sass.encoding import is_understood_arch
from kerntrace.compiler.sass.markers import FRONT_END_SITE, HAS_MARKERS
from kerntrace.compiler.sass.marking import description_of, inline_marker
from kerntrace.frontends import boundary
from kerntrace.protocol import MARKERS_VARIABLE
from kerntrace.recording.sites import Site

_GLOBAL_MEMORY = 1  # an address space


def why_no_markers(arch: str = "sm_90") -> str:
    """Why nothing could record the markers of a kernel for this card, or nothing."""
    if not is_understood_arch(arch):
        return f"markers need an sm_90 card, and the kernel is for {arch}"
    if not boundary.is_present() and os.environ.get(MARKERS_VARIABLE) != "1":
        return "markers need `kerntrace run` on a GPU, without --route ptx or --in-process"
    return ""


class MarkerWriter:
    """Adds markers to one module. Each library has its own `ir` and `llvm` bindings."""

    def __init__(self, ir: Any, llvm: Any, module: Any) -> None:
        self._ir, self._llvm, self._module = ir, llvm, module

    def write(self, site: Site, *payload: Any) -> None:
        """Put a marker at the current insertion point."""
        text = description_of(site)
        name = f"{FRONT_END_SITE}_{hashlib.sha256(text).hexdigest()[:16]}"
        # The assembly never uses the two addresses, but they keep their variables in the module.
        operands = [self._address_of(HAS_MARKERS, b"\0"), self._address_of(name, text), *payload]
        constraints = ["l", "l", *([constraint_for(site.payload.value)] if site.payload else [])]
        assembly = inline_marker(site, "$2")
        self._llvm.inline_asm(
            None, operands, assembly, ",".join(constraints), has_side_effects=True
        )

    def _address_of(self, name: str, data: bytes) -> Any:
        ir, llvm = self._ir, self._llvm
        if name not in ir.SymbolTable(self._module):
            llvm.GlobalOp(
                ir.Type.parse(f"!llvm.array<{len(data)} x i8>"),
                name,
                ir.Attribute.parse("#llvm.linkage<weak>"),  # modules may be linked together
                value=ir.StringAttr.get(data),
                addr_space=_GLOBAL_MEMORY,
                ip=ir.InsertionPoint.at_block_begin(self._module.regions[0].blocks[0]),
            )
        return llvm.mlir_addressof(ir.Type.parse(f"!llvm.ptr<{_GLOBAL_MEMORY}>"), name)
