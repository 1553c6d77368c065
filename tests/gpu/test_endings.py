"""Hangs, faults and kills, on a GPU. Every hang has a time limit inside its kernel."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest

import kerntrace
from tests.support import endings, kernels
from tests.support.built import build_cmake_example, stand_in
from tests.support.commands import ROOT, cli, python, write
from tests.support.rows import count

pytestmark = pytest.mark.requires_gpu

TICK = """
def tick(marks, ns=0):
    cupy.RawKernel(TICKS, "ticks")((1,), (32,), (np.int32(marks), np.int32(ns)))
"""


def read_until(stream, text):
    lines = []
    for line in stream:
        lines.append(line)
        if text in line:
            break
    return "".join(lines)


@pytest.mark.parametrize("how", endings.STATUSES)
def test_every_ending_gives_a_trace_and_a_report(tmp_path, how):
    output = tmp_path / f"ended_by_{how}.v2.pftrace"
    done = endings.end(how, output)
    print(f"{done.seconds:.1f} s", done.stderr)
    endings.check_trace(kerntrace.load(output.with_suffix(".ktrace")))
    endings.check_report(done.stderr, how)
    assert output.exists()
    assert ("cudaError" in done.stderr) == (how in endings.FAULTS)
    assert "still running" not in done.stderr


@pytest.mark.parametrize("how", [*endings.FAULTS, "sigkill"])
def test_the_machine_code_route_reports_the_same(tmp_path, how, sm_90):
    done = endings.end(how, tmp_path / "t.pftrace", "--route=machine-code")
    endings.check_report(done.stderr, how, sees_loads=True)
    endings.check_trace(kerntrace.load(tmp_path / "t.ktrace"), sees_loads=True)


def test_hang_after_reports_once_and_lets_the_script_go_on(tmp_path):
    run, script = endings.start("hang", tmp_path / "t.pftrace", "--hang-after=1")
    report = read_until(run.stderr, "Wrote")
    assert "has recorded nothing for 1 s" in report
    endings.check_report(report, "hang")
    assert (tmp_path / "t.pftrace").exists()
    time.sleep(1.5)
    os.kill(script, signal.SIGKILL)
    assert "recorded nothing" not in run.communicate()[1]


def test_sigusr1_writes_a_snapshot_and_the_run_loses_nothing(tmp_path):
    run, _ = endings.start("snapshot", tmp_path / "t.pftrace")
    run.send_signal(signal.SIGUSR1)
    endings.check_report(read_until(run.stderr, "Wrote"), "snapshot")
    assert (run.communicate()[0], run.returncode) == ("finished\n", 0)
    trace = kerntrace.load(tmp_path / "t.ktrace")
    assert (trace.lost, set(count(trace.ranges, "status"))) == (0, {"complete"})
    assert count(trace.waits, "status") == {"complete": 12}


def test_if_kerntrace_is_killed_the_script_finishes_and_the_recording_opens(tmp_path):
    run, _ = endings.start("orphaned", tmp_path / "t.pftrace")
    run.kill()
    assert run.communicate(timeout=20) == ("finished\n", "")
    trace = kerntrace.load(tmp_path / "t.ktrace")
    assert count(trace.ranges, "name")["step"] == 36
    assert any("cut short" in note for note in trace.notes)


def test_if_the_disk_fills_the_script_finishes_and_the_recording_opens(tmp_path):
    text = f"import cupy, time, numpy as np\nTICKS = {kernels.NOISY_TICKS!r}{TICK}"
    write(tmp_path / "s.py", f"{text}for _ in range(40): tick(4000); time.sleep(0.02)\nprint('ok')")
    done = cli(
        *("run", "--max-slices=100", "s.py"),
        cwd=tmp_path,
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 18, 1 << 18)),
    )
    assert done.stdout == "ok\n"
    assert "cannot write s.ktrace: File too large. What came before is kept" in done.stderr
    assert 4000 <= len(kerntrace.load(tmp_path / "s.ktrace").marks) < 40 * 4000


def test_ctrl_c_is_left_to_a_script_that_can_answer(run):
    done, trace = run(
        f"""{TICK}
import os, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
tick(1)
try:
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(1)
except KeyboardInterrupt:
    pass
time.sleep(2.5)
tick(2)
print(cupy.cuda.Device().synchronize())""",
        TICKS=kernels.TICKS,
    )
    assert (done.stdout, len(trace.marks)) == ("None\n", 3)


@pytest.mark.parametrize("options", [(), ("--in-process",)])
def test_a_launch_from_atexit_and_an_exit_status(run, options):
    script = f"{TICK}\nimport atexit, sys\natexit.register(tick, 5, 10**7)\ntick(2)\nsys.exit(7)"
    done, trace = run(script, *options, status=7, TICKS=kernels.TICKS)
    assert (len(trace.marks), set(count(trace.warps, "status"))) == (7, {"complete"})
    assert ("drains its own rings" in done.stderr) == bool(options)


def test_a_gpu_that_only_the_script_can_see_is_drained_by_the_script(tmp_path, monkeypatch):
    text = f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'\nimport cupy, numpy as np{TICK}"
    write(tmp_path / "s.py", f"{text}TICKS = {kernels.TICKS!r}\ntick(30000, 20000)")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    errors = cli("run", "s.py", cwd=tmp_path).stderr
    assert re.search("drains its own rings.*last half second", errors)
    trace = kerntrace.load(tmp_path / "s.ktrace")
    assert (len(trace.marks), trace.lost) == (30000, 0)


def test_a_script_that_drains_its_own_rings_still_reports_a_hang(tmp_path):
    run, script = endings.start("hang", tmp_path / "t.pftrace", "--in-process", "--hang-after=1")
    endings.check_report(read_until(run.stderr, "Wrote"), "hang")
    os.kill(script, signal.SIGKILL)
    run.communicate()
    endings.check_trace(kerntrace.load(tmp_path / "t.ktrace"))


def test_cuda_is_not_started_before_the_script_so_it_can_fork(run):
    done, trace = run(
        f"""{TICK}
import multiprocessing, triton
from numba import cuda
def work():
    tick(3)
    cupy.cuda.Device().synchronize()
with kerntrace.range("before"):
    worker = multiprocessing.get_context("fork").Process(target=work)
worker.start(); worker.join(); print(worker.exitcode)""",
        "--auto",
        TICKS=kernels.TICKS,
    )
    assert (done.stdout, len(trace.marks)) == ("0\n", 3)


@pytest.mark.alone
def test_a_script_that_exits_during_a_kernel_waits_no_longer_than_under_python(tmp_path):
    text = f"import cupy, time, numpy as np\nTICKS = {kernels.TICKS!r}"
    launch = f"cupy.RawKernel(TICKS, 'ticks', ('-I{kerntrace.get_include()}',))"
    write(
        tmp_path / "s.py",
        f"{text}\n{launch}((1,), (32,), (np.int32(6), np.int32(10**9)))\nprint(time.time())",
    )
    plain = -float(python("s.py", cwd=tmp_path).stdout) + time.time()
    traced = -float(cli("run", "s.py", cwd=tmp_path).stdout) + time.time()
    print(f"python {plain:.1f} s, kerntrace {traced:.1f} s")
    assert traced < plain + 4


def test_the_deadlock_example(tmp_path):
    command = [sys.executable, "-m", "kerntrace", "run", "--auto", "--hang-after=1", "-o"]
    command += [tmp_path / "deadlock.v2.pftrace", "examples/deadlock.py"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as run:
        report = read_until(run.stderr, "Wrote")
        run.terminate()
        run.communicate()
    print(report)
    waiting = r"in mbarrier wait \(deadlock.py:\d+\), in `wait (\w+)` \(deadlock.py:\d+\), payload"
    assert re.findall(rf"block 7, (warps? \S+) \(\w+\): {waiting} (\d+)", report) == [
        ("warp 0", "empty", "19"),
        ("warps 1-4", "full", "17"),
    ]


def hang_on_mbarriers(folder, *arguments):
    """Return the run, and its report once that has come."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    flags = "-arch=sm_90a", "-lineinfo", "-o", folder / "stuck"
    subprocess.run(["nvcc", *flags, ROOT / "tests/support/stuck.cu"], check=True)
    command = [sys.executable, "-m", "kerntrace", "run", "--auto", "--hang-after=0.5", "./stuck"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    run = subprocess.Popen([*command, *arguments], cwd=folder, text=True, **pipes)
    report = read_until(run.stderr, "Wrote")
    for seen in kerntrace.load(folder / "stuck.ktrace")._survey.recording.checkpoints.values():
        print(*(f"{each} {each.word:#018x}" for each in seen.mbarriers), sep="\n")
    return run, report


def test_a_report_says_that_the_producer_lacks_one_arrival(tmp_path, sm_90):
    run, report = hang_on_mbarriers(tmp_path, "15")
    run.terminate()
    last = run.communicate()[1]
    print(report, last)
    endings.check_mbarriers(report, "pipeline")
    endings.check_mbarriers(last, "pipeline")


def test_each_state_of_an_mbarrier_is_read_and_the_kernel_goes_on(tmp_path, sm_90):
    run, report = hang_on_mbarriers(tmp_path, "5", "states")
    output, last = run.communicate()
    print(report, last)
    assert output == "no error\n"
    endings.check_mbarriers(report, "states")
    trace = kerntrace.load(tmp_path / "stuck.ktrace")
    assert (trace.lost, count(trace.warps, "status")) == (0, {"complete": 4})


def test_reading_mbarriers_leaves_a_sound_pipeline_as_it_is(tmp_path, sm_90):
    """The example checks its own product."""
    options = "--auto", "--route=machine-code", "--kernel=hopper_gemm", "--timeout=100"
    cli("run", *options, ROOT / "examples/hopper_gemm.py", "--no-markers", cwd=tmp_path)
    trace = kerntrace.load(tmp_path / "hopper_gemm.ktrace")
    assert (trace.lost, set(count(trace.waits, "status"))) == (0, {"complete"})
    assert count(trace.waits, "kind")["mbarrier"]


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    "example",
    [
        *("tiled_gemm", "reduction", "saxpy", "steps", "normalise", "cmake"),
        *("hopper_gemm --pipeline", "triton_gemm --marked"),
    ],
)
def test_memcheck_finds_nothing_in_a_traced_example(tmp_path, example):
    name, *arguments = example.split()
    # cuda-bindings asks for every function it knows, and an older driver's refusals are reported.
    check = ["compute-sanitizer", "--tool=memcheck", "--report-api-errors=no", "--print-limit=3"]
    script = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    if name == "cmake":
        script = [build_cmake_example(tmp_path / "build", stand_in(tmp_path), "--auto")]
    done = cli(
        "run", "--auto", "-o", "t.pftrace", "--no-cupti", "--", *check, *script, cwd=tmp_path
    )
    assert "ERROR SUMMARY: 0 errors" in done.stdout
    trace = kerntrace.load(tmp_path / "t.ktrace")
    assert len(trace.waits if name == "normalise" else trace.ranges)
