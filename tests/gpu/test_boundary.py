"""Programs that were neither edited nor rebuilt, probed at the driver's boundary."""

import shutil
import subprocess
import sys

import pytest

import kerntrace
from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.gpu_time import KERNEL, GpuTime
from kerntrace.recording.sites import CLOSED_PREFIX
from tests.support import native
from tests.support.commands import ROOT, cli, python, write
from tests.support.cubins import by_nvcc
from tests.support.rows import count, rows

pytestmark = [
    pytest.mark.requires_gpu,
    pytest.mark.usefixtures("sm_90"),
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
]

ELSEWHERE = """#include <cstdio>
__device__ unsigned elsewhere(unsigned at) { if (at == 3) printf("elsewhere\\n"); return 7 * at; }"""
DOUBLE = """__device__ int bias = 100;
extern "C" __global__ void twice(int* out) { out[threadIdx.x] = 2 * out[threadIdx.x] + bias; }"""
LOADS = """
    import ctypes
    from cuda.bindings import driver as cu
    def call(name, *arguments):
        status, *results = getattr(cu, name)(*arguments)
        assert status == 0, (name, status)
        return results[0] if results else None
    out = cupy.ones(32, "i4")
    def launch(function):
        arguments = (out.data.ptr,), (ctypes.c_void_p,)
        call("cuLaunchKernel", int(function), 1, 1, 1, 32, 1, 1, 0, 0, arguments, 0)
    for path in (b"k.cubin", b"k.fatbin", b"k.ptx"):
        image, none = open(path, "rb").read(), ([], [], 0, [], [], 0)
        for module in (
            call("cuModuleLoad", path),
            call("cuModuleLoadData", image),
            call("cuModuleLoadDataEx", image, 0, [], []),
        ):
            launch(call("cuModuleGetFunction", module, b"twice"))
            launch(call("cuModuleEnumerateFunctions", 1, module)[0])
            call("cuModuleUnload", module)
        for library in (
            call("cuLibraryLoadData", image, *none), call("cuLibraryLoadFromFile", path, *none)
        ):
            launch(kernel := call("cuLibraryEnumerateKernels", 1, library)[0])
            launch(call("cuKernelGetFunction", kernel))
            launch(call("cuModuleGetFunction", call("cuLibraryGetModule", library), b"twice"))
            call("cuLibraryUnload", library)
    print(out.get()[31])
"""


def build_and_compare(folder, files, *flags, options=("--auto",)):
    subprocess.run(["nvcc", *flags, *files, "-o", "k"], cwd=folder, check=True)
    plain = subprocess.run(["./k"], cwd=folder, check=True, capture_output=True, text=True)
    assert cli("run", *options, "./k", cwd=folder).stdout == plain.stdout
    return plain.stdout, kerntrace.load(folder / "k.ktrace")


@pytest.mark.parametrize(
    "flags",
    [
        "-arch=sm_90a",
        "-arch=sm_90a -rdc=true -DSEPARATE --default-stream=per-thread",
        "-arch=sm_90 -dlto -DSEPARATE -rdc=true",
        "-arch=compute_90",
    ],
)
def test_a_program_that_plain_nvcc_built(flags, tmp_path):
    files = ROOT / "tests/support/whole_program.cu", write(tmp_path / "other.cu", ELSEWHERE)
    text, trace = build_and_compare(tmp_path, files, *flags.split())
    assert "the node is its own: 1" in text
    launches, untouched = count(trace.launches, "kernel"), trace._survey.recording.untouched
    assert untouched.keys() <= {"pointers"}
    assert len(launches) + len(untouched) == 21
    expected = {"stateful": 3, "variables": 2, "copy": 2, "chase": 2, "stack": 2, "roomy": 1}
    assert {name: launches[name] for name in expected} == expected
    assert (trace.lost, set(count(trace.warps, "status"))) == (0, {"complete"})
    assert any("some launches of variables ran without probes" in each for each in trace.notes)


def test_every_way_of_loading_a_module(run, tmp_path):
    for kind in ("cubin", "fatbin", "ptx"):
        (tmp_path / f"k.{kind}").write_bytes(by_nvcc(DOUBLE, "-arch=sm_90", f"-{kind}"))
    done, trace = run(LOADS, "--auto")
    assert int(done.stdout) == -100  # its 1 has been shifted out
    assert count(trace.launches, "kernel")["twice"] == 36


@pytest.mark.parametrize("launch", ["cooperative", "ordinary"])
@pytest.mark.alone
def test_a_grid_that_just_fills_the_gpu(launch, cupy, tmp_path):
    blocks = 2 * cupy.cuda.Device().attributes["MultiProcessorCount"]
    body = {
        "cooperative": f"cudaLaunchCooperativeKernel((void*)crowd, {blocks}, 1024, arguments);",
        "ordinary": f"crowd<<<{blocks}, 1024>>>((float*)data);",
    }[launch]
    body += "cudaMemcpyFromSymbol(data, abandoned, 4, 0, cudaMemcpyDeviceToDevice);"
    file = write(tmp_path / "k.cu", native.program(body, native.CROWD))
    text, trace = build_and_compare(tmp_path, [file], "-arch=sm_90", "-DSPINS")
    assert (text, rows(trace.launches, "blocks")) == ("0\n", [(blocks,)])


def test_a_kernel_that_waits_for_the_next_launch_is_not_left_waiting(tmp_path):
    kernels = """__device__ volatile int flag;
        __global__ void waiter(int* out) {
            for (int tries = 0; tries < 15000 && !flag; ++tries) __nanosleep(1000000);
            *out = flag;
        }
        __global__ void setter(int* out) { flag = 1 + out[1]; }"""
    body = """cudaFuncAttributes loaded; cudaFuncGetAttributes(&loaded, setter);
        cudaStream_t a, b; cudaStreamCreate(&a); cudaStreamCreate(&b); cudaMemset(data, 0, 8);
        waiter<<<1, 1, 0, a>>>((int*)data); setter<<<1, 1, 0, b>>>((int*)data);
        cudaDeviceSynchronize(); setter<<<1, 1, 0, b>>>((int*)data);"""
    file = write(tmp_path / "k.cu", native.program(body, kernels))
    text, trace = build_and_compare(tmp_path, [file], "-arch=sm_90")
    assert (text, count(trace.launches, "kernel")) == ("1\n", {"waiter": 1, "setter": 1})
    assert any("setter ran without probes: the GPU was never idle" in each for each in trace.notes)


@pytest.mark.parametrize(
    ("script", "library"),
    [
        ("llama.py eager", "transformers"),
        ("llama.py compiled", "transformers"),
        ("flash_attention.py", "torch"),
        ("jax_pallas.py", "jax"),
    ],
)
def test_a_framework(script, library, tmp_path):
    pytest.importorskip(library)
    name, *arguments = script.split()
    words = ROOT / "tests" / "unedited" / name, *arguments
    plain = python(*words, cwd=tmp_path, timeout=400)
    traced = cli("run", "--auto", "-o", "t.pftrace", *words, cwd=tmp_path, timeout=400)
    assert traced.stdout == plain.stdout
    survey = kerntrace.load(tmp_path / "t.ktrace")._survey
    reasons, probed = (
        survey.recording.untouched,
        {each.name for each in survey.catalog.kernels.values()},
    )
    ns = {
        each.name: each.total_ns
        for each in GpuTime(Coverage(survey)).ranked
        if each.kind == KERNEL and not reasons.get(each.name, "").startswith(CLOSED_PREFIX)
    }
    share = sum(ns[name] for name in ns if name in probed) / sum(ns.values())
    print(f"{script}: {share:.2%} in {len(probed)} probed kernels", file=sys.stderr)
    assert share >= 0.99, {name: reasons.get(name) for name in ns if name not in probed}
