"""Programs with no Python, and workers: they run as they would, and nothing goes missing unsaid."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

import kerntrace
from tests.support import kernels, native
from tests.support.commands import cli, write
from tests.support.rows import count, rows

pytestmark = [
    pytest.mark.requires_gpu,
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
]


@pytest.fixture
def traced(tmp_path):
    def build_and_run(body, *flags, kernels=native.MIRROR, status=0):
        write(tmp_path / "k.cu", native.program(body, kernels))
        cli("nvcc", "--auto", "-arch=native", *flags, "k.cu", "-o", "k", cwd=tmp_path)
        done = cli("run", "./k", cwd=tmp_path, status=status)
        return done, kerntrace.load(tmp_path / "k.ktrace")

    return build_and_run


@pytest.mark.parametrize(
    "launch",
    [
        "if (cudaLaunchCooperativeKernel((void*)crowd, 2 * sms, 1024, arguments)) return 2;",
        "crowd<<<2 * sms, 1024>>>((float*)data);",
    ],
    ids=["cooperative", "ordinary"],
)
@pytest.mark.alone
def test_a_grid_that_just_fills_the_gpu_still_runs(traced, cupy, launch):
    card = cupy.cuda.Device().attributes
    if card["MaxThreadsPerMultiProcessor"] < 2048:
        pytest.skip("two such blocks never fit on this card")
    sms = card["MultiProcessorCount"]
    check = "cudaMemcpyFromSymbol(data, abandoned, 4, 0, cudaMemcpyDeviceToDevice);"
    done, trace = traced(f"int sms = {sms}; {launch} {check}", "-DSPINS", kernels=native.CROWD)
    assert (done.stdout, rows(trace.launches, "blocks")) == ("0\n", [(2 * sms,)])


GRAPH = """cudaGraph_t graph; cudaGraphNode_t node; cudaGraphExec_t exec;
    cudaGraphCreate(&graph, 0);
    cudaGraphNodeParams any = {cudaGraphNodeTypeKernel};
    any.kernel.gridDim = 1, any.kernel.blockDim = 64, any.kernel.kernelParams = arguments;
    any.kernel.func = (void*)mirror;
    cudaGraphAddNode(&node, graph, nullptr, nullptr, 0, &any);
    cudaGraphInstantiate(&exec, graph); cudaGraphLaunch(exec, 0);"""


def test_a_node_that_is_added_by_its_general_parameters(traced):
    done, trace = traced(GRAPH)
    assert (done.stdout, count(trace.waits, "kernel"), trace.notes) == ("1\n", {"mirror": 2}, [])


def test_a_launch_that_bypasses_every_hook_is_counted(traced):
    body = """cudaFunction_t function; void* launch; cudaGetFuncBySymbol(&function, (void*)mirror);
        cudaGetDriverEntryPointByVersion("cuLaunchKernel", &launch, 12000, 0);
        ((decltype(&cuLaunchKernel))launch)(function, 1, 1, 1, 64, 1, 1, 0, 0, arguments, 0);"""
    done, trace = traced(body)
    assert (done.stdout, len(trace.warps)) == ("1\n", 0)
    assert re.search("CUPTI timed 1 launch .* 1 of 1 of mirror", done.stderr)


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("", 1, "faulted with CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("if (cudaDeviceSynchronize()) abort();", -6, "may be a fault and not a hang"),
    ],
    ids=["exit", "abort"],
)
def test_a_fault_is_not_taken_for_a_hang(traced, ending, status, words):
    done, _ = traced(f"mirror<<<1, 64>>>(nullptr); {ending}", status=status)
    assert words in done.stderr


@pytest.mark.alone
def test_the_set_up_inside_the_programs_timer_is_shown(traced):
    body = """cudaEvent_t a, b; float ms; cudaEventCreate(&a); cudaEventCreate(&b);
        cudaEventRecord(a); mirror<<<1, 64>>>(data); cudaEventRecord(b); cudaEventSynchronize(b);
        cudaEventElapsedTime(&ms, a, b); printf("%f\\n", ms);"""
    done, trace = traced(body)
    durations = dict(rows(trace.activity, "name", "duration_ns"))
    assert durations["kerntrace set-up"] == pytest.approx(
        float(done.stdout.split()[0]) * 1e6, rel=0.2
    )
    assert "set-up held up 1 first launch" in done.stderr


def test_every_replay_is_counted_however_many_records_are_lost(traced, tmp_path):
    body = """cudaStream_t stream; cudaGraph_t graph; cudaGraphExec_t exec;
        cudaStreamCreate(&stream);
        cudaDeviceSynchronize(); cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
        for (int i = 0; i < 200; ++i) mirror<<<1, 64, 0, stream>>>(data);
        cudaStreamEndCapture(stream, &graph); cudaGraphInstantiate(&exec, graph);
        for (int i = 0; i < 500; ++i) cudaGraphLaunch(exec, stream);"""
    traced(body)
    cli("run", "--ring-size=80M", "./k", cwd=tmp_path)
    found = json.loads(cli("summary", "k.ktrace", "--json", cwd=tmp_path).stdout)
    (kernel,) = found["kernels"]
    assert found["lost"] > 0
    assert (kernel["launches"], kernel["warps_launched"]) == (100_000, 200_000)


@pytest.mark.parametrize("ending", ["pool.terminate()", "pool.close(); pool.join()"])
def test_a_fork_pools_kernels_are_on_their_streams(run, ending):
    _, trace = run(
        f"""
        import multiprocessing
        def task(_):
            cupy.RawKernel(TICKS, "ticks")((1,), (32,), (np.int32(3), np.int32(0)))
            cupy.cuda.Device().synchronize()
        pool = multiprocessing.get_context("fork").Pool(2)
        pool.map(task, range(6), 1); {ending}
        """,
        TICKS=kernels.TICKS,
    )
    assert (len(trace.launches), trace.launches["activity_id"].null_count) == (6, 0)


def test_a_program_that_a_release_built_still_traces(tmp_path):
    released = os.environ.get("KERNTRACE_RELEASED")
    if not released:
        pytest.skip("set KERNTRACE_RELEASED to a checkout of a release")
    write(tmp_path / "k.cu", native.program("mirror<<<3, 64>>>(data);"))
    build = [sys.executable, "-m", "kerntrace", "nvcc", "--auto", "-arch=native"]
    subprocess.run([*build, tmp_path / "k.cu", "-o", tmp_path / "k"], cwd=released, check=True)
    assert b"kerntrace_announce" not in (tmp_path / "k").read_bytes()
    cli("run", "./k", cwd=tmp_path)
    trace = kerntrace.load(tmp_path / "k.ktrace")
    assert (count(trace.waits, "kernel"), trace.lost) == ({"mirror": 6}, 0)
