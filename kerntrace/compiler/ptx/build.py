"""Builds a module twice, without and with probes, and checks the one against the other."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kerntrace.common.files import get_include
from kerntrace.common.symbols import demangle
from kerntrace.common.threads import meanwhile
from kerntrace.compiler import options, tools
from kerntrace.compiler.includes import Headers, scan_own_headers
from kerntrace.compiler.module import UNNAMED_SOURCE, Binary, InstrumentedModule, RoundingChange
from kerntrace.compiler.ptx import probes, rounding
from kerntrace.compiler.ptx.instrument import Instrumented, instrument
from kerntrace.compiler.ptx.reader import Edit, Module, read_ptx
from kerntrace.compiler.ptx.spinning import kernels_that_spin
from kerntrace.compiler.resources import (
    KernelReport,
    Resources,
    read_resources,
)
from kerntrace.config import DEFAULT_CONFIG, Auto, ProbeConfig
from kerntrace.errors import CompileError, InstrumentError, MissingToolError
from kerntrace.recording.sites import RESUME, Site

_VARIABLE = re.compile(r"(?:\.\w+\s+)*?\.(global|const)\s[^=]*?([A-Za-z_$][\w$]*)\s*(?:[\[=]|$)")


@dataclass(frozen=True)
class Source:
    """CUDA C++, with NVRTC's options."""

    text: str
    arch: str
    options: tuple[str, ...] = ()
    name_expressions: tuple[str, ...] = ()
    file_name: str = UNNAMED_SOURCE
    cooperative: bool = False  # all its blocks must be resident at once
    config: ProbeConfig = DEFAULT_CONFIG


@dataclass(frozen=True)
class PtxSource:
    """What another compiler has made of a module, without its markers and with them."""

    plain: str
    marked: str
    arch: str  # or nothing, for the PTX's own
    ptxas: tools.Ptxas
    flags: tuple[str, ...]
    cooperative: bool = False
    config: ProbeConfig = DEFAULT_CONFIG
    names: tuple[tuple[str, str], ...] = ()  # as the user knows them, each with its symbol
    dynamic_shared: int = 0  # where every launch has the same


def standalone_source(
    text: str, arch: str, flags: Sequence[str], file: Path | None, names: Sequence[str] = ()
) -> Source:
    """A source that no front end has chosen options for."""
    has_standard = any(options.values(flags, "-std", "--std"))
    defaults = ["--device-as-default-execution-space", *(() if has_standard else ["-std=c++17"])]
    every = (*flags, *defaults, *tools.toolkit_includes())
    return Source(text, arch, every, tuple(names), str(file) if file else UNNAMED_SOURCE)


def compile_source(source: Source, *, traced: bool) -> tools.Ptx:
    flags = [*options.for_nvrtc(source.options, source.arch), f"-I{get_include()}"]
    flags += [] if options.is_debug(flags) else ["-lineinfo"]
    flags += ["-DKERNTRACE_ENABLED"] if traced else []
    headers = _own_headers(source).without_bom
    return tools.compile_to_ptx(
        source.text, source.file_name, flags, source.name_expressions, headers
    )


def build_untraced(source: Source) -> tuple[str, tools.Cubin]:
    ptx = compile_source(source, traced=False).text
    ptxas = tools.find_ptxas(tools.nvrtc_version())
    return ptx, ptxas.assemble(ptx, read_ptx(ptx).target, options.for_ptxas(source.options))


def build_source(
    source: Source, from_ptx: Callable[[PtxSource], InstrumentedModule] | None = None
) -> InstrumentedModule:
    """Raise CompileError if the source is at fault, and InstrumentError if tracing is."""
    ptxas = tools.find_ptxas(tools.nvrtc_version())
    if source.config.auto is not Auto.OFF and not _own_headers(source).may_have_markers:
        plain = marked = compile_source(source, traced=False)
    else:
        plain, marked = _compile_both(source)
    flags, names = tuple(options.for_ptxas(source.options)), tuple(plain.lowered_names.items())
    settings = source.cooperative, source.config, names
    build = (from_ptx or build_ptx)(PtxSource(plain.text, marked.text, "", ptxas, flags, *settings))
    return dataclasses.replace(build, log=plain.log)


def _own_headers(source: Source) -> Headers:
    folder = os.path.dirname(source.file_name)
    return scan_own_headers(source.text, source.options, folder)


def _compile_both(source: Source) -> tuple[tools.Ptx, tools.Ptx]:
    with meanwhile(lambda: compile_source(source, traced=True)) as compiling:
        plain = compile_source(source, traced=False)
        try:
            return plain, compiling.result()
        except CompileError as error:
            raise InstrumentError(f"it compiles only with its markers off:\n{error}") from error


def standalone_ptx(ptx: str, arch: str, config: ProbeConfig = DEFAULT_CONFIG) -> PtxSource:
    """PTX that already holds its marker comments."""
    return PtxSource(
        ptx, ptx, arch, tools.find_ptxas(), tuple(options.for_ptxas([])), config=config
    )


def build_ptx(source: PtxSource) -> InstrumentedModule:
    marked = read_ptx(source.marked)
    plain = marked if source.plain == source.marked else read_ptx(source.plain)
    return _Builder(source, marked).build(plain)


@dataclass(frozen=True)
class _Attempt:
    """The traced build, with some choice of register caps and of repairs to its rounding."""

    caps: dict[str, int]
    result: Instrumented
    cubin: tools.Cubin

    @functools.cached_property
    def resources(self) -> dict[str, Resources]:
        return read_resources(self.cubin.log)


class _Builder:
    def __init__(self, source: PtxSource, marked: Module) -> None:
        self._arch, self._marked = source.arch or marked.target, marked
        self._assemble = functools.partial(
            source.ptxas.assemble, arch=self._arch, options=source.flags
        )
        self._cooperative, self._config = source.cooperative, source.config
        self._dynamic_shared = source.dynamic_shared
        self._kernels = {kernel.name: kernel for kernel in marked.kernels}
        self._lowered_names = dict(source.names)
        self._names = {symbol: name for name, symbol in source.names}

    def build(self, plain: Module) -> InstrumentedModule:
        with meanwhile(lambda: self._attempt({})) as first_attempt:
            untraced = self._assemble(plain.text)
            attempt = first_attempt.result()
        before, spinning = read_resources(untraced.log), kernels_that_spin(plain)
        if strangers := set(attempt.result.kernels) - set(before):
            raise InstrumentError(f"{min(strangers)} exists only when KERNTRACE_ENABLED is defined")

        def reports(attempt: _Attempt) -> list[KernelReport]:
            return [
                KernelReport(
                    symbol,
                    self._name(symbol),
                    self._arch,
                    self._kernels[symbol].block_limit,
                    before[symbol],
                    attempt.resources[symbol],
                    self._kernels[symbol].has_fixed_block,
                    self._dynamic_shared,
                    self._cooperative or symbol in spinning,
                )
                for symbol in attempt.result.kernels
            ]

        attempt = self._cap_registers(attempt, reports)
        changed: list[rounding.Line] = []
        unchecked = ""
        if attempt.result.kernels:
            try:
                check = RoundingCheck(plain, untraced.image, self._marked)
                attempt, changed = self._keep_rounding(attempt, check)
            except MissingToolError as error:
                unchecked = str(error)
        for kernel in reports(attempt):
            if kernel.traced.registers > kernel.most_registers(keep_occupancy=False):
                raise InstrumentError(
                    f"with probes, {kernel.name} needs {kernel.traced.registers} registers instead "
                    f"of {kernel.untraced.registers}, and could no longer launch as it does now"
                )
        return InstrumentedModule(
            untraced=Binary(untraced.image, plain.text),
            traced=Binary(attempt.cubin.image, attempt.result.ptx),
            sites=attempt.result.sites,
            kernels=reports(attempt),
            rounding_changes=[_blame(line, attempt.result.sites) for line in changed],
            rounding_unchecked=unchecked,
            variables=module_variables(plain),
            lowered_names=self._lowered_names,
            left_out=list(map(self._name, attempt.result.left_out)),
            takes_turns=attempt.result.takes_turns,
        )

    def _name(self, symbol: str) -> str:
        return self._names.get(symbol) or demangle(symbol)

    def _attempt(self, caps: dict[str, int], repairs: Sequence[Edit] = ()) -> _Attempt:
        edits = list(repairs)
        for symbol, registers in caps.items():
            brace = self._kernels[symbol].open_brace
            edits.append(Edit(brace, brace, probes.fenced(f"\t.maxnreg {registers}\n")))
        result = instrument(self._marked, edits, self._config, self._names)
        try:
            return _Attempt(caps, result, self._assemble(result.ptx))
        except CompileError as error:
            raise InstrumentError(f"ptxas rejects it with probes:\n{error}") from error

    def _cap_registers(
        self, attempt: _Attempt, reports: Callable[[_Attempt], list[KernelReport]]
    ) -> _Attempt:
        """Keep each kernel able to launch at any cost, and its occupancy if that costs nothing."""
        free = reports(attempt)
        needed, wanted = (
            {
                kernel.symbol: most
                for kernel in free
                if kernel.traced.registers > (most := kernel.most_registers(keep_occupancy=keep))
            }
            for keep in (False, True)
        )
        if wanted != needed:
            with contextlib.suppress(InstrumentError):
                attempt = self._attempt(wanted)
                needed |= {
                    kernel.symbol: wanted[kernel.symbol]
                    for kernel in reports(attempt)
                    if kernel.symbol in wanted and not kernel.side_effects()
                }
        return attempt if attempt.caps == needed else self._attempt(needed)

    def _keep_rounding(
        self, attempt: _Attempt, check: RoundingCheck
    ) -> tuple[_Attempt, list[rounding.Line]]:
        changed = check.changed_lines(attempt.cubin.image)
        if repairs := rounding.fuse_again(self._marked, changed):
            repaired = self._attempt(attempt.caps, repairs)
            still_changed = check.changed_lines(repaired.cubin.image)
            if set(still_changed) < set(changed):
                return repaired, still_changed
        return attempt, changed


class RoundingCheck:
    """Compares PTX where that settles the matter, since disassembling takes most of a second."""

    def __init__(self, plain: Module, untraced: bytes, marked: Module) -> None:
        self._plain, self._untraced, self._marked = plain, untraced, marked
        self._undecided = rounding.undecided_lines(plain) | rounding.undecided_lines(marked)

    def changed_lines(self, traced: bytes) -> list[rounding.Line]:
        if self._undecided:
            with meanwhile(lambda: tools.disassemble(traced)) as listing:
                before, after = self._untraced_census, rounding.count_machine_code(listing.result())
        else:
            before, after = map(rounding.count_ptx, (self._plain, self._marked))
        return rounding.changed_lines(before, after, self._undecided)

    @functools.cached_property
    def _untraced_census(self) -> rounding.Census:
        return rounding.count_machine_code(tools.disassemble(self._untraced))


def _blame(changed: rounding.Line, sites: list[Site]) -> RoundingChange:
    file, line = changed

    def distance(index: int) -> tuple[bool, bool, int]:
        site = sites[index]
        return os.path.basename(site.file) != file, site.line > line, abs(site.line - line)

    nearest = min(
        (at for at, site in enumerate(sites) if site != RESUME), key=distance, default=None
    )
    if nearest is None:
        return RoundingChange(file, line, None)
    same_file = os.path.basename(sites[nearest].file) == file
    return RoundingChange(sites[nearest].file if same_file else file, line, nearest)


def module_variables(module: Module) -> dict[str, str]:
    """Name the variables that two builds would not share: those in use, less constant tables."""
    mentions = Counter(re.findall(r"[\w$]+", module.text))
    return {
        match[2]: match[1]
        for match in map(_VARIABLE.match, module.directives)
        if match and mentions[match[2]] > 1
        if not match[2].startswith(("$", "__cudart", "__unnamed"))
    }
