"""Host, streams and warps on one clock, and choosing what to record."""

import importlib.util
import shutil
import subprocess
import sys

import numpy as np
import pytest

import kerntrace
from tests.data.record import record
from tests.support import kernels, scene_checks
from tests.support.commands import python, write
from tests.support.rows import count, rows
from tests.support.scene_checks import spans, where, widest_spans

pytestmark = pytest.mark.requires_gpu
TICK = """
def tick(marks, period_ns=0, blocks=1):
    kernel = cupy.RawKernel(TICKS, "ticks", ("-I" + kerntrace.get_include(),))
    kernel((blocks,), (32,), (np.int32(marks), np.int32(period_ns)))
"""
STAYS_AWAY = "kerntrace stays away from CUPTI"


@pytest.mark.parametrize(
    "scene",
    [
        *("half_a_minute", "streams", "variety", "workers", "paused"),
        pytest.param("relay", marks=pytest.mark.alone),  # the host also times waits for the card
    ],
)
def test_scene(scene, tmp_path, cupy):
    if scene in ("streams", "variety") and int(cupy.cuda.Device().compute_capability) < 90:
        pytest.skip("needs a GPU with clusters")
    getattr(scene_checks, f"check_{scene}")(kerntrace.load(record(scene, tmp_path)))


def test_without_cupti_there_are_still_launches_and_ranges(run):
    script = f"{TICK}\ntick(0)\nwith kerntrace.range('step'): tick(3, 1000000)\n"
    done, trace = run(
        f"{script}cupy.cuda.Device().synchronize()", "--no-cupti", TICKS=kernels.TICKS
    )
    assert done.stderr.count(STAYS_AWAY) == 1
    assert count(trace.activity, "kind") == {"host_range": 1, "stream_range": 1, "own_range": 1}
    (begun,), (ended,) = widest_spans(trace, where(trace.activity, kind="stream_range"))
    (_, start), (_, end) = spans(trace.launches)
    assert begun < start < end < ended
    assert ended - end < 1e8


def test_a_range_that_begins_before_cuda_does_is_on_the_stream_too(run):
    script = f"{TICK}\nwith kerntrace.range('all'): tick(3)\ncupy.cuda.Device().synchronize()"
    _, trace = run(script, TICKS=kernels.TICKS)
    (begun,), (ended,) = widest_spans(trace, where(trace.activity, kind="stream_range"))
    (start,), (end,) = spans(trace.launches)
    assert begun < start < end < ended


def test_a_capture_has_ranges_pauses_and_the_vocabulary(cupy):
    kernel = kerntrace.Kernel(kernels.VOCABULARY, "vocabulary")
    with kerntrace.capture() as capture:
        with kerntrace.range("step"):
            kernel((2,), (64,), ())
        kerntrace.pause()
        kernel((2,), (64,), ())
        kerntrace.resume()
    scene_checks.check_vocabulary(capture.trace)
    assert count(capture.trace.activity, "kind", "name") == {
        ("host_range", "step"): 1,
        ("stream_range", "step"): 1,
        ("host_range", "recording paused"): 1,
    }


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_torch_profiler_gets_its_usual_output(run, tmp_path):
    script = f"""{TICK}
import torch
matrix = torch.ones(256, 256, device="cuda")
with kerntrace.range("before"):
    tick(1)
for _ in range(2):
    with torch.profiler.profile(activities=list(torch.profiler.supported_activities())) as profile:
        tick(2)
        matrix.add_(1).cpu()
    events = [each for each in profile.events() if each.device_type.name == "CUDA"]
    calls = sorted({{each.name for each in profile.events() if each.name.startswith("cu")}})
    print([(each.name[:50], 0 < each.device_time < 1e5) for each in events], calls)
with kerntrace.range("after"):
    tick(4)
torch.cuda.synchronize()
"""
    done, trace = run(script, TICKS=kernels.TICKS)
    assert done.stdout == python("script.py", cwd=tmp_path).stdout
    first, _ = done.stdout.splitlines()
    assert first.count("True") == 3
    assert all(name in first for name in ("ticks", "elementwise", "Memcpy DtoH"))
    assert done.stderr.count(STAYS_AWAY) == 1
    assert count(trace.marks, "launch") == {0: 1, 1: 2, 2: 2, 3: 4}
    assert [each is None for (each,) in rows(trace.launches, "activity_id")] == [False, *[True] * 3]
    assert count(where(trace.activity, kind="stream_range"), "name") == {"before": 1, "after": 1}


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("first", ["", "import triton.profiler"], ids=["late", "early"])
def test_proton_gets_its_usual_output(run, first):
    script = f"""{first}{TICK}
import json, torch
torch.ones(1, device="cuda")
tick(1)
import triton.profiler as proton
proton.start("profile")
tick(2)
cupy.cuda.Device().synchronize()
proton.finalize()
print([each["frame"]["name"] for each in json.load(open("profile.hatchet"))[0]["children"]])
"""
    done, trace = run(script, TICKS=kernels.TICKS)
    assert (done.stdout, done.stderr.count(STAYS_AWAY)) == ("['ticks']\n", 1)
    assert count(trace.marks, "launch") == {0: 1, 1: 2}


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_under_compute_sanitizer_both_tools_work(tmp_path):
    text = f"import cupy, kerntrace, numpy as np\nTICKS = {kernels.TICKS!r}{TICK}"
    write(tmp_path / "script.py", f"{text}tick(3)\ncupy.cuda.Device().synchronize()")
    # cuda-bindings asks for every function it knows, and an older driver's refusals are reported.
    command = ["compute-sanitizer", "--report-api-errors", "no", sys.executable]
    command += ["-m", "kerntrace", "run", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout + done.stderr
    assert done.stderr.count(STAYS_AWAY) == 1, done.stderr
    assert len(kerntrace.load(tmp_path / "script.ktrace").marks) == 3


def test_only_some_sms(run):
    script = f"{TICK}\ntick(1, 1000000, blocks=1000)\ncupy.cuda.Device().synchronize()"
    _, trace = run(script, "--sms=3,10-11", TICKS=kernels.TICKS)
    assert set(count(trace.marks, "sm")) == {3, 10, 11}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (
            "--kernel=gemm",
            "no kernel fits --kernel 'gemm'; those that could be traced include ticks",
        ),
        ("--blocks=1-", "no warp that was launched fits --blocks 1-"),
        ("--paused", "never called kerntrace.resume()"),
    ],
)
def test_recording_nothing_is_explained(run, option, message):
    script = f"{TICK}\ntick(1)\ncupy.cuda.Device().synchronize()"
    assert message in run(script, option, TICKS=kernels.TICKS)[0].stderr


def test_at_the_size_cap_the_newest_launches_stay(run, tmp_path):
    script = f"{TICK}\nfor launch in range(1000):\n    tick(launch, 1000, blocks=4)\n"
    options = "--all", "--max-size=4M", "--max-slices=20000"
    done, trace = run(
        f"{script}cupy.cuda.Device().synchronize()", *options, TICKS=kernels.NOISY_TICKS
    )
    assert 2 << 20 < (tmp_path / "script.ktrace").stat().st_size <= 4 << 20
    assert trace.kept + trace.lost == 4 * (5 * 1000 + 2 * sum(range(1000)))
    marks = np.bincount(trace.marks["launch"].to_numpy())
    assert marks[-20:].tolist() == [4 * each for each in range(980, 1000)]
    assert "reached its size cap" in done.stderr
    assert "to stay within 20,000 slices" in done.stderr


def test_each_device_has_its_own_launches(run, cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    script = f"{TICK}\nfor device in map(cupy.cuda.Device, (0, 1)):\n    with device:\n"
    _, trace = run(f"{script}        tick(3); device.synchronize()", TICKS=kernels.TICKS)
    assert rows(trace.launches, "device") == [(0,), (1,)]
    scene_checks.check_alignment(trace)
