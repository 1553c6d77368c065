"""What `kerntrace compile` prints."""

from __future__ import annotations

import click
from rich.console import Console

from kerntrace.common.messages import print_warning
from kerntrace.common.units import counted
from kerntrace.compiler.module import InstrumentedModule
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.resources import Resources
from kerntrace.recording.sites import RESUME
from kerntrace.reports.terminal import new_table, plain

_HEADINGS = ("registers", "spill bytes", "shared bytes")


def _cells(resources: Resources) -> tuple[int, ...]:
    return resources.registers, resources.spill_bytes, resources.shared_bytes


def show_untraced(kernels: dict[str, Resources], arch: str) -> None:
    table = new_table([f"kernel ({arch})"], _HEADINGS)
    for name, resources in kernels.items():
        table.add_row(plain(name), *map(str, _cells(resources)))
    Console(highlight=False).print(table)


def show_build(build: InstrumentedModule, arch: str) -> None:
    console, origin = Console(highlight=False), Origin()
    if build.log.strip():
        click.echo(build.log.strip(), err=True)
    if not build.kernels:
        console.print("No kernel has a marker, so there is nothing to trace without --auto.")
        return
    found = [site for site in origin.sites(build) if site != RESUME]
    sites = new_table([counted(len(found), "site"), "kind", "payload", "place"])
    for site in found:
        payload = site.payload.value if site.payload else ""
        sites.add_row(plain(site.name), site.kind.value, payload, plain(f"{site.file}:{site.line}"))
    kernels = new_table([f"kernel ({arch}), untraced -> traced"], _HEADINGS)
    for kernel in build.kernels:
        pairs = zip(_cells(kernel.untraced), _cells(kernel.traced), strict=True)
        kernels.add_row(plain(kernel.name), *(f"{before} -> {after}" for before, after in pairs))
    console.print(sites, "", kernels)
    effects = [f"{each.name}: {effect}" for each in build.kernels for effect in each.side_effects()]
    for warning in (*effects, *origin.rounding_warnings(build)):
        print_warning(warning)
