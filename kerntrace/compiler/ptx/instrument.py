"""The PTX pass: it replaces markers with probes, and leaves all else as it was."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kerntrace.common.symbols import matches
from kerntrace.compiler.ptx import probes
from kerntrace.compiler.ptx.calls import CallGraph, reach
from kerntrace.compiler.ptx.markers import read_markers
from kerntrace.compiler.ptx.placement import FunctionPass
from kerntrace.compiler.ptx.reader import Edit, Module, Statement, apply_edits
from kerntrace.compiler.ptx.waits import Waits, find_waits
from kerntrace.config import DEFAULT_CONFIG, Auto, ProbeConfig
from kerntrace.errors import InstrumentError
from kerntrace.recording.sites import RESUME, Site
from kerntrace.ring_layout import FIRST_SITE, MAX_SITES


@dataclass(frozen=True)
class Instrumented:
    ptx: str
    sites: list[Site]
    kernels: list[str]  # those that record, in the order of their ids
    left_out: list[str]  # those that would, but for the filter
    takes_turns: bool = False


def instrument(
    module: Module,
    other_edits: Iterable[Edit] = (),
    config: ProbeConfig = DEFAULT_CONFIG,
    names: Mapping[str, str] | None = None,
) -> Instrumented:
    """Add probes to each function that has sites, and to each that can call one that has.

    `names` are the names by which the user knows some of the kernels' symbols.
    """
    if any("kerntrace_link" in directive for directive in module.directives):
        raise InstrumentError("this PTX is already instrumented; start from the original")
    markers = {function.name: read_markers(module, function) for function in module.functions}
    waits = {
        each.name: find_waits(module, each, markers[each.name])
        if config.auto is Auto.WAITS
        else Waits()
        for each in module.functions
    }
    wanted = {name for name in markers if markers[name] or waits[name].sites}
    if config.auto is not Auto.OFF:
        wanted |= {kernel.name for kernel in module.kernels}
    calls = _RecordingFunctions(module, wanted)
    marked: list[str] = [kernel.name for kernel in module.kernels if kernel.name in calls.recording]
    if config.kernels:
        known_as = [(symbol, (names or {}).get(symbol) or symbol) for symbol in marked]
        calls.narrow({both[0] for both in known_as if matches(config.kernels, *both)})
    kernels = [symbol for symbol in marked if symbol in calls.recording]
    left_out = [symbol for symbol in marked if symbol not in calls.recording]

    used = (found for name, found in markers.items() if name in calls.recording)
    every_marker = (marker for found in used for marker in found.values())
    sites = list(dict.fromkeys(marker for marker in every_marker if isinstance(marker, Site)))
    if found := [site for name in waits if name in calls.recording for site in waits[name].sites]:
        sites += [*dict.fromkeys(found), RESUME]
    if len(sites) > MAX_SITES:
        raise InstrumentError(
            f"the module has {len(sites):,} sites and the limit is {MAX_SITES:,}; split it"
        )
    if not (sites if config.auto is Auto.OFF else kernels):
        return Instrumented(module.text, [], [], left_out)

    if not calls.recording <= set(kernels):  # a .func would attach again, perhaps to another turn
        config = config.taking_turns(False)
    numbers = {site: FIRST_SITE + index for index, site in enumerate(sites)}
    edits = [Edit(module.header_end, module.header_end, probes.fenced(probes.declare_link()))]
    for function in module.functions:
        if function.name in calls.recording:
            kernel = kernels.index(function.name) if function.is_kernel else None
            own = markers[function.name], waits[function.name]
            one = FunctionPass(function, *own, kernel, numbers, config)
            edits += one.run(calls.may_record)
    text = apply_edits(module.text, [*edits, *other_edits])
    return Instrumented(text, sites, kernels, left_out, config.takes_turns)


class _RecordingFunctions:
    """Knows which functions record, by themselves or through their calls."""

    def __init__(self, module: Module, marked: set[str]) -> None:
        self._calls = CallGraph(module)
        # A .func that ends the thread has to record that for whichever kernel called it.
        exiting = {
            function.name
            for function in module.functions
            if not function.is_kernel
            and any(each.operation == "exit" for each in function.instructions)
        }
        self.recording = self._calls.with_callers(marked | exiting)

    def narrow(self, kernels: set[str]) -> None:
        """Keep these kernels, and any that shares a recording .func with them, as it must."""
        links = {(by, to) for by, to in self._calls.edges if to in self.recording}
        self.recording = reach(kernels, links | {(to, by) for by, to in links})

    def may_record(self, call: Statement) -> bool:
        return not self.recording.isdisjoint(self._calls.callees(call))
