"""Probes the kernels of a cubin. One that is not safe to probe stays as it is, with the reason."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from kerntrace.common.symbols import demangle, matches
from kerntrace.common.threads import meanwhile
from kerntrace.common.units import counted
from kerntrace.compiler.module import (
    CONTROL,
    FIRST_KERNEL,
    SLOTS,
    ZERO,
    Binary,
    Blank,
    InstrumentedModule,
    fill,
    link_values,
)
from kerntrace.compiler.resources import KernelReport, Resources
from kerntrace.compiler.sass import encoding, probes
from kerntrace.compiler.sass.assembler import control
from kerntrace.compiler.sass.closed import closed_library, is_device_runtime
from kerntrace.compiler.sass.cubin import CodeSection, CubinFile, NewCode
from kerntrace.compiler.sass.elf import ElfImage
from kerntrace.compiler.sass.encoding import INSTRUCTION_BYTES, SM
from kerntrace.compiler.sass.flow import ControlFlow, is_outside_call
from kerntrace.compiler.sass.fusion import marker_that_may_unfuse
from kerntrace.compiler.sass.kernel import Callees, KernelPatch
from kerntrace.compiler.sass.lines import Lines, SiteNamer, code_round, read_lines
from kerntrace.compiler.sass.listing import Instruction, read_code
from kerntrace.compiler.sass.markers import piece_in, read_descriptions
from kerntrace.compiler.sass.operands import registers
from kerntrace.compiler.sass.usage import live_registers
from kerntrace.compiler.sass.waits import blocking_kind, slow_kind
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import BinaryError, ClosedLibraryError, DeclinedError
from kerntrace.recording.sites import RESUME, Site
from kerntrace.ring_layout import LINK_SIGNATURE

MAX_KERNEL_BYTES = 4 << 20
_BATCH_BYTES = 1 << 20  # of kernels that are analysed at once, which bounds the memory
_BLANKS = {"control_low": CONTROL, "control_high": CONTROL, "slots": SLOTS, "kernel": FIRST_KERNEL}
_BANK = re.compile(r"c\[\w+\]\[\w*")
# By the calling convention, the driver's own functions, such as printf, read only the stack
# pointer, their arguments and the return address. They may use these uniform registers freely.
_DRIVER_CALLS = Callees(
    reads=registers("R", 1, 1) | registers("R", 4, 12) | registers("R", 20, 2),
    uniforms=registers("UR", 4, 32),
)


@dataclass(frozen=True)
class ProbedKernel:
    report: KernelReport
    sites: list[Site]  # each kernel has its own table, as a cubin can have thousands of kernels
    left_out: list[tuple[Site, str]]  # waits that are not timed, and why
    section: int
    first: int  # the index of its second body's first instruction
    copies: list[int]  # where each of its own instructions is in that body
    back: int  # where a warp leaves that body for the first
    blanks: dict[int, str]  # the instructions that linking fills in
    banks: frozenset[str]  # each operand that it takes from constant memory
    may_unfuse: Site | None  # a marker that may have changed its rounding

    def blanks_in(self, elf: ElfImage, section: int, number: int = 0) -> Iterator[Blank]:
        """All that switches it to its second body, as the kernel of that number in its module."""
        start, distance = elf.section(section).offset, (self.first - 1) * INSTRUCTION_BYTES
        jump = encoding.with_distance(control("BRA").word, "BRA", distance)
        for at in range(0, INSTRUCTION_BYTES, 4):
            yield Blank(start + at, ZERO, jump >> 8 * at & 0xFFFFFFFF)
        for at, mark in self.blanks.items():
            place = start + at * INSTRUCTION_BYTES + encoding.IMMEDIATE.at // 8
            addend = number if mark == "kernel" else 0
            yield Blank(place, _BLANKS[mark], addend, mark == "control_high")


@dataclass
class ProbedCubin:
    original: bytes
    image: bytes = b""
    kernels: list[ProbedKernel] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)  # each one's symbol, and the reason

    def module(self, kernel: ProbedKernel) -> InstrumentedModule:
        binaries = Binary(self.original), Binary(self.image)
        return InstrumentedModule(
            *binaries, kernel.sites, [kernel.report], [], "", {}, is_machine_code=True
        )

    def linked(self, control_address: int, slots: int, kernel_ids: dict[str, int]) -> bytes:
        """Switch these kernels to their second bodies, which record through this control block."""
        elf, blanks = ElfImage(self.image), list[Blank]()
        for each in self.kernels:
            if each.report.symbol in kernel_ids:
                blanks += each.blanks_in(elf, each.section, kernel_ids[each.report.symbol])
        return fill(self.image, blanks, link_values(control_address, slots, 0))


def probe_cubin(image: bytes, config: ProbeConfig) -> ProbedCubin:
    """Until it is linked, the result runs exactly as the original does."""
    cubin = open_cubin(image)
    if has_probes(image):
        raise BinaryError("it has probes already; give the untraced build")
    kernels = [each for each in cubin.functions if each.is_kernel]
    chosen = [each for each in kernels if matches(config.kernels, each.symbol)]
    probed, changes, declined = probe_kernels(cubin, chosen, config)
    return ProbedCubin(image, cubin.with_code(changes), probed, declined)


def probe_kernels(
    cubin: CubinFile,
    kernels: Sequence[CodeSection],
    config: ProbeConfig,
    *,
    one_table: bool = False,
) -> tuple[list[ProbedKernel], dict[int, NewCode], dict[str, str]]:
    """Those that have been probed, their new code by section, and the others with their reasons.

    With one table, each kernel's sites are numbered after those of the kernels before it.
    """
    declined = {each.symbol: why for each in kernels if (why := _reason_to_stay_out(each))}
    probed, changes, has_waits = list[ProbedKernel](), {}, config.auto is Auto.WAITS
    for batch in _batches([each for each in kernels if each.symbol not in declined]):
        earlier = sum(len(each.sites[1:]) for each in probed) if one_table else None
        with meanwhile(functools.partial(read_lines, cubin, batch if has_waits else [])) as lines:
            for patch, new in _patch(batch, cubin, config, earlier, declined):
                changes[patch.function.section] = new
                own_lines = lines.result().get(patch.function.symbol, [])
                probed.append(_describe(patch, own_lines, has_waits))
    return probed, changes, declined


def has_probes(image: bytes) -> bool:
    return LINK_SIGNATURE in image or probes.signature() in image


def refuse_closed(symbols: Iterable[str]) -> None:
    if closed := closed_library(symbols):
        raise ClosedLibraryError(
            f"by the name {demangle(closed[1])[:80]}, it is part of {closed[0]}, whose licence "
            "forbids reading or changing its code. If that kernel is your own, rename it",
            closed[0],
        )


def open_cubin(image: bytes) -> CubinFile:
    cubin = CubinFile(image)
    refuse_closed(each.symbol for each in cubin.functions)
    if cubin.elf.sm != SM:
        raise BinaryError(
            f"it is for sm_{cubin.elf.sm}, and only sm_{SM} machine code can be probed; give the "
            "source or the PTX"
        )
    if not cubin.elf.is_linked:
        raise BinaryError("it is not linked yet; link it with `nvcc -dlink -cubin`")
    return cubin


def _reason_to_stay_out(function: CodeSection) -> str:
    if is_device_runtime(function.symbol):
        return "it is part of NVIDIA's device runtime"
    if len(function.code) > MAX_KERNEL_BYTES:
        return f"its code is over {MAX_KERNEL_BYTES >> 20} MiB"
    return ""


def _batches(functions: Sequence[CodeSection]) -> Iterator[list[CodeSection]]:
    batch, size = list[CodeSection](), 0
    for each in functions:
        batch.append(each)
        if (size := size + len(each.code)) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@functools.lru_cache(maxsize=4)
def _study_callees(cubin: CubinFile) -> Callees:
    """A call may be through a pointer, so any kernel that makes one may reach any function."""
    functions = [each for each in cubin.functions if not each.is_kernel]
    reads, uniforms, _, has_waits, banks, has_markers = _DRIVER_CALLS
    try:
        if reason := next(filter(None, map(_reason_to_stay_out, functions)), ""):
            raise DeclinedError(reason)
        for batch in _batches(functions):
            for function, code in zip(batch, read_code([each.code for each in batch]), strict=True):
                if isinstance(code, DeclinedError):
                    raise code
                reads |= live_registers(ControlFlow(code, function), 0)[0]
                banks |= _banks(code)
                has_markers |= any(map(piece_in, code))
                for meaning in (each.meaning for each in code):
                    uniforms |= (meaning.reads | meaning.writes) & registers("UR")
                    has_waits |= bool(blocking_kind(meaning) or slow_kind(meaning))
                    if meaning.operation in ("EXIT", "USETMAXREG"):
                        raise DeclinedError(f"it has the instruction {meaning.operation}")
    except DeclinedError as error:
        return Callees(0, 0, f"it may call a function that cannot be allowed for, as {error}")
    return Callees(reads, uniforms, "", has_waits, banks, has_markers)


def _patch(
    batch: Sequence[CodeSection],
    cubin: CubinFile,
    config: ProbeConfig,
    earlier: int | None,
    declined: dict[str, str],
) -> Iterator[tuple[KernelPatch, NewCode]]:
    patches = list[KernelPatch]()
    for function, code in zip(batch, read_code([each.code for each in batch]), strict=True):
        try:
            if isinstance(code, DeclinedError):
                raise code
            calls = any(is_outside_call(each.meaning) for each in code)
            callees = _study_callees(cubin) if calls else _DRIVER_CALLS
            described = read_descriptions(cubin)
            is_marked = described and (callees.has_markers or any(map(piece_in, code)))
            if config.auto is not Auto.OFF or is_marked:
                patches.append(
                    KernelPatch(function, code, callees, config, described, earlier or 0)
                )
                earlier = None if earlier is None else earlier + len(patches[-1].plan.sites)
        except DeclinedError as error:
            declined[function.symbol] = str(error)
    for patch, code in zip(patches, read_code([each.body.code for each in patches]), strict=True):
        try:
            if isinstance(code, DeclinedError):
                raise DeclinedError("nvdisasm cannot read its probes; please report that")
            yield patch, patch.checked(code)
        except DeclinedError as error:
            declined[patch.function.symbol] = str(error)


def _describe(patch: KernelPatch, lines: Sequence[Lines], has_waits: bool) -> ProbedKernel:
    function, body, namer = patch.function, patch.body, SiteNamer(patch.flow, lines)
    used = Resources(function.registers, 0, function.shared_bytes, ())
    reasons = Counter(reason for _, reason in patch.plan.left_out)
    gaps = [f"{counted(count, 'wait')} left out, as {reason}" for reason, count in reasons.items()]
    if has_waits and patch.callees.has_waits:
        gaps.append("waits in the separately compiled functions that it may call are left out")
    if patch.callees.has_markers:
        gaps.append("markers in the separately compiled functions that it may call are left out")
    name = demangle(function.symbol)
    sites = [each if isinstance(each, Site) else namer.site(each) for each in patch.plan.sites]
    report = KernelReport(function.symbol, name, f"sm_{SM}", None, used, used, gaps=tuple(gaps))
    return ProbedKernel(
        replace(report, code=tuple(code_round(sites, patch.flow.code))),
        sites=[RESUME, *sites] if sites else [],
        left_out=[(namer.site(wait), reason) for wait, reason in patch.plan.left_out],
        section=function.section,
        first=body.first,
        copies=body.copies,
        back=body.back,
        blanks={body.first + at: each.blank for at, each in enumerate(body.lines) if each.blank},
        banks=patch.callees.banks | _banks(patch.flow.code),
        may_unfuse=marker_that_may_unfuse(patch.flow, patch.markers),
    )


def _banks(code: Sequence[Instruction]) -> frozenset[str]:
    return frozenset(_BANK.findall(" ".join(each.text for each in code)))
