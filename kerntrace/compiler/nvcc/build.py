"""Builds as nvcc would, with the pass between its compiler and its assembler."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from kerntrace.common.files import INSTRUMENT_DIR, get_include
from kerntrace.common.text import decode, encode
from kerntrace.compiler import options
from kerntrace.compiler.cache import cached_build
from kerntrace.compiler.module import UNNAMED_SOURCE, InstrumentedModule
from kerntrace.compiler.nvcc.steps import NvccPlan, Step
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.ptx.build import PtxSource
from kerntrace.compiler.table import describe_module
from kerntrace.config import ProbeConfig
from kerntrace.errors import CompileError, InstrumentError, KerntraceError
from kerntrace.ring_layout import LAYOUT_VERSION

_DEPENDENCIES = {
    "-MD": "-M",
    "-MMD": "-MM",
    "--generate-dependencies-with-compile": "-M",
    "--generate-nonsystem-dependencies-with-compile": "-MM",
}
_NOT_FOR_TRACING = (
    "--dryrun",
    "-dryrun",
    "--run",
    "-run",
    "--clean-targets",
    "-clean",
    "--optix-ir",
    "-optix-ir",
)
_SIDE_OUTPUTS = ("--gen_c_file_name", "--stub_file_name", "--gen_device_file_name", "-o")


def build_like_nvcc(
    nvcc: str, arguments: Sequence[str], config: ProbeConfig, warn: Callable[[str], None]
) -> int:
    """Return nvcc's exit status."""
    arguments = [*arguments, f"-I{get_include()}"]
    with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
        plan = NvccPlan([nvcc], _with_lines(arguments), folder)
        compiles = [step for step in plan.steps if step.tool == "cicc"]
        obstacle = _obstacle(arguments, plan, compiles) if compiles else None
        if compiles and not obstacle:
            return _Replay(nvcc, arguments, plan, config, warn).run()
    if obstacle:
        warn(f"{_source_name(compiles[0])} is built untraced: {obstacle}")
    return subprocess.run([nvcc, *arguments]).returncode


def _with_lines(arguments: Sequence[str]) -> list[str]:
    """Waits are named by their lines, and rounding is checked by them. The code stays the same."""
    return [*arguments, *["-lineinfo"] * (not options.is_debug(arguments))]


def _obstacle(arguments: Sequence[str], plan: NvccPlan, compiles: list[Step]) -> str | None:
    words = {word for step in compiles for word in step.words}
    if words & {"-olto", "-lto"}:
        return "kerntrace cannot take part in link-time optimisation; remove -dlto"
    if words & {"--device-c", "--extensible-whole-program"}:
        return "kerntrace cannot link device code; remove -rdc=true, -dc or -ewp"
    if found := set(arguments).intersection(_NOT_FOR_TRACING):
        return f"{min(found)} is left to nvcc"
    if any(step.tool == "--" for step in plan.steps) and _DEPENDENCIES.keys().isdisjoint(arguments):
        return "nvcc has a step that only it can take"
    return None


def _source_name(compile_step: Step) -> str:
    return next(options.values(compile_step.words, "--orig_src_file_name"), "a file")


@dataclasses.dataclass(frozen=True)
class _Compiled:
    name: str
    plain: str
    marked: str


class _Replay:
    def __init__(
        self,
        nvcc: str,
        arguments: list[str],
        plan: NvccPlan,
        config: ProbeConfig,
        warn: Callable[[str], None],
    ) -> None:
        self._nvcc, self._arguments, self._plan, self._config = nvcc, arguments, plan, config
        self._warn = warn
        self._compiled: dict[str, _Compiled] = {}  # by the PTX file
        self._said: set[str] = set()

    def run(self) -> int:
        is_verbose = not {"-v", "--verbose"}.isdisjoint(self._arguments)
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
        if step.tool == "ptxas" and step.input(".ptx") in self._compiled:
            self._instrument(step.input(".ptx"), step)
        elif "-c" in step.words and step.input(".cudafe1.cpp"):
            line += f" -include {shlex.quote(str(INSTRUMENT_DIR / 'launch_hooks.h'))}"
        status = self._plan.run(line).returncode
        if step.tool == "cicc" and not status:
            self._after_compiling(step)
        return status

    def _after_compiling(self, step: Step) -> None:
        name, plain = _source_name(step), decode(Path(step.output).read_bytes())
        try:
            marked = _compile_marked(self._plan, step)
        except KerntraceError as error:
            self._say(f"{name} is built untraced: {error}")
            return
        if marked is not None or self._config.auto:
            self._compiled[step.output] = _Compiled(name, plain, marked or plain)
            assembled = (each.input(".ptx") for each in self._plan.steps if each.tool == "ptxas")
            if step.output not in assembled:
                self._instrument(step.output, None)

    def _instrument(self, path: str, assembly: Step | None) -> None:
        """Each target gets a build that has been checked for it."""
        compiled = self._compiled[path]
        try:
            build = cached_build(_describe(self._plan, compiled, assembly, self._config))
            fields = describe_module(build, Origin(absolute=True))
            ptx = build.traced.ptx if build.kernels else compiled.plain
            left_out = build.left_out
        except KerntraceError as error:
            fields = {"kernels": [], "warnings": [f"{compiled.name} is built untraced: {error}"]}
            ptx, left_out = compiled.plain, []
        for warning in fields["warnings"]:
            self._say(warning)
        fields |= {
            "layout": LAYOUT_VERSION,
            "only": dataclasses.astuple(self._config),
            "left_out": left_out,
        }
        table = json.dumps(fields).encode()
        numbers = ",".join(map(str, table))
        ptx += f"\n.visible .global .align 1 .b8 kerntrace_table[{len(table)}] = {{{numbers}}};\n"
        Path(path).write_bytes(ptx.encode("ascii", errors="replace"))

    def _write_dependencies(self, step: Step) -> int:
        """That step is nvcc's own, so have it take no other."""
        arguments, words = [], iter(self._arguments)
        for word in words:
            if word in ("-o", "--output-file"):
                next(words, None)
            elif word not in ("-c", "--compile", "-ptx", "--ptx", "-cubin", "--cubin", "-v"):
                arguments += [_DEPENDENCIES.get(word, word)] * (
                    not word.startswith(("-o=", "--output-file="))
                )
        if not any(options.values(arguments, "-MT", "--dependency-target-name")):
            arguments += [
                "-MT",
                next(
                    options.values(self._arguments, "-o", "--output-file"),
                    self._plan.steps[-1].output,
                ),
            ]
        if not any(options.values(arguments, "-MF", "--dependency-output")):
            arguments += ["-MF", step.line.partition("> ")[2]]
        return subprocess.run([self._nvcc, *arguments]).returncode

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._warn(text)


def _compile_marked(plan: NvccPlan, step: Step) -> str | None:
    """Repeat a compile with the markers on, into files of its own. Nothing if there are none."""
    source = step.input(".ii")
    if b"kerntrace.cuh" not in Path(source).read_bytes():
        return None
    (preprocess,) = (each for each in plan.steps if each.output == source)
    marked = os.path.join(plan.environment["TMPDIR"], "marked")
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


def _describe(
    plan: NvccPlan, compiled: _Compiled, assembly: Step | None, config: ProbeConfig
) -> PtxSource:
    words = assembly.words[1:] if assembly else ["-lineinfo"]
    arch = next(options.values(words, "-arch"), "")
    files = (assembly.input(".ptx"), assembly.output, f"-arch={arch}") if assembly else ()
    flags = tuple(word for word in words if word not in (*files, "-o", "-v", "--verbose"))
    arch = arch if arch.startswith("sm_") else ""  # nvcc has PTX for later GPUs checked, too
    return PtxSource(compiled.plain, compiled.marked, arch, plan.ptxas(), flags, config=config)


def build_text(
    nvcc: Sequence[str], text: str, flags: Sequence[str], config: ProbeConfig, *, cooperative: bool
) -> InstrumentedModule:
    """For a front end that would have run `nvcc --cubin` on a source held in a string."""
    with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
        source = Path(folder, "module.cu")
        source.write_bytes(encode(f'#line 1 "{UNNAMED_SOURCE}"\n{text}'))
        arguments = [*flags, f"-I{get_include()}", "--cubin", str(source), "-o", f"{folder}/cubin"]
        plan = NvccPlan(nvcc, _with_lines(arguments), folder)
        compiles = [step for step in plan.steps if step.tool == "cicc"]
        if len(compiles) != 1:
            raise InstrumentError("nvcc does not take its options, or has several targets")
        if obstacle := _obstacle(arguments, plan, compiles):
            raise InstrumentError(obstacle)
        for step in plan.steps[: plan.steps.index(compiles[0]) + 1]:
            if (done := plan.run(step.line, quietly=True)).returncode:
                raise CompileError(done.stderr.decode(errors="replace"))
        plain = decode(Path(compiles[0].output).read_bytes())
        compiled = _Compiled("", plain, _compile_marked(plan, compiles[0]) or plain)
        assembly = next(step for step in plan.steps if step.tool == "ptxas")
        described = _describe(plan, compiled, assembly, config)
    return cached_build(dataclasses.replace(described, cooperative=cooperative))
