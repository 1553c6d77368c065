"""Makes the probed twin of one kernel, from whatever a program has handed to the driver."""

from __future__ import annotations

import functools

from kerntrace.common.symbols import demangle
from kerntrace.compiler.module import Binary, InstrumentedModule
from kerntrace.compiler.sass.build import has_probes, open_cubin, probe_kernels
from kerntrace.compiler.sass.closed import label_of
from kerntrace.compiler.sass.cubin import CodeSection, CubinFile
from kerntrace.compiler.sass.elf import ElfImage
from kerntrace.compiler.sass.fatbin import FATBIN_MAGIC, cubins_for
from kerntrace.compiler.sass.isolation import constants_of, isolate
from kerntrace.compiler.sass.markers import FRONT_END_SITE
from kerntrace.config import ProbeConfig
from kerntrace.errors import BinaryError, ClosedLibraryError, DeclinedError
from kerntrace.recording.sites import Site

_CONSTANTS, _ADDRESS_OF_CONSTANTS = "c[0x3]", "c[0x0][0xd0"


def make_twin(image: bytes, symbol: str, config: ProbeConfig) -> InstrumentedModule:
    """The result has one kernel, or the reason why not, or neither if there is nothing to add."""
    try:
        cubin, kernel = _find(image, symbol)
        if not has_probes(cubin.elf.image):
            return _probe(cubin, kernel, config)
        declined = {}
    except ClosedLibraryError as error:
        declined = {demangle(symbol): label_of(error.library)}
    except (BinaryError, DeclinedError) as error:
        declined = {demangle(symbol): str(error)}
    return InstrumentedModule.without_probes(declined)


@functools.lru_cache(maxsize=8)
def _cubins(image: bytes) -> list[CubinFile]:
    if not image.startswith(FATBIN_MAGIC):
        return [open_cubin(image)]
    return [open_cubin(each.image()) for each in cubins_for(image)]


def _find(image: bytes, symbol: str) -> tuple[CubinFile, CodeSection]:
    for cubin in _cubins(image):
        for each in cubin.functions:
            if each.is_kernel and each.symbol == symbol:
                return cubin, each
    raise DeclinedError("its machine code is not in the module that it was loaded from")


def _probe(cubin: CubinFile, function: CodeSection, config: ProbeConfig) -> InstrumentedModule:
    probed, changes, declined = probe_kernels(cubin, [function], config)
    if declined:
        raise DeclinedError(declined[function.symbol])
    if not probed:
        return InstrumentedModule.without_probes({})
    (kernel,) = probed
    if _ADDRESS_OF_CONSTANTS in kernel.banks:
        raise DeclinedError("it takes the address of a __constant__, which would differ in a copy")
    reads_constants = any(each.startswith(_CONSTANTS) for each in kernel.banks)
    image, section, variables = isolate(cubin, function, changes[function.section])
    return InstrumentedModule(
        Binary(b""),
        Binary(image),
        kernel.sites,
        [kernel.report],
        [],
        _doubt_about_rounding(cubin, kernel.may_unfuse),
        {},
        is_machine_code=True,
        blanks=[*kernel.blanks_in(ElfImage(image), section), *variables],
        constants=constants_of(cubin) if reads_constants else ("", 0),
    )


def _doubt_about_rounding(cubin: CubinFile, marker: Site | None) -> str:
    """What plain nvcc built has its markers in every run, so tracing changes nothing there."""
    if not marker or FRONT_END_SITE.encode() not in cubin.elf.image:
        return ""
    return (
        f'a multiply and its add are not fused, across a branch and the marker "{marker.name}" '
        f"({marker.file}:{marker.line}); move that out from between them"
    )
