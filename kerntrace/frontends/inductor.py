"""torch.compile launches most of its Triton kernels by itself, straight from their cubins."""

from __future__ import annotations

import functools
import json
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

from kerntrace.config import ProbeConfig
from kerntrace.errors import InstrumentError
from kerntrace.frontends.linking import Recorder, link_ptx
from kerntrace.frontends.triton import describe
from kerntrace.frontends.twins import Twins, keep_untraced, plain_copy, require

_RUNTIME = "torch._inductor.runtime"


def install(recorder: Recorder) -> None:
    heuristics = sys.modules[f"{_RUNTIME}.triton_heuristics"]
    static: Any = getattr(heuristics, "StaticallyLaunchedCudaKernel", None)
    tuner = getattr(heuristics, "CachingAutotuner", None)
    require("PyTorch", "2.11", (static, "load_kernel"), (static, "run"), (tuner, "bench"))
    load, run = static.load_kernel, static.run
    # Not kept on the kernels, which PyTorch pickles into its cache.
    twins: weakref.WeakKeyDictionary[Any, Twins[Any]] = weakref.WeakKeyDictionary()

    def make_twin(unloaded: Any, device: int, config: ProbeConfig) -> Any:
        cubin = (
            _instrument(recorder, Path(unloaded.cubin_path), device, config)
            if config.auto
            else None
        )
        if cubin is None:
            return None
        twin = plain_copy(unloaded)
        with tempfile.TemporaryDirectory(prefix="kerntrace-") as folder:
            twin.cubin_path = f"{folder}/traced.cubin"
            Path(twin.cubin_path).write_bytes(cubin)
            load(twin, device)
        return twin

    def load_kernel(kernel: Any, device: int) -> None:
        if kernel.function is None:
            make = functools.partial(make_twin, plain_copy(kernel), device)
            twins[kernel] = Twins(recorder, kernel.name, make)
        load(kernel, device)

    def launch(kernel: Any, *arguments: Any) -> None:
        own = twins.get(kernel)
        run((own and own.current()) or kernel, *arguments)

    static.load_kernel, static.run = load_kernel, launch
    keep_untraced(tuner, "bench")
    for name in ("TritonBenchmarker", "InductorBenchmarker"):  # these choose among templates
        if timer := getattr(sys.modules.get(f"{_RUNTIME}.benchmarking"), name, None):
            keep_untraced(timer, "benchmark_gpu")


def _instrument(recorder: Recorder, cubin: Path, device: int, config: ProbeConfig) -> bytes | None:
    try:
        ptx, metadata = (cubin.with_suffix(ending).read_text() for ending in (".ptx", ".json"))
    except FileNotFoundError:
        raise InstrumentError(
            "torch.compile's cache holds only its machine code; point TORCHINDUCTOR_CACHE_DIR at "
            "an empty folder"
        ) from None
    return link_ptx(recorder, describe(ptx, ptx, json.loads(metadata), config), device)
