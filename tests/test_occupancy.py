"""Probes must not stop a launch from running: how many blocks fit, and when that has to stay."""

import dataclasses
import shutil

import pytest

from kerntrace.compiler.occupancy import resident_blocks
from kerntrace.compiler.ptx import build
from kerntrace.compiler.ptx.reader import read_ptx
from kerntrace.compiler.ptx.spinning import kernels_that_spin
from kerntrace.compiler.resources import KernelReport, Resources
from tests.support import kernels, native
from tests.support.built import tables_in
from tests.support.commands import cli, write
from tests.support.compiling import source


@pytest.mark.parametrize(
    ("arch", "registers", "threads", "shared", "blocks"),
    [
        ("sm_90a", 32, 256, 0, 8),
        ("sm_90a", 33, 256, 0, 6),
        ("sm_90a", 38, 1024, 0, 1),
        ("sm_90a", 168, 384, 0, 1),
        ("sm_90a", 16, 32, 0, 32),
        ("sm_80", 32, 128, 48 << 10, 3),
        ("sm_86", 32, 1024, 0, 1),
        ("sm_88", 32, 512, 0, 3),
        ("sm_107", 32, 512, 0, 2),
        ("sm_130", 32, 512, 0, None),
    ],
)
def test_blocks_on_an_sm(arch, registers, threads, shared, blocks):
    assert resident_blocks(arch, threads, registers, 1, shared, 0) == blocks


def report(arch="sm_90a", limit=None, **fields):
    return KernelReport(
        "k", "k", arch, limit, *(Resources(n, 0, 0, ()) for n in (30, 38)), **fields
    )


def test_lost_occupancy_is_counted_in_whole_blocks():
    assert (
        report()
        .lost_occupancy()
        .endswith("as few as 1 block of 1,024 threads on an SM instead of 2")
    )
    fixed = {"limit": 256, "has_fixed_block": True}
    assert (
        report(**fixed)
        .lost_occupancy()
        .endswith("for 6 blocks of 256 threads on an SM instead of 8")
    )
    assert report(**fixed, dynamic_shared=100_000).lost_occupancy() is None


def test_an_unknown_card_is_named_and_gets_no_more_registers():
    unknown = report("sm_130")
    assert "does not know the limits of sm_130" in unknown.lost_occupancy()
    assert (
        unknown.most_registers(keep_occupancy=False),
        report().most_registers(keep_occupancy=False),
    ) == (30, 64)


def test_a_cooperative_kernel_keeps_its_occupancy():
    described = source(kernels.register_hog(22))
    (free,) = build.build_source(described).kernels
    (held,) = build.build_source(dataclasses.replace(described, cooperative=True)).kernels
    assert (free.traced.registers > 32, held.traced.registers <= 32) == (True, True)
    assert (bool(free.lost_occupancy()), held.lost_occupancy()) == (True, None)


POLL = 'int v; do asm volatile("ld.HOW.s32 %0, [%1];" : "=r"(v) : "l"(p)); while (!v);'
SPINS = {
    "volatile": "while (*(volatile int*)p < n);",
    "atomic": "while (atomicAdd(p, 0) < n);",
    "lock": "while (atomicCAS(p, 0, 1));",
    "fenced": "while (*p < n) __threadfence();",
    "acquire": POLL.replace("HOW", "acquire.gpu"),
    "uncached": POLL.replace("HOW", "global.cg"),
    "in_a_call": "spin_on(p);",
    "on_a_call": "while (!peek(p));",
    "through_shared": """__shared__ volatile int seen;
        do { if (!threadIdx.x) seen = *(volatile int*)p; __syncthreads(); } while (!seen);""",
    "voted": "while (!__syncthreads_or(*(volatile int*)p));",
}
OTHERS = {
    "sum": "int s = 0; for (int i = 0; i < n; ++i) s += __ldcg(p + i); *p = s;",
    "histogram": "for (int i = 0; i < n; ++i) atomicAdd(p + p[i + 9], 1);",
    "last_block": "if (atomicAdd(p, 1) == n) for (int i = 0; i < n; ++i) p[i] = 0;",
    "search": "while (*p < n) ++p; *p = 0;",
    "own_flag": "__shared__ volatile int flag; while (!flag);",
}


def test_kernels_whose_blocks_may_wait_for_each_other_are_found():
    text = """__device__ __noinline__ void spin_on(volatile int* p) { while (!*p); }
    __device__ __noinline__ int peek(volatile int* p) { return *p; }"""
    for name, body in (SPINS | OTHERS).items():
        text += f'\nextern "C" __global__ void {name}_(int* p, int n) {{ {body} }}'
    module = read_ptx(build.compile_source(source(text), traced=False).text)
    found = kernels_that_spin(module) & {kernel.name for kernel in module.kernels}
    assert found == {f"{name}_" for name in SPINS}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    ("spins", "host_code", "is_held"),
    [
        (True, "", True),
        (False, "", False),
        (False, "cudaLaunchCooperativeKernel((void*)crowd, 2, 1024, nullptr);", True),
        (False, "int n; cudaOccupancyMaxActiveBlocksPerMultiprocessor(&n, crowd, 1024, 0);", True),
    ],
    ids=["spin", "free", "cooperative", "asks"],
)
def test_nvcc_keeps_a_full_grid_resident_wherever_it_may_matter(
    tmp_path, spins, host_code, is_held
):
    write(tmp_path / "k.cu", f"{native.CROWD} void launch() {{ {host_code} }}")
    cli("nvcc", "--auto", "-arch=sm_90a", f"-DSPINS={int(spins)}", "--cubin", "k.cu", cwd=tmp_path)
    (kernel,) = tables_in(tmp_path / "k.cubin")[0]["kernels"]
    assert kernel["untraced_registers"] <= 32
    assert (kernel["traced_registers"] <= 32) == is_held
