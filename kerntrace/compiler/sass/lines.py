"""Names sites by their source lines, from a cubin's line table."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from kerntrace.compiler import tools
from kerntrace.compiler.lines import TILELANG_HEADERS, LineChooser
from kerntrace.compiler.reach import reach
from kerntrace.compiler.sass.assembler import encode
from kerntrace.compiler.sass.closed import is_device_runtime
from kerntrace.compiler.sass.cubin import CodeSection, CubinFile
from kerntrace.compiler.sass.encoding import INSTRUCTION_BYTES, to_code
from kerntrace.compiler.sass.flow import ControlFlow
from kerntrace.compiler.sass.listing import Instruction
from kerntrace.compiler.sass.waits import (
    LOAD,
    MBARRIER,
    Blocking,
    Stall,
    blocking_kind,
    is_idle,
    shared_access,
    slow_kind,
)
from kerntrace.compiler.sides import Access, side_of
from kerntrace.errors import BinaryError, UnreadableCubinError
from kerntrace.recording.sites import CodePlace, Kind, PipelineSide, Site
from kerntrace.recording.snippets import Snippet, with_context

Lines = tuple[tuple[str, int], ...]  # an instruction's own, and then those that it was inlined at

_CONTEXT_INSTRUCTIONS = 4
_BULK_LOADS = "UBLKCP", "UTMALDG"
_SECTION = re.compile(r'^\s*\.section\s+\.text\.(.+),"ax"', re.MULTILINE)
_ROW = re.compile(r'^\s+(?://## File "(.*?)", line (\d+)|/\*[0-9a-f]{4,}\*/)', re.MULTILINE)


def read_lines(cubin: CubinFile, kernels: Sequence[CodeSection]) -> dict[str, list[Lines]]:
    """For each kernel, the lines of each instruction. Without a line table, there are none."""
    if not cubin.has_lines or not kernels:
        return {}
    # Not every helper of the device runtime says so in its name, so only these kernels are shown.
    has_runtime = any(is_device_runtime(each.symbol) for each in cubin.functions)
    shown = {each.section for each in kernels}
    blanked = {
        each.section: to_code([encode("NOP")]) * (len(each.code) // INSTRUCTION_BYTES)
        for each in cubin.functions
        if has_runtime and each.section not in shown
    }
    chosen = ",".join(str(each.symbol_index) for each in kernels)
    options = "--print-line-info-inline", "--no-dataflow", "--cuda-function-index", chosen
    try:
        listing = tools.disassemble(cubin.elf.with_sections(blanked), options)
    except UnreadableCubinError:
        raise BinaryError(
            "nvdisasm cannot read it. If a newer CUDA built it, name that one's nvdisasm in "
            "KERNTRACE_NVDISASM; otherwise it is damaged, so build or copy it again"
        ) from None
    _, *parts = _SECTION.split(listing)
    return dict(zip(parts[::2], map(_lines_in, parts[1::2]), strict=True))


def _lines_in(text: str) -> list[Lines]:
    lines, fresh = list[Lines](), list[tuple[str, int]]()
    for file, line in _ROW.findall(text):
        if line:
            fresh.append((file, int(line)))
        else:
            lines.append(tuple(fresh) or (lines[-1] if lines else ()))
            fresh = []
    return lines


class SiteNamer:
    def __init__(self, flow: ControlFlow, lines: Sequence[Lines]) -> None:
        self._flow, self._lines = flow, dict(enumerate(lines))
        self._chooser = LineChooser(
            chain[1:] for each, chain in zip(flow.code, lines, strict=False) if _is_busy(each)
        )

    def site(self, wait: Blocking | Stall) -> Site:
        cause = wait.cause if isinstance(wait, Stall) else wait.at
        # Only a load's use is on a line of its own. Any other wait is written where its cause is.
        (file, line, offset), callers = self._place(wait.at if wait.kind == LOAD else cause)
        load = self._place(cause)[0] if wait.kind == LOAD and cause != wait.at else None
        side = self._side(wait) if wait.kind == MBARRIER else None
        if isinstance(wait, Blocking) and (first := self._try_before(wait)) is not None:
            (file, line, _), callers = self._place(first)
        if side is PipelineSide.PRODUCER and (file, line) in self._tilelang_copies:
            own = CodePlace(file, line, offset), callers
            (file, line, _), callers = min(map(self._place, self._copies_after(wait)), default=own)
        return Site(Kind.WAIT, wait.kind, file, line, None, offset, callers, load, side)

    def _try_before(self, wait: Blocking) -> int | None:
        """The try whose failure leads to a spin loop, which ptxas moves and gives any line."""
        flow = self._flow
        ways_in = {each for at in wait.within for each in flow.predecessors[at]} - wait.within
        if wait.kind != MBARRIER or wait.at not in wait.within or len(ways_in) != 1:
            return None
        (branch,) = ways_in
        at, answer = branch, flow.code[branch].meaning.reads
        while flow.jumps[branch] and flow.predecessors[at] == [at - 1]:
            at -= 1
            if flow.code[at].meaning.writes & answer:
                return at if self._access(at) is Access.AWAITS else None
        return None

    @functools.cached_property
    def _tilelang_copies(self) -> set[tuple[str, int]]:
        """The lines of its bulk loads and markers. A wait on one of those is for the next load.

        TileLang gives that wait the load's line. But in an unrolled loop, the compiler's table
        may give it that of the load or the marker before.
        """
        code, lines = self._flow.code, self._lines
        loads = [at for at in lines if code[at].meaning.operation in _BULK_LOADS]
        if not any(TILELANG_HEADERS in file for at in loads for file, _ in lines[at]):
            return set()
        markers = (at for at in lines if code[at].meaning.operation == "PMTRIG")
        return {self._place(at)[0][:2] for at in (*loads, *markers)}

    def _copies_after(self, wait: Blocking | Stall) -> list[int]:
        """Those up to the next mbarrier."""
        own, onwards = _instructions_of(wait), self._flow.successors.__getitem__
        passed = reach(own, onwards, lambda at: self._access(at) is not Access.AWAITS)
        return [at for at in passed if self._flow.code[at].meaning.operation in _BULK_LOADS]

    def _side(self, wait: Blocking | Stall) -> PipelineSide | None:
        return side_of(_instructions_of(wait), self._flow.successors.__getitem__, self._access)

    def _access(self, at: int) -> Access | None:
        return shared_access(self._flow.code[at].meaning)

    def _place(self, at: int) -> tuple[CodePlace, Lines]:
        lines = self._lines.get(at, ())
        depth = self._chooser.depth(lines, lines[1:])
        if depth is None:
            return CodePlace("", 0, at * INSTRUCTION_BYTES), ()
        return CodePlace(*lines[depth], at * INSTRUCTION_BYTES), lines[depth + 1 :]


def _instructions_of(wait: Blocking | Stall) -> Collection[int]:
    return [wait.cause] if isinstance(wait, Stall) else wait.within


def code_round(sites: Iterable[Site], code: Sequence[Instruction]) -> Iterator[Snippet]:
    """What a reader has in place of source. Its lines count instructions, from 1."""
    places = [each for site in sites for each in (site, site.load) if each and not each.line]
    lines = (each.offset // INSTRUCTION_BYTES + 1 for each in places if each.offset is not None)
    for first, last in with_context(lines, _CONTEXT_INSTRUCTIONS):
        yield Snippet(first, list(map(_with_target, code[first - 1 : last])))


def _with_target(instruction: Instruction) -> str:
    text, target = instruction.text, instruction.target
    return text if target is None else f"{text} {target * INSTRUCTION_BYTES:#x}"


def _is_busy(instruction: Instruction) -> bool:
    meaning = instruction.meaning
    is_wait = blocking_kind(meaning) or slow_kind(meaning) or meaning.operation in ("B2R", "DEPBAR")
    return not (
        is_wait
        or is_idle(meaning)
        or meaning.operation == "ENDCOLLECTIVE"
        or "COLLECTIVE" in meaning.modifiers
    )
