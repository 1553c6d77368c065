"""What `kerntrace compile` prints."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from kerntrace.common.messages import print_warning
from kerntrace.common.symbols import demangle
from kerntrace.common.units import counted
from kerntrace.compiler.module import InstrumentedModule
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.resources import Resources
from kerntrace.decode.places import callers_of, place_of, with_caller, with_telling_callers
from kerntrace.recording.sites import RESUME, Kind
from kerntrace.reports.terminal import Table, new_console, say

if TYPE_CHECKING:
    from kerntrace.compiler.sass.files import ProbedFile

_NO_MARKER = "No kernel has a marker, so there is nothing to trace without --auto."
_NO_KERNEL = "The file has no kernel. A template counts only once it is instantiated."
_HEADINGS = ("registers", "spill bytes", "shared bytes")


def _cells(resources: Resources) -> tuple[int, ...]:
    return resources.registers, resources.spill_bytes, resources.shared_bytes


def show_untraced(kernels: dict[str, Resources], arch: str) -> None:
    table, console = Table([f"kernel ({arch})"], _HEADINGS), new_console()
    for name, resources in kernels.items():
        table.add_row(name, *map(str, _cells(resources)))
    table.show(console)
    if not kernels:
        say(console, _NO_KERNEL)


def show_build(build: InstrumentedModule, arch: str) -> None:
    console, origin = new_console(), Origin()
    if build.log.strip():
        click.echo(build.log.strip(), err=True)
    if not build.kernels:
        say(console, _NO_MARKER if ".entry" in build.untraced.ptx else _NO_KERNEL)
        return
    found = [site for site in with_telling_callers(origin.sites(build)) if site != RESUME]
    sites = Table([counted(len(found), "site"), "kind", "payload", "place"])
    for site in found:
        payload = site.payload.value if site.payload else ""
        place = with_caller(f"{site.file}:{site.line}", callers_of(site))
        sites.add_row(site.name, site.kind.value, payload, place)
    kernels = Table([f"kernel ({arch}), untraced -> traced"], _HEADINGS)
    for kernel in build.kernels:
        pairs = zip(_cells(kernel.untraced), _cells(kernel.traced), strict=True)
        kernels.add_row(kernel.name, *(f"{before} -> {after}" for before, after in pairs))
    if found:
        sites.show(console)
        console.print()
    kernels.show(console)
    effects = [
        f"{each.name}: {effect}"
        for each in build.kernels
        for effect in (*each.side_effects(), *each.gaps)
    ]
    for warning in (*effects, *origin.rounding_warnings(build)):
        print_warning(warning)


def show_probed(file: ProbedFile) -> None:
    console = new_console()
    probed = [each for cubin in file.cubins for each in cubin.kernels]
    declined = [each for cubin in file.cubins for each in cubin.declined.items()]
    kernels = Table(["kernel (sm_90)"], ["registers", "sites", "left out"])
    for kernel in probed:
        timed = [(site, "") for site in kernel.sites if site != RESUME]
        left_out = [(site, "left out") for site, _ in kernel.left_out]
        counts = kernel.report.untraced.registers, len(timed), len(left_out)
        kernels.add_row(kernel.report.name, *map(str, counts))
        sites = Table([f"sites in {kernel.report.name}", "offset", "place", "load", ""])
        for site, note in sorted(timed + left_out, key=lambda each: each[0].offset or 0):
            place = place_of(site) if site.line else ""
            load = place_of(site.load) if site.load else ""
            name = site.name if site.kind is Kind.WAIT else f"{site.kind.value} {site.name}"
            offset = "" if site.offset is None else hex(site.offset)
            sites.add_row(name, offset, place, load, note)
        if timed or left_out:
            sites.show(console)
            console.print()
    if probed:
        kernels.show(console)
    elif not declined:
        say(console, _NO_KERNEL)
    if file.untouched:
        say(console, f"Kept as it was: {', '.join(file.untouched)}.")
    for kernel in probed:
        for gap in kernel.report.gaps:
            print_warning(f"{kernel.report.name}: {gap}")
    for symbol, reason in declined:
        print_warning(f"{demangle(symbol)} is left untouched: {reason}")
