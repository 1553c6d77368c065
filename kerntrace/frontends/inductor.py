"""torch.compile launches most of its Triton kernels by itself, straight from their cubins."""

from __future__ import annotations

import functools
import json
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

from kerntrace.common.files import write_file
from kerntrace.common.text import decode
from kerntrace.config import Auto, ProbeConfig
from kerntrace.errors import InstrumentError
from kerntrace.frontends import boundary
from kerntrace.frontends.linking import Linked, Recorder, link_ptx
from kerntrace.frontends.triton import describe
from kerntrace.frontends.twins import (
    Twins,
    is_left_out,
    keep_untraced,
    put_behind_the_gate,
    require,
    unloaded_copy,
)

_RUNTIME = "torch._inductor.runtime"


def install(recorder: Recorder) -> None:
    heuristics = sys.modules[f"{_RUNTIME}.triton_heuristics"]
    static: Any = getattr(heuristics, "StaticallyLaunchedCudaKernel", None)
    tuner: Any = getattr(heuristics, "CachingAutotuner", None)
    require("PyTorch", "2.11 to 2.16", (static, "load_kernel"), (static, "run"), (tuner, "bench"))
    load, run = static.load_kernel, static.run
    # Not kept on the kernels, which PyTorch pickles into its cache.
    choosers: weakref.WeakKeyDictionary[Any, _InductorChooser] = weakref.WeakKeyDictionary()

    def load_kernel(kernel: Any, device: int) -> None:
        if kernel not in choosers and kernel.function is None:
            choosers[kernel] = _InductorChooser(recorder, kernel, device, load)
        load(kernel, device)

    def launch(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        chooser = choosers.get(kernel)
        twin = chooser and chooser.twin_of(kernel)
        if twin and is_left_out(twin, arguments):
            boundary.call_hands_off(run, kernel, *arguments, **keywords)
        else:
            run(twin or kernel, *arguments, **keywords)

    static.load_kernel, static.run = load_kernel, launch
    if hasattr(tuner, "_build_fast_launcher"):
        # From the second launch on, that would call the untraced function straight from C.
        tuner._build_fast_launcher = lambda *_: None
    keep_untraced(recorder, tuner, "bench")
    for name in ("TritonBenchmarker", "InductorBenchmarker"):  # these choose among templates
        if timer := getattr(sys.modules.get(f"{_RUNTIME}.benchmarking"), name, None):
            keep_untraced(recorder, timer, "benchmark_gpu")


class _InductorChooser:
    """One kernel's twins, on each device that it is launched on."""

    def __init__(self, recorder: Recorder, kernel: Any, device: int, load: Any) -> None:
        self._recorder, self._device, self._load = recorder, device, load
        self._unloaded = unloaded_copy(kernel, device_agnostic=False)  # loading forgets the cubin
        self._twins: dict[int, Twins[Any]] = {}

    def twin_of(self, kernel: Any) -> Any:
        is_agnostic = getattr(kernel, "device_agnostic", False)
        device = kernel._current_device() if is_agnostic else self._device
        if device not in self._twins:
            # Only its handle, as the kernel must not be kept alive.
            original = None if is_agnostic else kernel.function
            make = functools.partial(self._make_twin, original, device)
            self._twins[device] = Twins(self._recorder, kernel.name, make)
        return self._twins[device].current()

    def _make_twin(self, original: int | None, device: int, config: ProbeConfig) -> Any:
        if config.auto is Auto.OFF:
            return None
        linked = _instrument(self._recorder, Path(self._unloaded.cubin_path), device, config)
        if linked is None:
            return None
        with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
            write_file(path := Path(folder, "traced.cubin"), linked.cubin)
            twin = unloaded_copy(self._unloaded, cubin_path=str(path))
            self._load(twin, device)
        put_behind_the_gate(twin, linked, original)
        return twin


def _instrument(recorder: Recorder, cubin: Path, device: int, config: ProbeConfig) -> Linked | None:
    try:
        ptx, metadata = (
            decode(cubin.with_suffix(ending).read_bytes()) for ending in (".ptx", ".json")
        )
    except FileNotFoundError:
        if boundary.probes_all():
            return None
        raise InstrumentError(
            "torch.compile's cache holds only its machine code; point TORCHINDUCTOR_CACHE_DIR at "
            "an empty folder"
        ) from None
    return link_ptx(recorder, describe(ptx, ptx, json.loads(metadata), config), device)
