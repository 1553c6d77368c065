"""Programs that were neither edited nor rebuilt, probed at the driver's boundary."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import kerntrace
from kerntrace.analysis.coverage import Coverage
from kerntrace.analysis.gpu_time import KERNEL, GpuTime
from kerntrace.recording.sites import CLOSED_PREFIX
from tests.support import expected, kernels, native
from tests.support.commands import ROOT, cli, python, write
from tests.support.cubins import by_nvcc
from tests.support.rows import count, rows

pytestmark = [
    pytest.mark.requires_gpu,
    pytest.mark.usefixtures("sm_90"),
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
]

ELSEWHERE = """#include <cstdio>
__device__ unsigned elsewhere(unsigned at) { if (at == 3) printf("there\\n"); return 7 * at; }"""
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
    ],
)
def test_a_program_that_plain_nvcc_built(flags, tmp_path):
    files = ROOT / "tests/support/whole_program.cu", write(tmp_path / "other.cu", ELSEWHERE)
    text, trace = build_and_compare(tmp_path, files, *flags.split())
    assert "the node is its own: 1" in text
    launches, untouched = count(trace.launches, "kernel"), trace._survey.recording.untouched
    assert untouched.keys() <= {"pointers"}
    assert len(launches) + len(untouched) == 21
    wanted = {"stateful": 3, "variables": 2, "copy": 2, "chase": 2, "stack": 2, "roomy": 1}
    assert {name: launches[name] for name in wanted} == wanted
    assert (trace.lost, set(count(trace.warps, "status"))) == (0, {"complete"})
    assert any("some launches of variables ran without probes" in each for each in trace.notes)


def test_a_program_that_has_only_ptx_for_this_card(tmp_path):
    file = write(tmp_path / "k.cu", native.program("mirror<<<1, 64>>>(data);"))
    _, trace = build_and_compare(tmp_path, [file], "-arch=sm_80")
    assert count(trace.warps, "kernel") == {"mirror": 2}
    assert "came only as PTX" in trace.notes[0]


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


@pytest.mark.parametrize(
    "launch",
    [
        "waiter<<<1, 1, 0, a>>>((int*)data);",
        "waiter<<<1, 1, 0, a>>>((int*)data); cudaStreamDestroy(a);",
        """static std::atomic<bool> is_launched;
        std::thread([=] {
            waiter<<<1, 1, 0, cudaStreamPerThread>>>((int*)data); is_launched = true; pause();
        }).detach();
        while (!is_launched) {}""",
    ],
    ids=["stream", "destroyed", "thread"],
)
def test_a_kernel_that_waits_for_the_next_launch_is_not_left_waiting(launch, tmp_path):
    waiting = """#include <atomic>
        #include <thread>
        #include <unistd.h>
        __device__ volatile int flag;
        __global__ void waiter(int* out) {
            for (int tries = 0; tries < 15000 && !flag; ++tries) __nanosleep(1000000);
            *out = flag;
        }
        __global__ void setter(int* out) { flag = 1 + out[1]; }"""
    body = f"""cudaFuncAttributes loaded; cudaFuncGetAttributes(&loaded, setter);
        cudaStream_t a, b; cudaStreamCreate(&a); cudaStreamCreate(&b); cudaMemset(data, 0, 8);
        {launch} setter<<<1, 1, 0, b>>>((int*)data);
        cudaDeviceSynchronize(); setter<<<1, 1, 0, b>>>((int*)data);"""
    file = write(tmp_path / "k.cu", native.program(body, waiting))
    text, trace = build_and_compare(tmp_path, [file], "-arch=sm_90")
    assert (text, count(trace.launches, "kernel")) == ("1\n", {"waiter": 1, "setter": 1})
    assert any("setter ran without probes: the GPU was never idle" in each for each in trace.notes)


LATE = """__global__ void late(int* out) {
    for (int tries = 0; threadIdx.x < 32 && tries < 3000; ++tries) __nanosleep(1000000);
    __syncthreads();
    out[threadIdx.x] = 1;
}"""


@pytest.mark.parametrize(
    ("body", "status", "report"),
    [
        ("late<<<2, 96>>>(data);", 0, r"warps 1-2: in barrier wait \(k.cu:3\)"),
        (
            "mirror<<<1, 64>>>(nullptr);",
            1,
            r"faulted with CUDA_ERROR_ILLEGAL_ADDRESS, with 2 warps",
        ),
    ],
    ids=["hang", "fault"],
)
def test_a_bad_end_is_reported(body, status, report, tmp_path):
    write(tmp_path / "k.cu", native.program(body, LATE + native.MIRROR))
    subprocess.run(
        ["nvcc", "-arch=sm_90", "-lineinfo", "k.cu", "-o", "k"], cwd=tmp_path, check=True
    )
    done = cli("run", "--auto", "--hang-after=1", "./k", cwd=tmp_path, status=status)
    assert re.search(report, done.stderr), done.stderr


@pytest.mark.parametrize("flags", ["", "-rdc=true", "-rdc=true -dlto"])
def test_markers_with_one_define(flags, tmp_path):
    body = "payloads<<<1, 1>>>(data, 7); idle<<<1, 1>>>(data);"
    file = write(tmp_path / "k.cu", native.program(body, kernels.PAYLOADS + native.MIRROR))
    flags = "-arch=sm_90", "-DKERNTRACE_MARKERS", "-I", kerntrace.get_include(), *flags.split()
    _, trace = build_and_compare(tmp_path, [file], *flags, options=())
    expected.check_payloads(trace)
    assert (count(trace.launches, "kernel"), trace.notes) == ({"payloads": 1}, [])


@pytest.mark.parametrize(
    ("option", "warps"), [("--blocks=1,3", 8), ("--sms=0-", 16), ("--sms=999", 0)]
)
def test_blocks_and_sms_are_chosen(option, warps, tmp_path):
    files, options = (
        [ROOT / "tests/support/whole_program.cu"],
        ("--auto", option, "--kernel=cluster", "--kernel=speaks"),
    )
    _, trace = build_and_compare(tmp_path, files, "-arch=sm_90a", options=options)
    assert count(trace.warps, "kernel") == Counter(cluster=warps, speaks=warps)


def test_it_works_beside_torch_profiler_and_pauses(run):
    pytest.importorskip("torch")
    script = """
        import torch
        x = torch.ones(4096, device="cuda")
        kerntrace.pause(); x.sin_(); kerntrace.resume()
        with torch.profiler.profile() as profile:
            x.cos_(); torch.cuda.synchronize()
        print(sum("cos_kernel" in each.name for each in profile.events()))
    """
    done, trace = run(script, "--auto")
    names = "".join(count(trace.warps, "kernel"))
    assert (done.stdout, "cos_kernel" in names, "sin_kernel" in names) == ("1\n", True, False)


def test_doctor_checks_the_boundary(tmp_path):
    assert re.search(r"ok +boundary", cli("doctor", cwd=tmp_path).stdout)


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


@pytest.mark.alone
def test_a_thousand_of_pytorchs_kernels(tmp_path):
    pytest.importorskip("torch")
    shards = len(os.sched_getaffinity(0))
    differing, missed, probed, declined = set(), set(), set(), {}

    def compare(shard):
        words = ROOT / "tests" / "unedited" / "operators.py", shard, shards
        options = (
            "--auto",
            "--all",
            "--ring-size=256M",
            "--max-slices=100",
            "-o",
            f"{shard}.pftrace",
        )
        traced = cli("run", *options, *words, cwd=tmp_path, timeout=3000 / shards + 60)
        plain, trace = python(*words, cwd=tmp_path), kerntrace.load(tmp_path / f"{shard}.ktrace")
        differing.update(set(traced.stdout.splitlines()) ^ set(plain.stdout.splitlines()))
        missed.update(each for each in trace.notes if "without probes" in each or "left no" in each)
        probed.update(count(trace.launches, "kernel"))
        declined.update(trace._survey.recording.untouched)

    with ThreadPoolExecutor(shards) as pool:
        list(pool.map(compare, range(shards)))
    print(f"{len(probed)} probed; declined: {Counter(declined.values())}", file=sys.stderr)
    assert not differing | missed, "\n".join(sorted(differing | missed))
    assert len(probed) >= 1000
    assert len(declined) <= len(probed) / 100


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_a_sample_of_them_is_clean_under_compute_sanitizer(tmp_path):
    pytest.importorskip("torch")
    words = sys.executable, ROOT / "tests" / "unedited" / "operators.py", 1, 47
    options = "--auto", "--no-cupti", "-o", "t.pftrace", "--", "compute-sanitizer"
    assert "ERROR SUMMARY: 0 errors" in cli("run", *options, *words, cwd=tmp_path).stdout
    assert len(count(kerntrace.load(tmp_path / "t.ktrace").launches, "kernel")) >= 20
