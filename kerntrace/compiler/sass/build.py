"""Probes the kernels of a cubin. One that is not safe to probe stays as it is, with the reason."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kerntrace.common.symbols import demangle, matches
from kerntrace.compiler.module import Binary, InstrumentedModule
from kerntrace.compiler.resources import KernelReport, Resources
from kerntrace.compiler.sass import encoding, probes
from kerntrace.compiler.sass.assembler import control
from kerntrace.compiler.sass.closed import closed_library, is_device_runtime
from kerntrace.compiler.sass.cubin import CodeSection, CubinFile, NewCode
from kerntrace.compiler.sass.elf import ElfImage
from kerntrace.compiler.sass.encoding import INSTRUCTION_BYTES
from kerntrace.compiler.sass.flow import ControlFlow
from kerntrace.compiler.sass.kernel import Callees, KernelPatch
from kerntrace.compiler.sass.lines import Lines, SiteNamer, read_lines
from kerntrace.compiler.sass.listing import read_code
from kerntrace.compiler.sass.operands import registers
from kerntrace.compiler.sass.usage import live_registers
from kerntrace.compiler.sass.waits import blocking_kind, slow_kind
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import BinaryError, DeclinedError, InstrumentError
from kerntrace.recording.sites import RESUME, Site
from kerntrace.ring_layout import CONTROL_BYTES, LINK_SIGNATURE, ROW_BYTES

SM = 90
MAX_KERNEL_BYTES = 4 << 20
_BATCH_BYTES = 1 << 20  # of kernels that are analysed at once, which bounds the memory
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
    has_waits_in_callees: bool  # which are not timed either
    section: int
    first: int  # the index of its second body's first instruction
    copies: list[int]  # where each of its own instructions is in that body
    blanks: dict[int, str]  # the instructions that linking fills in


@dataclass
class ProbedCubin:
    original: bytes
    image: bytes = b""
    kernels: list[ProbedKernel] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)  # each one's symbol, and the reason

    def module(self, kernel: ProbedKernel) -> InstrumentedModule:
        binaries = Binary(self.original), Binary(self.image)
        return InstrumentedModule(*binaries, kernel.sites, [kernel.report], [], "", {})

    def linked(self, control_address: int, slots: int, kernel_ids: dict[str, int]) -> bytes:
        """Switch these kernels to their second bodies, which record through this control block."""
        last_row = control_address + CONTROL_BYTES + slots * ROW_BYTES
        if control_address >> 32 != (last_row - 1) >> 32:
            raise InstrumentError("the rings' table crosses a multiple of 4 GiB")
        elf, image = ElfImage(self.image), bytearray(self.image)
        values = {"control_low": control_address, "control_high": control_address >> 32}
        for kernel in (each for each in self.kernels if each.report.symbol in kernel_ids):
            values |= {"slots": slots, "kernel": kernel_ids[kernel.report.symbol]}
            words = encoding.to_words(elf.data(kernel.section))
            distance = (kernel.first - 1) * INSTRUCTION_BYTES
            words[0] = encoding.with_distance(control("BRA").word, "BRA", distance)
            for at, blank in kernel.blanks.items():
                words[at] = encoding.IMMEDIATE.put(words[at], values[blank])
            section = elf.section(kernel.section)
            image[section.offset : section.offset + section.size] = encoding.to_code(words)
        return bytes(image)


def probe_cubin(image: bytes, config: ProbeConfig) -> ProbedCubin:
    """Until it is linked, the result runs exactly as the original does."""
    cubin, result = _open(image), ProbedCubin(image)
    chosen = []
    for each in cubin.functions:
        if each.is_kernel and matches(config.kernels, each.symbol):
            if reason := _reason_to_stay_out(each):
                result.declined[each.symbol] = reason
            else:
                chosen.append(each)
    callees = _study_callees([each for each in cubin.functions if not each.is_kernel])
    changes: dict[int, NewCode] = {}
    for batch in _batches(chosen):
        has_waits = config.auto is Auto.WAITS
        lines = read_lines(cubin, batch) if has_waits else {}
        for patch, new in _patch(batch, callees, has_waits, result.declined):
            changes[patch.function.section] = new
            result.kernels.append(
                _describe(
                    patch,
                    lines.get(patch.function.symbol, []),
                    callees if has_waits else _DRIVER_CALLS,
                )
            )
    result.image = cubin.with_code(changes)
    return result


def _open(image: bytes) -> CubinFile:
    cubin = CubinFile(image)
    if closed := closed_library(each.symbol for each in cubin.functions):
        raise BinaryError(
            f"by the name {demangle(closed[1])[:80]}, it is part of {closed[0]}, whose licence "
            "forbids reading or changing its code. If that kernel is your own, rename it"
        )
    if cubin.elf.sm != SM:
        raise BinaryError(
            f"it is for sm_{cubin.elf.sm}, and only sm_{SM} machine code can be probed; give the "
            "source or the PTX"
        )
    if not cubin.elf.is_linked:
        raise BinaryError("it is not linked yet; link it with `nvcc -dlink -cubin`")
    if LINK_SIGNATURE in image or probes.signature() in image:
        raise BinaryError("it has probes already; give the untraced build")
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


def _study_callees(functions: Sequence[CodeSection]) -> Callees:
    """A call may be through a pointer, so any kernel that makes one may reach any of these."""
    reads, uniforms, _, has_waits = _DRIVER_CALLS
    try:
        if reason := next(filter(None, map(_reason_to_stay_out, functions)), ""):
            raise DeclinedError(reason)
        for batch in _batches(functions):
            for function, code in zip(batch, read_code([each.code for each in batch]), strict=True):
                if isinstance(code, DeclinedError):
                    raise code
                reads |= live_registers(ControlFlow(code, function), 0)[0]
                for meaning in (each.meaning for each in code):
                    uniforms |= (meaning.reads | meaning.writes) & registers("UR")
                    has_waits |= bool(blocking_kind(meaning) or slow_kind(meaning))
                    if meaning.operation in ("EXIT", "USETMAXREG"):
                        raise DeclinedError(f"it has the instruction {meaning.operation}")
    except DeclinedError as error:
        return Callees(0, 0, f"it may call a function that cannot be allowed for, as {error}")
    return Callees(reads, uniforms, "", has_waits)


def _patch(
    batch: Sequence[CodeSection], callees: Callees, waits: bool, declined: dict[str, str]
) -> Iterator[tuple[KernelPatch, NewCode]]:
    patches = []
    for function, code in zip(batch, read_code([each.code for each in batch]), strict=True):
        try:
            if isinstance(code, DeclinedError):
                raise code
            patches.append(KernelPatch(function, code, callees, waits=waits))
        except DeclinedError as error:
            declined[function.symbol] = str(error)
    for patch, code in zip(patches, read_code([each.body.code for each in patches]), strict=True):
        try:
            if isinstance(code, DeclinedError):
                raise DeclinedError("nvdisasm cannot read its probes; please report that")
            yield patch, patch.checked(code)
        except DeclinedError as error:
            declined[patch.function.symbol] = str(error)


def _describe(patch: KernelPatch, lines: Sequence[Lines], callees: Callees) -> ProbedKernel:
    function, body, namer = patch.function, patch.body, SiteNamer(patch.flow.code, lines)
    used = Resources(function.registers, 0, function.shared_bytes, ())
    return ProbedKernel(
        KernelReport(function.symbol, demangle(function.symbol), f"sm_{SM}", None, used, used),
        sites=[RESUME, *map(namer.site, patch.placement.timed)] if patch.placement.timed else [],
        left_out=[(namer.site(wait), reason) for wait, reason in patch.placement.left_out],
        has_waits_in_callees=patch.calls_outside and callees.has_waits,
        section=function.section,
        first=body.first,
        copies=body.copies,
        blanks={body.first + at: each.blank for at, each in enumerate(body.lines) if each.blank},
    )
