"""Reads the markers in a language's cubin, as the driver's boundary would have them probed."""

import linecache
from collections import Counter

from kerntrace.compiler import tools
from kerntrace.compiler.ptx import rounding
from kerntrace.compiler.sass.cubin import CubinFile
from kerntrace.compiler.sass.markers import HAS_MARKERS
from kerntrace.compiler.sass.twin import make_twin
from kerntrace.config import ProbeConfig


class Listener:
    """As much of a recorder as a front end needs to compile."""

    def __init__(self):
        self.is_recording, self.warnings = False, []

    def warn(self, text):
        self.warnings.append(text)


def twin_of(cubin, config=None):
    (kernel,) = (each for each in CubinFile(cubin).functions if each.is_kernel)
    twin = make_twin(cubin, kernel.symbol, config or ProbeConfig())
    assert twin.declined == {}
    return twin


def sites_in(cubin):
    """Without --auto, the boundary takes only a module that announces its markers."""
    twin, file = twin_of(cubin), CubinFile(cubin)
    sites = twin.sites[1:]
    assert twin.rounding_unchecked == ""
    assert (HAS_MARKERS in map(file.name_of, range(len(file.symbols)))) == bool(sites)
    return sites


def kinds_and_names(sites):
    return sorted((site.kind.value, site.name) for site in sites)


def ranges_named(*names):
    return sorted((kind, name) for kind in ("begin", "end") for name in names)


def source_of(site):
    return linecache.getline(site.file, site.line).strip()


def arithmetic(cubin):
    """How many multiplies, adds and fused multiply-adds it has."""
    return sum(rounding.count_machine_code(tools.disassemble(cubin)).values(), Counter())
