"""Proton's side of the benchmarks, in its default mode. It writes result.json.

Proton instruments only Triton, so these are Triton kernels shaped like the CUDA ones.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import triton
import triton.language as tl
import triton.profiler as proton
import triton.profiler.language as pl
from triton.profiler.hooks.instrumentation import InstrumentationHook

from benchmarks import event_cost, export, slowdown
from kerntrace.analysis.statistics import median_interval
from kerntrace.testing.timing import Workspace, time_pairs

FMAS = tl.constexpr(event_cost.FMAS.format("$0"))


@triton.jit
def clock(after):
    return tl.inline_asm_elementwise("mov.u64 $0, %clock64;", "=l,f", [after], tl.int64, False, 1)


@triton.jit
def event_loop(cycles, n, threads: tl.constexpr):
    lane = tl.arange(0, threads)
    x = lane.to(tl.float32)
    tl.debug_barrier()
    start = clock(x)
    for _ in tl.range(n, loop_unroll_factor=1):
        pl.enter_scope("range")
        x = tl.inline_asm_elementwise(FMAS, "=f,0", [x], tl.float32, False, 1)
        pl.exit_scope("range")
        x = tl.inline_asm_elementwise(FMAS, "=f,0", [x], tl.float32, False, 1)
    tl.store(cycles + tl.program_id(0) * threads + lane, clock(x) - start + (x == 1.5))


@triton.jit
def saxpy(x, y):
    pl.enter_scope("saxpy")
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, 1.5 * tl.load(x + at) + tl.load(y + at))
    pl.exit_scope("saxpy")


@triton.jit
def gemm(a, b, c, size, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr, split: tl.constexpr):
    band, within = tl.program_id(0) // (16 * size // n), tl.program_id(0) % (16 * size // n)
    rows = (band * 16 + within % 16) * m + tl.arange(0, m)
    columns, depth = within // 16 * n + tl.arange(0, n), tl.arange(0, k)
    total = tl.zeros((m, n), tl.float32)
    for step in range(0, size, k):
        pl.enter_scope("step")
        left = tl.load(a + rows[:, None] * size + step + depth[None, :])
        right = tl.load(b + (step + depth[:, None]) * size + columns[None, :])
        if split:
            pl.exit_scope("step")
            pl.enter_scope("multiply")
        total = tl.dot(left, right, total, input_precision="ieee")
        if split:
            pl.exit_scope("multiply")
        else:
            pl.exit_scope("step")
    tl.store(c + rows[:, None] * size + columns[None, :], total.to(c.dtype.element_ty))


@triton.jit
def workload(data, ranges):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    for _ in range(ranges):
        pl.enter_scope("update")
        at = (at * 33 - at % 32 * 32 + 32) % (1 << 24)
        tl.store(data + at, tl.load(data + at) + 1)
        pl.exit_scope("update")


def start(*, read_back):
    if not read_back:
        # Only the kernels are being timed, so skip the copy and the parsing after each launch.
        InstrumentationHook.enter = InstrumentationHook.exit = lambda self, metadata: None
    proton.start("proton", data="trace", backend="instrumentation", mode="default")


def measure_event_cost():
    def steps(warps):
        def launch(cycles, blocks):
            arguments = torch.as_tensor(cycles), event_cost.ITERATIONS, 32 * warps
            event_loop[(blocks,)](*arguments, num_warps=warps)

        return event_cost.cycles_per_step(launch, warps)

    plain = {warps: steps(warps) for warps in (1, 32)}
    start(read_back=False)
    return {warps: steps(warps) - base for warps, base in plain.items()}


def measure_slowdown():
    def matrices(size, dtype, m, n, k, split):
        a, b, c = torch.randn(3, size, size, dtype=dtype, device="cuda")
        return gemm, size * size // (m * n), (a, b, c, size, m, n, k, split)

    vectors = torch.rand(2, 4 * slowdown.SAXPY_VECTORS, device="cuda")
    cases = {
        "saxpy": (saxpy, slowdown.SAXPY_VECTORS // 256, tuple(vectors)),
        "sgemm": matrices(slowdown.SGEMM_SIZE, torch.float32, 64, 64, 16, split=True),
        "gemm": matrices(slowdown.GEMM_SIZE, torch.float16, 128, 256, 64, split=False),
    }

    def build(kernel, blocks, arguments):
        compiled = kernel[(blocks,)](*arguments, num_warps=8, num_stages=3)
        return compiled, lambda: compiled[(blocks, 1, 1)](*arguments)

    plain = {name: build(*case) for name, case in cases.items()}
    start(read_back=False)
    results = {}
    for name, case in cases.items():
        compiled, launch = build(*case)
        assert "%clock" in compiled.asm["ptx"]
        assert "%clock" not in plain[name][0].asm["ptx"]
        times = time_pairs(plain[name][1], launch, Workspace({}, {}), 72)[8:]
        results[name] = 100 * (median_interval(times[:, 1] / times[:, 0])[0] - 1)
    return results


def measure_export():
    """Proton reads its buffer back as the launch returns, so the time counts from the launch."""
    start(read_back=True)
    data = torch.zeros(1 << 24, device="cuda")
    arguments, options = (data, export.RANGES + 1), {"num_warps": export.WARPS}
    compiled = workload.warmup(*arguments, grid=(export.BLOCKS,), **options)
    launch = compiled[(export.BLOCKS, 1, 1)]
    begun = time.perf_counter()
    launch(*arguments)
    proton.finalize()
    seconds = time.perf_counter() - begun
    (trace,) = Path().glob("proton.*")
    slices = trace.read_bytes().count(b'"update"')
    assert slices == export.BLOCKS * export.WARPS * (export.RANGES + 1), slices
    return {"seconds": seconds, "bytes": trace.stat().st_size / slices}


if __name__ == "__main__":
    pl.enable_semantic("triton")
    Path("result.json").write_text(json.dumps(globals()[f"measure_{sys.argv[1]}"]()))
    os._exit(0)  # or Proton would finalise a session that has read nothing back
