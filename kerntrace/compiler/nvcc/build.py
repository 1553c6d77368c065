"""Builds as nvcc would, with the pass between its compiler and its assembler."""

from __future__ import annotations

import dataclasses
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kerntrace.common.files import INSTRUMENT_DIR, get_include, write_file
from kerntrace.common.text import encode
from kerntrace.compiler.cache import cached_build
from kerntrace.compiler.module import UNNAMED_SOURCE, InstrumentedModule
from kerntrace.compiler.nvcc import dependencies
from kerntrace.compiler.nvcc.command_line import INPUT, CommandLine
from kerntrace.compiler.nvcc.device_code import DeviceCode, source_name
from kerntrace.compiler.nvcc.steps import NvccPlan, Step
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.table import describe_module
from kerntrace.config import Auto, ProbeConfig, Route
from kerntrace.errors import CompileError, InstrumentError, KerntraceError
from kerntrace.ring_layout import LAYOUT_VERSION

_LEFT_TO_NVCC = "dryrun", "run", "clean-targets", "optix-ir"


def build_like_nvcc(
    nvcc: str, arguments: Sequence[str], config: ProbeConfig, warn: Callable[[str], None]
) -> int:
    """Return nvcc's exit status."""
    arguments = [*arguments, f"-I{get_include()}"]
    line = CommandLine([nvcc], arguments)
    with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
        plan = NvccPlan(line, folder)
        obstacle = _why_no_replay(line, plan)
        if plan.compiles and not obstacle:
            return _Replay(line, plan, config, warn).run()
    if plan.compiles:
        warn(f"{source_name(plan.compiles[0])} is built untraced: {obstacle}")
    status = subprocess.run([nvcc, *arguments]).returncode
    if plan.complaint and not status:
        warn(f"this is built untraced, as nvcc does not list its steps: {plan.complaint}")
    return status


def _why_no_replay(line: CommandLine, plan: NvccPlan) -> str | None:
    if found := [name for name in _LEFT_TO_NVCC if line.has(name)]:
        return f"--{found[0]} is left to nvcc"
    if any(step.tool == "--" for step in plan.steps) and not dependencies.is_asked_for(line):
        return "nvcc has a step that only it can take"
    return None


class _Replay:
    def __init__(
        self, line: CommandLine, plan: NvccPlan, config: ProbeConfig, warn: Callable[[str], None]
    ) -> None:
        self._line, self._plan, self._config, self._warn = line, plan, config, warn
        self._device_code: dict[str, DeviceCode] = {}  # by the PTX file
        self._said: set[str] = set()
        # Of the source at hand. Its host code is compiled last, and takes these along.
        self._kernels: set[str] = set()
        self._refusals: set[str] = set()

    def run(self) -> int:
        is_verbose = self._line.has("verbose")
        steps = {f"#$ {step.line}" for step in self._plan.steps}
        for line in self._plan.lines:
            if line not in steps and (is_verbose or not line.startswith("#$ ")):
                print(line, file=sys.stderr, flush=True)
        for step in self._plan.steps:
            if is_verbose:  # CMake learns the toolkit's layout from these
                print(f"#$ {step.line}", file=sys.stderr, flush=True)
            if status := self._take(step):
                return status
        return 0

    def _take(self, step: Step) -> int:
        if step.tool == "--":
            return self._write_dependencies(step)
        if step.tool == "rm":
            self._plan.run(step.line, quietly=True)
            return 0
        line = step.line
        if step.tool == "ptxas" and step.input(".ptx") in self._device_code:
            self._instrument(step.input(".ptx"), step)
        elif "-c" in step.words and step.input(".cudafe1.cpp"):
            line += f" -include {shlex.quote(self._write_hooks())}"
        status = self._plan.run(line).returncode
        if step.tool == "cicc" and not status:
            self._after_compiling(step)
        return status

    def _after_compiling(self, step: Step) -> None:
        try:
            code = DeviceCode.read(self._plan, step)
        except KerntraceError as error:
            self._refuse(source_name(step), error)
            return
        if code.marked is not None or self._config.auto is not Auto.OFF:
            self._device_code[step.output] = code
            assembled = (each.input(".ptx") for each in self._plan.steps if each.tool == "ptxas")
            if step.output not in assembled:
                self._instrument(step.output, None)

    def _instrument(self, path: str, assembly: Step | None) -> None:
        """Add probes for each target separately, so that each build is checked for its own card."""
        code = self._device_code[path]
        fields: dict[str, Any]
        try:
            build = cached_build(code.describe(self._plan, assembly, self._config.by(Route.PTX)))
            fields = describe_module(build, Origin(absolute=True))
            ptx, left_out = build.traced.ptx if build.kernels else code.plain, build.left_out
        except KerntraceError as error:
            fields = {"kernels": [], "warnings": [self._refuse(code.name, error)]}
            ptx, left_out = code.plain, []
        for warning in fields["warnings"]:
            self._say(warning)
        self._kernels.update(kernel["name"] for kernel in fields["kernels"])
        fields |= {
            "layout": LAYOUT_VERSION,
            "only": self._config.as_fields(),
            "left_out": left_out,
        }
        table = json.dumps(fields).encode()
        numbers = ",".join(map(str, table))
        ptx += f"\n.visible .global .align 1 .b8 kerntrace_table[{len(table)}] = {{{numbers}}};\n"
        write_file(Path(path), ptx.encode("ascii", errors="replace"))

    def _write_hooks(self) -> str:
        """A header for one source's host code: what it is to announce, and then the hooks."""
        about = json.dumps({"kernels": sorted(self._kernels), "warnings": sorted(self._refusals)})
        self._kernels, self._refusals = set(), set()
        literal = "".join(f"\\{byte:03o}" for byte in about.encode())
        header = Path(self._plan.folder, "hooks.h")
        write_file(
            header,
            f'#define KT_ABOUT_ "{literal}"\n'
            f"#define KT_CUDA_MAJOR_ {self._plan.ptxas().version[0]}\n".encode()
            + (INSTRUMENT_DIR / "launch_hooks.h").read_bytes(),
        )
        return str(header)

    def _write_dependencies(self, step: Step) -> int:
        at, inputs = self._plan.steps.index(step), self._line.values(INPUT)
        before = (word for each in self._plan.steps[:at] for word in each.words)
        source = [word for word in before if word in inputs][-1]
        path = step.line.partition("> ")[2]
        return dependencies.write(self._line, source, path, self._plan.folder)

    def _refuse(self, source: str, reason: KerntraceError) -> str:
        self._say(text := f"{source} is built untraced: {reason}")
        self._refusals.add(text)
        return text

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._warn(text)


def build_text(
    nvcc: Sequence[str], text: str, flags: Sequence[str], config: ProbeConfig, *, cooperative: bool
) -> InstrumentedModule:
    """Build a source in a string, for a front end that would have run `nvcc --cubin` on it."""
    with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
        source = Path(folder, "module.cu")
        write_file(source, encode(f'#line 1 "{UNNAMED_SOURCE}"\n{text}'))
        arguments = [*flags, f"-I{get_include()}", "--cubin", str(source), "-o", f"{folder}/cubin"]
        plan = NvccPlan(line := CommandLine(nvcc, arguments), folder)
        if len(plan.compiles) != 1:
            raise InstrumentError("nvcc does not take its options, or has several targets")
        if obstacle := _why_no_replay(line, plan):
            raise InstrumentError(obstacle)
        for step in plan.steps[: plan.steps.index(plan.compiles[0]) + 1]:
            if (done := plan.run(step.line, quietly=True)).returncode:
                raise CompileError(done.stderr.decode(errors="replace"))
        code = DeviceCode.read(plan, plan.compiles[0])
        assembly = next(step for step in plan.steps if step.tool == "ptxas")
        described = code.describe(plan, assembly, config)
    return cached_build(dataclasses.replace(described, cooperative=cooperative))
