"""The modules that a run or a capture has loaded."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any

from kerntrace.errors import InstrumentError
from kerntrace.recording.format import KernelInfo, ModuleInfo
from kerntrace.recording.sites import Site
from kerntrace.recording.snippets import SnippetKeeper
from kerntrace.recording.writer import RecordingWriter
from kerntrace.ring_layout import MAX_KERNEL_ID


class ModuleTable:
    """Gives kernels their ids. A cubin that is loaded again keeps the ones it has."""

    def __init__(self, keeper: SnippetKeeper | None = None) -> None:
        self._keeper = keeper
        self._modules: dict[str, ModuleInfo] = {}
        self._next_id = 1
        self.without_side_rings: set[int] = set()  # kernels, by their ids
        self._lock = threading.Lock()

    def add(self, table: dict[str, Any], to: RecordingWriter | None) -> int:
        """Return the first kernel's id."""
        digest, kernels = table["digest"], [KernelInfo(**kernel) for kernel in table["kernels"]]
        sites = [Site.from_fields(site) for site in table["sites"]]
        with self._lock:
            if digest not in self._modules:
                if self._next_id + len(kernels) - 1 > MAX_KERNEL_ID:
                    raise InstrumentError(f"a recording holds at most {MAX_KERNEL_ID:,} kernels")
                self._modules[digest] = self._with_source(
                    ModuleInfo(self._next_id, kernels, sites), table
                )
                if not table.get("uses_side_rings", True):
                    self.without_side_rings.update(
                        range(self._next_id, self._next_id + len(kernels))
                    )
                self._next_id += len(kernels)
                if to:
                    to.add_module(self._modules[digest])
            return self._modules[digest].first_kernel_id

    def _with_source(self, module: ModuleInfo, table: dict[str, Any]) -> ModuleInfo:
        """What an earlier kerntrace has built describes none."""
        if not (keeper := self._keeper):
            return module
        code = zip(module.kernels, table.get("code", ()), strict=False)
        return dataclasses.replace(
            module,
            files=keeper.keep(module.sites, table.get("files", {})),
            code=[keeper.keep_code(kernel.name, each) for kernel, each in code],
        )

    def modules(self) -> list[ModuleInfo]:
        with self._lock:
            return list(self._modules.values())
