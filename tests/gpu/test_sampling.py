"""Launches that are left out on purpose, in programs of each kind. No speed target is set here."""

import json
import shutil
import signal
import subprocess
import sys
from collections import defaultdict

import pytest

import kerntrace
from kerntrace.analysis.left_out import LeftOut
from kerntrace.testing import assert_overhead
from tests.support import kernels
from tests.support.commands import ROOT, cli, cli_in_process, python, write
from tests.support.rows import count

pytestmark = [pytest.mark.requires_gpu, pytest.mark.usefixtures("sm_90")]

# `k LAUNCHES BLOCKS` prints a checksum. Without arguments, it launches once for each line of input.
PROGRAM = r"""
#include <cstdio>
#include <cstdlib>
#include <unistd.h>
__global__ void stir(unsigned* data) {
    unsigned* own = data + blockIdx.x * blockDim.x + threadIdx.x;
    for (int i = 0; i < 20; ++i) { *own = *own * 33 + i; __syncthreads(); }
}
int main(int count, char** words) {
    const int blocks = count > 2 ? atoi(words[2]) : 4;
    unsigned *data, first;
    cudaMalloc(&data, blocks * 256 * 4), cudaMemset(data, 1, blocks * 256 * 4);
    for (int left = count > 1 ? atoi(words[1]) : 0; left--; usleep(count > 3 ? 1000 : 0))
        stir<<<blocks, 256>>>(data);
    while (count == 1 && getchar() != EOF) stir<<<blocks, 256>>>(data), puts(""), fflush(stdout);
    cudaMemcpy(&first, data, 4, cudaMemcpyDeviceToHost);
    printf("%u\n", first);
}"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    source = write(tmp_path_factory.mktemp("stir") / "k.cu", PROGRAM)
    subprocess.run(["nvcc", "-arch=sm_90", source, "-o", source.with_suffix("")], check=True)
    return source.with_suffix("")


def summary_of(program, folder, options, *arguments):
    words = [str(each) for each in (program, *arguments)]
    plain = subprocess.run(words, check=True, capture_output=True, text=True)
    assert cli("run", "--auto", *options, *words, cwd=folder).stdout == plain.stdout
    summary = json.loads(cli_in_process("summary", "k.ktrace", "--json", cwd=folder).stdout)
    return summary, summary["kernels"][0]


def test_skip_and_count(program, tmp_path):
    summary, kernel = summary_of(program, tmp_path, ["--skip=5", "--count=8"], 20, 4)
    assert (kernel["launches"], kernel["recorded_launches"], kernel["warps"]) == (20, 8, 8 * 32)
    assert (summary["left_out"], summary["lost"], summary["unseen"]) == (12, 0, [])
    assert kernel["slowdown"]["launches"] == 8


@pytest.mark.alone
def test_a_budget_loses_nothing_and_estimates_what_a_whole_recording_shows(program, tmp_path):
    summary, sampled = summary_of(program, tmp_path, ["--budget=2"], 8000, 2000, "paced")
    assert (summary["lost"], summary["unseen"], sampled["launches"]) == (0, [], 8000)
    assert sampled["recorded_launches"] + summary["left_out"] == 8000
    summary, whole = summary_of(program, tmp_path, ["--skip=20", "--count=10"], 30, 2000, "paced")
    assert summary["lost"] == 0
    truth = {(row["name"], row["kind"]): row["share"] for row in whole["waits"]}
    assert all(row["share_error"] is not None for row in sampled["waits"])
    assert {(row["name"], row["kind"]): row["share"] for row in sampled["waits"]} == pytest.approx(
        truth, abs=0.02
    )


@pytest.mark.alone
@pytest.mark.parametrize("is_sampled", [True, False])
def test_a_flood_is_sampled_unless_all_is_asked_for(program, tmp_path, is_sampled):
    options = ["--max-size=256M"] if is_sampled else ["--max-size=256M", "--all"]
    summary, kernel = summary_of(program, tmp_path, options, 10_000, 2000)
    print(summary["notes"], kernel["notes"])
    assert (kernel["launches"], summary["left_out"] > 5000) == (10_000, is_sampled)
    assert (summary["lost"] == 0, summary["unseen"] == []) == (is_sampled, is_sampled)


def test_picks_go_to_a_few_sms_in_turn(program, tmp_path):
    options = "--budget=50", "--max-size=32M"
    summary, kernel = summary_of(program, tmp_path, options, 5000, 2000, "paced")
    print(summary["notes"], kernel["notes"])
    assert (summary["lost"], summary["unseen"], kernel["launches"]) == (0, [], 5000)
    assert not [each for each in kernel["notes"] if "probes on only some SMs" in each]
    trace, turns = kerntrace.load(tmp_path / "k.ktrace"), defaultdict(set)
    for launch, sm in count(trace.warps, "launch", "sm"):
        turns[launch].add(sm % 16)
    _, *picked = (frozenset(turns[launch]) for launch in sorted(turns))
    assert list(map(len, picked)) == [
        16 // each.stride for each in LeftOut(trace._survey).log.picks
    ]
    assert len({each for each in picked if len(each) < 16}) >= 3, picked


@pytest.mark.parametrize("how", ["never", "node", "update"])
def test_a_graphs_replays_are_sampled(how, tmp_path):
    source = ROOT / "tests" / "support" / "replays.cu"
    subprocess.run(["nvcc", "-arch=sm_90", source, "-o", tmp_path / "k"], check=True)
    summary, kernel = summary_of(tmp_path / "k", tmp_path, [], 3000, how)
    print(summary["notes"], kernel["notes"])
    assert (summary["lost"], summary["unseen"], kernel["launches"]) == (0, [], 300_000)
    assert kernel["recorded_launches"] + summary["left_out"] == 300_000
    assert summary["left_out"] > 250_000
    assert any("switched off" in each for each in summary["notes"]) == (how == "update")


def test_so_are_those_of_torch_compile(run, tmp_path):
    pytest.importorskip("torch")
    script = """
        import time, torch
        step = torch.compile(lambda x: (x * 1.5).sin().cumsum(1).cos(), mode="reduce-overhead")
        x = torch.arange(1 << 20, device="cuda").view(-1, 256) / 7
        for _ in range(500):
            x = step(x).clone()
            time.sleep(0.004)
        print(x.double().sum().item())
    """
    done, trace = run(script, "--auto", "--budget=50", "--kernel=triton*")
    print(done.stderr)
    assert done.stdout == python("script.py", cwd=tmp_path).stdout
    assert (trace.lost, trace.left_out > 450, len(trace.launches) > 2) == (0, True, True)
    assert not [each for each in trace.notes if "kept their" in each or "left no warps" in each]


@pytest.mark.parametrize("variable", ["const", "__device__"])
def test_a_flood_from_cupy_loses_nothing(run, variable):
    source = f"""{variable} unsigned step = 3;
    extern "C" __global__ void stir(unsigned* data) {{
        extern __shared__ unsigned held[];
        unsigned* own = data + blockIdx.x * blockDim.x + threadIdx.x;
        for (int i = 0; i < 20; ++i) {{ held[threadIdx.x] = *own += step; __syncthreads(); }}
    }}"""
    script = """
        stir, data = cupy.RawKernel(STIR, "stir"), cupy.zeros(2000 * 256, "u4")
        stir.max_dynamic_shared_size_bytes = 60_000
        for _ in range(3000):
            stir((2000,), (256,), (data,), shared_mem=60_000)
        print(np.unique(data.get()))
    """
    done, trace = run(script, "--auto", "--max-slices=100", STIR=source)
    print(done.stderr)
    assert done.stdout == "[180000]\n"
    assert (trace.lost, len(trace.launches) + trace.left_out) == (0, 3000)


def test_nor_does_one_from_markers_on_the_ptx_route(run):
    script = """
        ticks = cupy.RawKernel(TICKS, "ticks")
        for _ in range(300):
            ticks((1056,), (256,), (np.int32(1000), np.int32(0)))
        cupy.cuda.Device().synchronize()
    """
    done, trace = run(script, "--max-slices=100", TICKS=kernels.TICKS)
    print(done.stderr)
    assert (trace.lost, len(trace.launches) + trace.left_out) == (0, 300)
    assert trace.left_out > 250


def test_standby(program, tmp_path):
    command = sys.executable, "-m", "kerntrace", "run", "--auto", "--standby", program
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as run:
        assert "standing by" in run.stderr.readline()
        for launches in (2, 3, 4, 5):
            for _ in range(launches):
                print(file=run.stdin, flush=True)
                run.stdout.readline()
            run.send_signal(signal.SIGUSR2)
            assert "as SIGUSR2 asks" in run.stderr.readline()
        run.communicate(timeout=60)
    trace = kerntrace.load(tmp_path / "k.ktrace")
    assert count(trace.launches, "warps", "partial_warps") == {(32, 0): 3 + 5}
    assert count(trace.activity, "kind")["kernel"] == 3 + 5


@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_pytorch_gives_the_same_bits_with_some_launches_left_out(how, tmp_path):
    pytest.importorskip("transformers")
    words = ROOT / "tests" / "unedited" / "llama.py", how, 3
    traced = cli("run", "--auto", "--skip=1", "--count=1", *words, cwd=tmp_path, timeout=400)
    assert traced.stdout == python(*words, cwd=tmp_path, timeout=400).stdout
    trace = kerntrace.load(tmp_path / "llama.ktrace")
    kernels_launched = trace._survey.launches["kernel"].tolist()
    assert len(set(kernels_launched)) == len(kernels_launched) > 20
    assert trace.left_out > len(kernels_launched)
    assert not [note for note in trace.notes if "left no warps" in note or "kept their" in note]


def test_cupys_launches_are_chosen_too(run):
    script = """
        ticks, x = cupy.RawKernel(TICKS, "ticks"), cupy.zeros(1000)
        ticks.max_dynamic_shared_size_bytes = 100_000
        for marks in range(5):
            ticks((1,), (32,), (np.int32(marks), np.int32(0)), shared_mem=100_000)
            x += 1
        print(x.get()[0])
    """
    done, trace = run(script, "--auto", "--skip=2", "--count=2", TICKS=kernels.TICKS)
    assert (done.stdout, len(trace.marks), trace.left_out) == ("5.0\n", 2 + 3, 6)
    assert sorted(count(trace.launches, "kernel").values()) == [2, 2]


def test_so_are_a_kernels_and_without_the_boundary(run):
    script = """
        ticks = kerntrace.Kernel(TICKS, "ticks")
        for marks in range(5):
            ticks((1,), (32,), (np.int32(marks), np.int32(0)))
        cupy.cuda.Device().synchronize()
    """
    for route in ("ptx", "machine-code"):
        _, trace = run(script, f"--route={route}", "--skip=2", "--count=2", TICKS=kernels.TICKS)
        assert (len(trace.marks), trace.left_out) == (2 + 3, 3)


NUMBA = """
        from numba import cuda
        @cuda.jit
        def stir(data):
            at = cuda.grid(1)
            for step in range(20):
                data[at] += step
                cuda.syncthreads()
        data = cuda.to_device(np.zeros(2000 * 256, "u4"))
"""


def test_a_flood_from_numba_loses_nothing(run):
    pytest.importorskip("numba.cuda")
    script = """
        stream = cuda.stream()
        for _ in range(3000):
            stir[2000, 256, stream](data)
        stream.synchronize()
        print(np.unique(data.copy_to_host()))
    """
    done, trace = run(NUMBA + script, "--auto", "--max-slices=100")
    print(done.stderr)
    assert done.stdout == "[570000]\n"
    assert (trace.lost, len(trace.launches) + trace.left_out) == (0, 3000)
    assert trace.left_out > 2500


@pytest.mark.alone
@pytest.mark.parametrize("command", ["python", "run"])
def test_a_capture_with_a_budget_samples(command, tmp_path):
    pytest.importorskip("numba.cuda")
    script = f"""
        import time, cupy, kerntrace, numpy as np
        {NUMBA}
        source = {kernels.TICKS!r}
        ticks, raw = kerntrace.Kernel(source, "ticks"), cupy.RawKernel(source + "//", "ticks")
        def step():
            stir[2000, 256](data)
            for kernel in (ticks, raw):
                kernel((1056,), (256,), (np.int32(100), np.int32(0)))
        with kerntrace.capture(auto=True, budget=2) as captured:
            for _ in range(2500):
                step(), time.sleep(0.001)
        trace = captured.trace
        print(trace.lost, len(trace.launches), trace.left_out, *np.unique(data.copy_to_host()))
        print(trace.notes)
    """
    path = write(tmp_path / "script.py", script)
    done = (
        cli("run", "--budget=2", path, cwd=tmp_path)
        if command == "run"
        else python(path, cwd=tmp_path)
    )
    print(done.stdout, done.stderr)
    lost, recorded, left_out, value = map(int, done.stdout.splitlines()[0].split())
    assert (lost, recorded + left_out, value) == (0, 7500, 2500 * 190)
    assert 6 < recorded < 200
    assert "kerntrace sampled from" in done.stdout
    assert "kept their" not in done.stdout


def test_few_sms_get_deep_rings(run):
    launch = 'cupy.RawKernel(TICKS, "ticks")((1000,), (32,), (np.int32(100_000), np.int32(0)))'
    options = "--sms=0-1", "--max-slices=100"
    _, trace = run(f"{launch}\ncupy.cuda.Device().synchronize()", *options, TICKS=kernels.TICKS)
    assert (trace.lost, set(count(trace.warps, "sm"))) == (0, {0, 1})
    assert trace.kept == 100_005 * len(trace.warps)


@pytest.mark.alone
def test_a_function_has_a_budget(cupy):
    kernel = kerntrace.Kernel(kernels.TICKS, "ticks")
    result = assert_overhead(
        lambda: kernel((1,), (32,), (cupy.int32(100), cupy.int32(100_000))), max_percent=50
    )
    assert (result.events, result.untraced_ns > 10**7) == (100, True)
