"""Cycles added per event, with 32 dependent FMAs between events and one range per iteration.

Lone: one warp per SM, where idle issue slots hide part of the cost. Full: 32 warps per SM, in
issue cycles, which is the SM's time over the events of the 8 warps that share a scheduler.
"""

import ctypes
import json
import shutil
import tempfile
from pathlib import Path

import cupy
import numpy as np

import kerntrace
from benchmarks.shared import Row, by_both_routes, proton, python, shown

ITERATIONS = 2000
FMAS = "fma.rn.f32 {0}, {0}, 0f3F000000, {0};" * 32
SOURCE = f"""
#include <kerntrace.cuh>
extern "C" __global__ void __launch_bounds__(1024) event_cost(long long* cycles, float x, int n) {{
    x += threadIdx.x;
    __syncthreads();
    const long long start = clock64();
    #pragma unroll 1
    for (int i = 0; i < n; ++i) {{
        KT_BEGIN("range");
        asm volatile("{FMAS.format("%0")}" : "+f"(x));
        KT_END("range");
        asm volatile("{FMAS.format("%0")}" : "+f"(x));
    }}
    cycles[blockIdx.x * blockDim.x + threadIdx.x] = clock64() - start + (x == 1.5f);
}}
"""
LAUNCHER = f"""
extern "C" void launch(long long* cycles, int blocks, int threads) {{
    event_cost<<<blocks, threads>>>(cycles, 0, {ITERATIONS});
}}
"""


def cycles_per_step(launch, warps):
    """`launch(cycles, blocks)` has each thread store how long its loop took."""
    blocks = cupy.cuda.Device().attributes["MultiProcessorCount"]
    cycles, samples = cupy.zeros((blocks, 32 * warps), np.int64), []
    for _ in range(5):
        launch(cycles, blocks)
        samples.append(np.median(cycles.get().max(axis=1)))
    return float(np.median(samples)) / (2 * ITERATIONS) / max(warps // 4, 1)


def cost(kernel, warps):
    def steps(build):
        def launch(cycles, blocks):
            build((blocks,), (32 * warps,), (cycles, np.float32(0), np.int32(ITERATIONS)))

        return cycles_per_step(launch, warps)

    untraced = steps(kernel.untraced)
    with kerntrace.capture() as capture:
        traced = steps(kernel.traced)
    assert capture.trace.events > 0
    return traced - untraced, untraced


def costs_through_nvcc():
    """The same kernel and the same launches, from a library that `kerntrace nvcc` has built."""
    arch = f"-arch=sm_{cupy.cuda.Device().compute_capability}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cu").write_text(SOURCE + LAUNCHER)
        flags = arch, "-ftz=true", "--shared", "-Xcompiler=-fPIC"
        python("-m", "kerntrace", "nvcc", *flags, "k.cu", "-o", "k.so", cwd=folder)
        return json.loads(
            python("-m", "kerntrace", "run", "-m", "benchmarks.event_cost", cwd=folder)
        )


def measure():
    built = costs_through_nvcc() if shutil.which("nvcc") else None
    theirs = proton("event_cost")
    for label, warps, target in (("lone warp", 1, 6), ("full SM", 32, 6.5)):
        (added, _), (by_ptx, base) = by_both_routes(
            lambda options, warps=warps: cost(
                kerntrace.Kernel(SOURCE, "event_cost", options), warps
            )
        )
        figure, other = (
            f"cycles per event, {label} (on top of {base:.1f})",
            shown(theirs, str(warps), "{:.1f}"),
        )
        yield Row(figure, f"{added:.1f}", f"<= {target}", other, f"{by_ptx:.1f}")
        yield Row(
            "  built by `kerntrace nvcc`",
            "",
            ptx=f"{built[str(warps)] - base:.1f}" if built else "needs nvcc",
        )


if __name__ == "__main__":
    library = ctypes.CDLL("./k.so")

    def steps_in_library(warps):
        def launch(cycles, blocks):
            library.launch(ctypes.c_void_p(cycles.data.ptr), blocks, 32 * warps)

        return cycles_per_step(launch, warps)

    print(json.dumps({warps: steps_in_library(warps) for warps in (1, 32)}))
