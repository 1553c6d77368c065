"""Host ranges, pauses and the CUPTI helper, under `kerntrace run` with no GPU."""

import importlib.metadata
import subprocess
import sys
import time

import pytest

import kerntrace
from tests.support.commands import ROOT, cli, python, write
from tests.support.exported import check_export
from tests.support.rows import count, rows
from tests.support.scene_checks import spans, where

STAYS_AWAY = "kerntrace stays away from CUPTI"


@pytest.fixture
def run(tmp_path, no_gpu):

    def run_script(text, *options, status=0):
        write(tmp_path / "script.py", text)
        done = cli("run", *options, "script.py", cwd=tmp_path, status=status)
        return done, kerntrace.load(tmp_path / "script.ktrace")

    return run_script


@pytest.fixture(scope="module")
def start_cupti(tmp_path_factory):
    """A line that does with the stand-in what the driver does at cuInit."""
    files = importlib.metadata.files("nvidia-cuda-cupti")
    (header,) = (each.locate() for each in files if each.name == "cupti.h")
    library = tmp_path_factory.mktemp("stand-in") / "libcupti.so.13"
    flags = "-shared", "-fPIC", "-w", f"-Wl,-soname,{library.name}", f"-I{header.parent}"
    subprocess.run(
        ["cc", *flags, ROOT / "tests/support/stand_in_cupti.c", "-o", library], check=True
    )
    return (
        f"import ctypes, os, kerntrace; work = ctypes.PyDLL({str(library)!r}).make_up_work; "
        "ctypes.CDLL(os.environ['CUDA_INJECTION64_PATH']).InitializeInjection()\n"
    )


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
