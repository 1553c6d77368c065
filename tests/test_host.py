"""Host ranges, pauses and the CUPTI helper, under `kerntrace run` with no GPU."""

import sys
import textwrap
import time

import pytest

import kerntrace
from kerntrace.client.range_switch import RangeSwitch
from kerntrace.errors import DeviceError
from tests.support.commands import python, write
from tests.support.exported import check_export
from tests.support.rows import count, rows
from tests.support.scene_checks import spans, where

STAYS_AWAY = "kerntrace stays away from CUPTI"


def test_ranges_on_threads_in_decorators_and_in_forked_workers(run, tmp_path):
    done, trace = run(
        """
        import asyncio, multiprocessing, threading, time, kerntrace

        @kerntrace.range("nap")
        def nap(seconds):
            time.sleep(seconds)
            return "rested"

        @kerntrace.range("task")
        async def task(seconds):
            await asyncio.sleep(seconds)

        @kerntrace.range("numbers")
        def numbers():
            yield nap(0)

        async def both():
            await asyncio.gather(task(0.02), task(0.04))

        with kerntrace.range("outer"):
            for kind in (threading.Thread, multiprocessing.get_context("fork").Process):
                worker = kind(target=nap, args=(0.1,), name="worker")
                worker.start()
                worker.join()
            asyncio.run(both())
            print(*numbers(), nap.__name__)
        kerntrace.range("never ended").__enter__()
        with kerntrace.range("raises"):
            raise SystemExit(3)
        """,
        status=3,
    )
    assert done.stdout == "rested nap\n"
    late = sys.version_info < (3, 11)  # which applies a decorator on the line of the `def`
    assert count(trace.activity, "name", "status", "file", "line") == {
        ("outer", "complete", "script.py", 19): 1,
        ("nap", "complete", "script.py", 3 + late): 3,
        ("task", "complete", "script.py", 8 + late): 2,
        ("numbers", "complete", "script.py", 12 + late): 1,
        ("never ended", "no_end", "script.py", 26): 1,
        ("raises", "complete", "script.py", 27): 1,
    }
    naps = where(trace.activity, name="nap")
    assert (len(count(naps, "thread")), len(count(naps, "pid"))) == (3, 2)
    (start, end), ((begun,), (ended,)) = spans(naps), spans(where(trace.activity, name="outer"))
    assert begun < start[0] < start[0] + 1e8 <= end[0] < start[1] < end[2] < ended
    assert 0 < time.time_ns() - (trace.unix_ns + ended) < 60e9
    assert "the trace has no warps: there is no GPU" in done.stderr
    check_export(tmp_path / "script.ktrace", tmp_path)


def test_with_tracing_off_nothing_heavy_is_loaded(tmp_path):
    code = """import sys, kerntrace
with kerntrace.range("step"): kerntrace.pause(); kerntrace.resume()
print({"numpy", "cuda", "kerntrace.client.recorders"} & set(sys.modules))"""
    assert python("-c", code, cwd=tmp_path).stdout == "set()\n"
    with pytest.raises(TypeError, match="a range has a name"):
        kerntrace.range(print)


def test_the_helper_reads_every_kind_of_record(run, start_cupti, tmp_path):
    done, trace = run(f"{start_cupti}with kerntrace.range('around'): work()")
    assert rows(
        trace.activity[1:], "name", "duration_ns", "thread", "stream", "bytes", "call_id"
    ) == [
        ("cuLaunchKernel", 100, 77, None, None, None),
        ("ns::gemm<float>", 1000, None, 13, None, 1),
        ("copy to host", 100, None, 13, 1 << 33, None),
        ("copy between devices", 200, None, 14, 8, 1),
        ("memset", 300, None, 14, 64, 1),
    ]
    shape = [f"{name}_{axis}" for name in ("grid", "block", "cluster") for axis in "xyz"]
    assert rows(trace.activity[2:3], *shape, "registers", "shared_bytes", "device") == [
        (2, 3, 4, 32, 5, 6, 2, 1, 1, 40, 1016, 1)
    ]
    start, end = spans(trace.activity)
    assert start[0] < start[1] < end[0]
    assert "Timed 1 kernel, 2 copies, 1 memset, 1 host range." in done.stderr
    assert "1 host or stream slice could not be timed" in trace.notes[0]
    check_export(tmp_path / "script.ktrace", tmp_path)


@pytest.mark.parametrize("is_old", [False, True])
def test_only_an_old_cupti_is_asked_for_every_call(run, start_cupti, monkeypatch, is_old):
    if is_old:
        monkeypatch.setenv("ONLY_KINDS", "1")
    script = """
        work(), print(stand_in.records_every_call())
        from kerntrace.client import cupti
        cupti.step_aside("a test"), print(stand_in.records_any_call())
    """
    done, trace = run(start_cupti + textwrap.dedent(script))
    assert done.stdout.split() == [str(int(is_old)), "0"]
    assert "cuLaunchKernel" in trace.activity["name"].to_pylist()


def test_while_cupti_watches_ranges_get_their_slices_with_no_cuda_call(run, start_cupti, tmp_path):
    script = """
from kerntrace.device import driver
from kerntrace.client.recorders import host_log
driver.cuda = driver.has_started = None  # so that a call would raise
with kerntrace.range("outer"):
    with kerntrace.range("first"):
        launch(7, 10**12)
    host_log.flush()
    with kerntrace.range("second"):
        launch(7, 2 * 10**12)
        wait()
    with kerntrace.range("empty"):
        pass
"""
    _, trace = run(start_cupti + script)
    slices = where(trace.activity, kind="stream_range")
    assert count(slices, "name", "stream", "status", "line") == {
        ("outer", 7, "complete", 6): 1,
        ("first", 7, "complete", 7): 1,
        ("second", 7, "complete", 10): 1,
    }
    first, second = spans(where(trace.activity, kind="kernel"))[1]
    assert [each.tolist() for each in spans(where(slices, name="second"))] == [[first], [second]]
    assert rows(where(slices, stream=7), "error_ns") == [(0,)] * 3
    check_export(tmp_path / "script.ktrace", tmp_path)


def test_a_slice_whose_last_kernel_never_ended_says_so(run, start_cupti, tmp_path):
    _, trace = run(f"{start_cupti}with kerntrace.range('step'): launch(8, 1000); launch(8, 0)")
    assert rows(where(trace.activity, kind="stream_range"), "stream", "status") == [(8, "no_end")]
    check_export(tmp_path / "script.ktrace", tmp_path)


@pytest.mark.parametrize("stop", ["kerntrace.pause()", "profilers.make_way_for('a test')"])
def test_no_slice_is_derived_for_a_range_whose_end_cupti_missed(run, start_cupti, stop):
    script = f"""from kerntrace.client import profilers
with kerntrace.range("whole"): launch(7, 1)
with kerntrace.range("cut"): launch(7, 1); {stop}; launch(7, 1)
"""
    _, trace = run(start_cupti + script)
    assert count(where(trace.activity, kind="stream_range"), "name") == {"whole": 1}
    assert rows(where(trace.activity, name="cut"), "status") == [("complete",)]


def test_a_range_may_hold_cuptis_start_and_a_whole_pause(run, start_cupti):
    steps = "launch(7, 1); kerntrace.pause(); launch(8, 1); kerntrace.resume(); launch(9, 1)"
    _, trace = run(f"import kerntrace\nwith kerntrace.range('all'):\n {start_cupti} {steps}")
    assert count(where(trace.activity, kind="stream_range"), "stream") == {7: 1, 9: 1}


def test_a_capture_inside_a_run_has_its_own_slices(run, start_cupti):
    script = """
with kerntrace.range("before"): launch(7, 1)
(earlier := kerntrace.range("earlier")).__enter__()
with kerntrace.capture() as capture:
    with kerntrace.range("inside"): launch(7, 1)
    earlier.__exit__()
for row in capture.trace.activity.to_pylist():
    if row["kind"] == "stream_range": print(row["name"], row["error_ns"] > 0)
"""
    done, trace = run(start_cupti + script)
    assert done.stdout == "earlier True\ninside False\n"
    assert count(where(trace.activity, kind="stream_range"), "error_ns") == {0: 3}


def test_threads_share_a_range_object_and_lose_none(run, start_cupti):
    script = """
import atexit, sys, threading
atexit.register(lambda: kerntrace.range("after our handler")(int)())
sys.setswitchinterval(1e-5)
shared = kerntrace.range("shared")
def repeat():
    for _ in range(5000):
        with shared, shared:
            pass
    barrier.wait()
barrier = threading.Barrier(3)
threads = [threading.Thread(target=repeat) for _ in range(3)]
for step in (threading.Thread.start, threading.Thread.join):
    for thread in threads:
        step(thread)
"""
    _, trace = run(start_cupti + script)
    shared = where(trace.activity, name="shared", status="complete")
    assert list(count(shared, "thread").values()) == [10_000] * 3
    for thread in count(shared, "thread"):
        start, end = spans(where(shared, thread=thread))
        assert (end[1::2] <= end[::2]).all()
        assert (end[:-2:2] <= start[2::2]).all()
    assert rows(where(trace.activity, name="after our handler"), "status") == [("complete",)]


def test_only_inside_the_chosen_ranges_is_recorded(run, start_cupti):
    script = """
for step in range(1, 5):
    kerntrace.resume()  # which the pattern overrules
    with kerntrace.range("around"), kerntrace.range(f"step {step}"):
        with kerntrace.range(f"step {step}"), kerntrace.range("inside"):
            pass
        launch(step, 1)
    launch(9, 1)
with kerntrace.range("Step 2"):
    launch(9, 1)
"""
    _, trace = run(start_cupti + script, "--range", "step [23]")
    assert "only what was inside a range like 'step [23]' was recorded" in trace.notes
    assert count(where(trace.activity, kind="kernel"), "stream") == {2: 1, 3: 1}
    assert rows(where(trace.activity, kind="stream_range"), "name") == [("step 2",), ("step 3",)]
    assert count(where(trace.activity, kind="host_range"), "name") == {
        "step 2": 2,
        "step 3": 2,
        "inside": 2,
        "recording paused": 2,
    }


def test_the_chosen_ranges_are_counted_across_threads(run, start_cupti):
    script = """
import contextlib, threading
begun, may_end = threading.Event(), threading.Event()
@kerntrace.range("chosen too")
def outlast():
    begun.set()
    may_end.wait()
thread = threading.Thread(target=outlast)
with kerntrace.range("chosen"):
    thread.start()
    begun.wait()
launch(1, 1)
may_end.set()
thread.join()
launch(2, 1)
with contextlib.suppress(KeyError), kerntrace.range("chosen"):
    launch(3, 1)
    raise KeyError
launch(4, 1)
"""
    _, trace = run(start_cupti + script, "--range", "chosen*")
    assert count(where(trace.activity, kind="kernel"), "stream") == {1: 1, 3: 1}


def test_a_faulted_gpu_does_not_make_a_chosen_range_raise():
    switches = []

    def fail():
        switches.append(switch.is_open)
        raise DeviceError("cuCtxSynchronize failed")

    switch = RangeSwitch("step", fail, fail)
    switch.enter("step")
    switch.leave("step")
    assert switches == [True, False]


def test_a_pause_drops_activity_and_shows(run, start_cupti):
    steps = "work(); kerntrace.resume(); work(); kerntrace.pause(); work(); kerntrace.resume()"
    _, trace = run(start_cupti + steps, "--paused")
    assert count(trace.activity, "name")["memset"] == 1
    assert count(trace.activity, "name")["recording paused"] == 1


@pytest.mark.parametrize(
    ("profiler", "use"),
    [
        (
            "torch/autograd/profiler",
            "from torch.autograd import profiler as p; p._prepare_profiler()",
        ),
        ("triton/profiler", "import triton.profiler"),
    ],
)
def test_it_steps_aside_for_the_scripts_profiler(run, start_cupti, tmp_path, profiler, use):
    write(tmp_path / f"{profiler}.py", "def _prepare_profiler(): pass")
    write(tmp_path / profiler.partition("/")[0] / "__init__.py", "")
    done, trace = run(f"{start_cupti}work()\n{use}\nwork()\n{use}")
    assert count(trace.activity, "name")["memset"] == 1
    assert done.stderr.count(f"{STAYS_AWAY}, as the script uses") == 1


@pytest.mark.parametrize("has_started", [True, False])
def test_proton_is_lent_the_copy_of_cupti_that_is_attached(run, start_cupti, tmp_path, has_started):
    for name in ("__init__", "profiler"):
        write(tmp_path / "triton" / f"{name}.py", "")
    use = """import os, kerntrace, triton.profiler
folder = os.environ.get("TRITON_CUPTI_LIB_PATH")
with kerntrace.range("x"):
    print(folder and hasattr(ctypes.CDLL(folder + "/libcupti.so"), "make_up_work"))"""
    done, _ = run(start_cupti + use if has_started else use)
    assert done.stdout == ("True\n" if has_started else "None\n")


@pytest.mark.parametrize(
    ("variable", "option", "reason"),
    [
        ("TAKEN", "--paused", "another tool has it"),
        ("CUDA_INJECTION64_PATH", "--paused", "another tool has it, through"),
        ("UNUSED", "--no-cupti", "--no-cupti was given"),
    ],
)
def test_without_cupti_it_says_why_once(run, start_cupti, monkeypatch, variable, option, reason):
    monkeypatch.setenv(variable, "nothing")
    start = start_cupti if variable == "TAKEN" else "import kerntrace\n"
    done, trace = run(f"{start}kerntrace.resume()\nwith kerntrace.range('step'): pass", option)
    assert done.stderr.count(f"{STAYS_AWAY}, as {reason}") == 1
    assert count(trace.activity, "name") == {"step": 1}


def test_an_abrupt_end_is_noted(run, start_cupti):
    _, trace = run(f"{start_cupti}work(); import time; time.sleep(1); os._exit(0)")
    assert len(trace.activity) == 5
    assert any("ended abruptly" in note for note in trace.notes)


@pytest.mark.parametrize("ending", ["pool.terminate()", "pool.close(); pool.join()"])
def test_a_fork_pools_activity_survives(run, start_cupti, tmp_path, ending):
    write(tmp_path / "cupy.py", "")  # the library whose import brings kerntrace in
    task = f"def task(_):\n import cupy\n {start_cupti} work()\n"
    pool = "import multiprocessing; pool = multiprocessing.get_context('fork').Pool(2)"
    _, trace = run(f"{task}{pool}\npool.map(task, range(4), 1); {ending}")
    assert count(trace.activity, "name")["memset"] == 4
    assert "join" not in ending or not any("abruptly" in note for note in trace.notes)
