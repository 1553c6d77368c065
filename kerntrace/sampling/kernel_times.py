"""How long each kernel's launches take, as CUPTI reports them while the script runs."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from kerntrace.common.arrays import Array, alike
from kerntrace.recording.format import ActivityKind
from kerntrace.recording.launch_log import size_of
from kerntrace.recording.module_table import ModuleTable

_LAUNCH_NS, _BLOCK_NS = 2_000, 10


def guess_ns(rows: Array) -> Array:
    """For each of a gate's rows, where CUPTI has timed nothing."""
    guessed: Array = _LAUNCH_NS + _BLOCK_NS * np.exp2(rows["size"])
    return guessed


class KernelTimes:
    def __init__(self, modules: ModuleTable) -> None:
        self._modules = modules
        self.names: dict[int, str] = {}  # by CUPTI's rows' ids for them
        self._totals: dict[tuple[str, int], list[int]] = defaultdict(lambda: [0, 0])

    def add(self, activity: Array) -> None:
        rows = activity[activity["kind"] == ActivityKind.KERNEL]
        size, ns = size_of(rows["grid"]), rows["end_ns"] - rows["start_ns"]
        for some in alike(np.unique(rows["name"], return_inverse=True)[1], size):
            name = self.names.get(int(rows["name"][some[0]]), "")
            total = self._totals[name, int(size[some[0]])]
            total[:] = total[0] + int(ns[some].sum()), total[1] + len(some)

    def mean_ns(self, rows: Array) -> Array:
        """For each of a gate's rows."""
        names = {
            module.first_kernel_id + number: kernel.name
            for module in self._modules.modules()
            for number, kernel in enumerate(module.kernels)
        }
        means = guess_ns(rows)
        for number, (kernel, size) in enumerate(rows[["kernel", "size"]].tolist()):
            ns, count = self._totals.get((names.get(kernel, ""), size), (0, 0))
            means[number] = ns / count if count else means[number]
        return means
