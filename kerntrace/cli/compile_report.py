"""What `kerntrace compile` prints."""

from __future__ import annotations

import click

from kerntrace.common.messages import print_warning
from kerntrace.common.units import counted
from kerntrace.compiler.module import InstrumentedModule
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.resources import Resources
from kerntrace.recording.sites import RESUME
from kerntrace.reports.terminal import Table, new_console, say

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
    found = [site for site in origin.sites(build) if site != RESUME]
    sites = Table([counted(len(found), "site"), "kind", "payload", "place"])
    for site in found:
        payload = site.payload.value if site.payload else ""
        sites.add_row(site.name, site.kind.value, payload, f"{site.file}:{site.line}")
    kernels = Table([f"kernel ({arch}), untraced -> traced"], _HEADINGS)
    for kernel in build.kernels:
        pairs = zip(_cells(kernel.untraced), _cells(kernel.traced), strict=True)
        kernels.add_row(kernel.name, *(f"{before} -> {after}" for before, after in pairs))
    if found:
        sites.show(console)
        console.print()
    kernels.show(console)
    effects = [f"{each.name}: {effect}" for each in build.kernels for effect in each.side_effects()]
    for warning in (*effects, *origin.rounding_warnings(build)):
        print_warning(warning)
