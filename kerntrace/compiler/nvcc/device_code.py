"""One source's PTX for one target, without its markers and with them."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from kerntrace.common.text import decode
from kerntrace.compiler import options
from kerntrace.compiler.nvcc.steps import NvccPlan, Step
from kerntrace.compiler.ptx.build import PtxSource
from kerntrace.config import ProbeConfig
from kerntrace.errors import InstrumentError

_SIDE_OUTPUTS = ("--gen_c_file_name", "--stub_file_name", "--gen_device_file_name", "-o")
_LINE_MARKER = re.compile(rb'^# \d+ "(.*)".*$', re.MULTILINE)
_RELIES_ON_OCCUPANCY = re.compile(
    rb"\bcu(?:da)?(?:LaunchCooperativeKernel|LaunchAttributeCooperative|Occupancy)"
    rb"|CU_LAUNCH_ATTRIBUTE_COOPERATIVE"
)
_DECLARES_THOSE = re.compile(rb"/(?:cuda|cuda_(?:device_)?runtime(?:_api)?|driver_types)\.h$")


def source_name(compile_step: Step) -> str:
    return next(options.values(compile_step.words, "--orig_src_file_name"), "a file")


@dataclass(frozen=True)
class DeviceCode:
    name: str
    plain: str
    marked: str | None  # if it has markers
    relies_on_occupancy: bool

    @classmethod
    def read(cls, plan: NvccPlan, step: Step) -> DeviceCode:
        """Collect a file's PTX, once the step that compiles it has run."""
        if {"-olto", "-lto"}.intersection(step.words):
            raise InstrumentError(
                "kerntrace cannot take part in link-time optimisation; remove -dlto"
            )
        if {"--device-c", "--extensible-whole-program"}.intersection(step.words):
            raise InstrumentError(
                "kerntrace cannot link device code; remove -rdc=true, -dc or -ewp"
            )
        name, plain = source_name(step), decode(Path(step.output).read_bytes())
        earlier = plan.steps[: plan.steps.index(step)]
        preprocessed = (
            each.output for each in earlier if "-E" in each.words and name in each.words
        )
        relies = any(map(_relies_on_occupancy, preprocessed))
        return cls(name, plain, _compile_marked(plan, step), relies)

    def describe(self, plan: NvccPlan, assembly: Step | None, config: ProbeConfig) -> PtxSource:
        words = assembly.words[1:] if assembly else ["-lineinfo"]
        arch = next(options.values(words, "-arch"), "")
        files = (assembly.input(".ptx"), assembly.output, f"-arch={arch}") if assembly else ()
        flags = tuple(word for word in words if word not in (*files, "-o", "-v", "--verbose"))
        arch = arch if arch.startswith("sm_") else ""  # nvcc has PTX for later GPUs checked, too
        both = self.plain, self.marked or self.plain
        return PtxSource(*both, arch, plan.ptxas(), flags, self.relies_on_occupancy, config)


def _relies_on_occupancy(preprocessed: str) -> bool:
    """Whether host code launches cooperatively, or asks how many blocks fit.

    With fewer on an SM, the first would fail. The second would size its grid differently, as CUB's
    reductions do, and so add in another order.
    """
    _, *parts = _LINE_MARKER.split(Path(preprocessed).read_bytes())
    return any(
        _RELIES_ON_OCCUPANCY.search(text) and not _DECLARES_THOSE.search(file)
        for file, text in zip(parts[::2], parts[1::2], strict=True)
    )


def _compile_marked(plan: NvccPlan, step: Step) -> str | None:
    """Repeat a compile with the markers on, into files of its own. Nothing if there are none."""
    source = step.input(".ii")
    if b"kerntrace.cuh" not in Path(source).read_bytes():
        return None
    (preprocess,) = (each for each in plan.steps if each.output == source)
    marked = os.path.join(plan.folder, "marked")
    line = step.line.replace(source, f"{marked}.ii")
    if any(map(os.path.exists, options.values(step.words, "--module_id_file_name"))):
        line = line.replace(" --gen_module_id_file ", " ")  # local symbols' names hold that id
    for number, name in enumerate(_SIDE_OUTPUTS):
        line = re.sub(rf' {name} "[^"]*"', f" {name} {shlex.quote(f'{marked}.{number}')}", line)
    for each in (f"{preprocess.line.replace(source, f'{marked}.ii')} -DKERNTRACE_ENABLED", line):
        if (done := plan.run(each, quietly=True)).returncode:
            log = done.stderr.decode(errors="replace").strip()
            raise InstrumentError(f"it compiles only with its markers off:\n{log}")
    return decode(Path(f"{marked}.{len(_SIDE_OUTPUTS) - 1}").read_bytes())
