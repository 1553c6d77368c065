"""Builds a front end's module as its own compiler would, and probes the machine code."""

from __future__ import annotations

import dataclasses

from kerntrace.common.symbols import demangle, matches
from kerntrace.compiler.module import Binary, InstrumentedModule
from kerntrace.compiler.ptx.build import PtxSource, RoundingCheck, build_ptx, module_variables
from kerntrace.compiler.ptx.reader import Module, read_ptx
from kerntrace.compiler.resources import KernelReport, read_resources
from kerntrace.compiler.sass.build import open_cubin, probe_kernels
from kerntrace.compiler.sass.elf import ElfImage
from kerntrace.compiler.sass.encoding import SM, is_understood_arch
from kerntrace.compiler.sass.marking import with_pmevents
from kerntrace.config import Auto, Route
from kerntrace.errors import BinaryError, CompileError, DeclinedError, MissingToolError
from kerntrace.recording.sites import RESUME


def build_by_best_route(source: PtxSource) -> InstrumentedModule:
    """The PTX route takes the whole module if machine code would leave any of it out."""
    route, marked = source.config.route, read_ptx(source.marked)
    has_markers = "// kerntrace " in source.marked
    if route is Route.PTX or (route is Route.ANY and (has_markers or not source.config.auto)):
        return build_ptx(source)
    try:
        build = _build(source, marked)
    except (BinaryError, DeclinedError, MissingToolError) as error:
        if route is Route.MACHINE_CODE:
            raise DeclinedError(f"{error}. Without --route, the PTX route would take it") from None
        return build_ptx(source)
    return build_ptx(source) if build.declined and route is Route.ANY else build


def _build(source: PtxSource, marked: Module) -> InstrumentedModule:
    arch, config = source.arch or marked.target, source.config
    if not is_understood_arch(arch):
        raise DeclinedError(f"only sm_{SM} machine code can be probed")
    plain = marked if source.plain == source.marked else read_ptx(source.plain)
    untraced = traced = source.ptxas.assemble(plain.text, arch, source.flags)
    if (text := with_pmevents(marked)) != plain.text:
        try:
            traced = source.ptxas.assemble(text, arch, source.flags)
        except CompileError as error:
            raise DeclinedError(f"ptxas rejects its markers: {error}") from None
        if RoundingCheck(plain, untraced.image, marked).changed_lines(traced.image):
            raise DeclinedError("its markers would change its rounding")

    cubin, names = open_cubin(traced.image), {symbol: name for name, symbol in source.names}
    kernels = [each for each in cubin.functions if each.is_kernel]
    names = {each.symbol: names.get(each.symbol) or demangle(each.symbol) for each in kernels}
    chosen = [each for each in kernels if matches(config.kernels, each.symbol, names[each.symbol])]
    probed, changes, declined = probe_kernels(cubin, chosen, config, one_table=True)
    if any("separately compiled" in gap for each in probed for gap in each.report.gaps) and (
        config.route is Route.ANY
    ):
        raise DeclinedError("it calls functions that are compiled separately")

    before, after = read_resources(untraced.log), read_resources(traced.log)
    limits = {each.name: each for each in marked.kernels}
    reports = [
        dataclasses.replace(
            each.report,
            name=names[symbol],
            arch=arch,
            block_limit=limits[symbol].block_limit,
            has_fixed_block=limits[symbol].has_fixed_block,
            dynamic_shared=source.dynamic_shared,
            untraced=before[symbol],
            traced=after[symbol],
        )
        for each in probed
        for symbol in [each.report.symbol]
    ]
    _refuse_more_registers(reports)
    image = cubin.with_code(changes)
    elf, sites = ElfImage(image), [site for each in probed for site in each.sites[1:]]
    would_record = kernels if config.auto is not Auto.OFF or text != plain.text else []
    return InstrumentedModule(
        untraced=Binary(untraced.image, plain.text),
        traced=Binary(image, text),
        sites=[RESUME, *sites] if sites else [],
        kernels=reports,
        rounding_changes=[],
        rounding_unchecked="",
        variables=module_variables(plain),
        lowered_names=dict(source.names),
        left_out=[names[each.symbol] for each in would_record if each not in chosen],
        takes_turns=config.takes_turns,
        is_machine_code=True,
        blanks=[
            one for at, each in enumerate(probed) for one in each.blanks_in(elf, each.section, at)
        ],
        declined={names[symbol]: reason for symbol, reason in declined.items()},
    )


def _refuse_more_registers(reports: list[KernelReport]) -> None:
    """Probes take none, but a marker's payload may."""
    for each in reports:
        has_grown = each.traced.registers > each.untraced.registers
        if has_grown and each.traced.registers > each.most_registers(keep_occupancy=True):
            raise DeclinedError(f"with its markers, fewer blocks of {each.name} would fit an SM")
