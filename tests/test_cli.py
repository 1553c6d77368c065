"""The commands, as far as they go without a GPU."""

import os
import signal
import subprocess
import sys

import pytest

from examples import saxpy
from kerntrace.cli.overhead import report
from kerntrace.common.units import parse_size
from kerntrace.errors import KerntraceError
from tests.support.commands import DATA, cli, python, write
from tests.support.synthetic import Rings, one_mark
from tests.support.trace_processor import open_trace


@pytest.fixture(autouse=True)
def _plain_machine(no_gpu, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


def words(text):
    return [line.split() for line in text.splitlines()]


def test_demo_without_a_gpu_says_so(tmp_path):
    done = cli("demo", "-o", "out.pftrace", cwd=tmp_path)
    assert "12 sites" in done.stdout
    assert "It was compiled here, but not run" in done.stderr
    assert "bundled with kerntrace, made on a real NVIDIA H100" in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["out.ktrace", "out.pftrace"]
    with open_trace(tmp_path / "out.pftrace") as processor:
        assert processor.rows("select count(*) from slice where name = 'store'") == [(2048,)]


def test_export_needs_no_cuda(tmp_path):
    code = (
        "import sys; sys.modules['cupy'] = sys.modules['cuda'] = None; import kerntrace.cli;"
        "print(len(kerntrace.load(sys.argv[2]).launches)); kerntrace.cli.main()"
    )
    done = python(
        "-c", code, "export", DATA / "reduction.v1.ktrace", "-o", "r.pftrace", cwd=tmp_path
    )
    assert done.stdout == "4\n"
    assert "block_sums<double>: 2 launches" in done.stderr
    assert "ui.perfetto.dev" in done.stderr


def test_the_summary_has_the_right_figures(tmp_path):
    rings = Rings()
    for slot in range(2):
        warp = rings.warp(0, slot=slot, warp=slot)
        for step in range(50):
            warp.begin("a", 32_000 * step + 6400).end(
                "a", 32_000 * step + (9600 if step else 28_800)
            )
        warp.mark("b", 1_700_000).end("c", 1_800_000).exit(3_200_000)
    rings.save(tmp_path / "r.ktrace")
    text = cli("export", "r.ktrace", cwd=tmp_path).stderr
    assert "k: 1 launch of 3.2 ms, 2 warps, 20 registers (10 untraced)" in text
    assert ["a", "100", "3.58", "µs", "3.2", "µs", "22.4", "µs", "5.6%"] in words(text)
    assert ["b", "(mark)", "2"] in words(text)
    assert '"c" has 2 ranges with no begin or no end' in text
    assert "Kept 204 events in 214 records; lost 0 records" in text
    assert (tmp_path / "r.pftrace").exists()


def test_names_cannot_steer_the_terminal(tmp_path):
    name = "[red]\x1b[2J:smile:"
    one_mark(name).save(tmp_path / "r.ktrace")
    shown = cli("export", "r.ktrace", cwd=tmp_path).stderr
    assert "\x1b" not in shown
    assert shown.count("[red]\\x1b[2J:smile:") == 3  # in the ranking, as a title and as a mark


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["export", "k.cu"], 1, "not a kerntrace recording"),
        (["export", "missing.ktrace"], 1, "No such file"),
        (["export", "r.pftrace"], 1, "also the input"),
        (["export", "r.pftrace", "-o", "no/x.pftrace"], 1, "the folder no does not exist"),
        (["run", "-o", "x.json", "k.cu"], 2, "ends in .pftrace"),
        (["run", "--ring-size", "lots", "k.cu"], 2, "like 512M"),
        (["compile", "k.ptx", "-o", "link.ptx"], 1, "also the input"),
        (["compile", "k.cu", "-o", "k.txt"], 1, "ends in .ptx or .cubin"),
        (["compile", "k.cu", "--arch", "hopper"], 1, "write one like sm_90a"),
        (["compile", "k.cu", "--arch", "hopper", "-o", "k.ptx"], 1, "write one like sm_90a"),
        (["compile", "k.cu", "--arch", "sm_999", "-o", "k.ptx"], 1, "does not know sm_999"),
        (["compile", "k.cu", "--auto", "--off", "-o", "k.ptx"], 1, "leave out either"),
        (["compile", "k.txt", "-o", "k.ptx"], 1, "ends in .cu, .ptx, .cubin or .fatbin"),
        (["compile", "missing.cu", "-o", "k.ptx"], 1, "No such file"),
        (["overhead", "k.cu"], 1, "only be measured on a GPU"),
        (["overhead", "k.cu", "--max-percent", "few"], 2, "takes a number"),
    ],
)
def test_bad_input_gets_a_message_and_loses_nothing(tmp_path, arguments, status, message):
    files = [write(tmp_path / name, "precious") for name in ("k.cu", "k.ptx", "k.txt", "r.pftrace")]
    (tmp_path / "link.ptx").symlink_to("k.ptx")
    errors = cli(*arguments, cwd=tmp_path, status=status).stderr
    assert message in errors
    assert "Traceback" not in errors
    assert {file.read_text() for file in files} == {"precious"}


def test_compile_reports_and_writes(tmp_path):
    write(tmp_path / "dé jà" / "vu.h", "#include <cuda_fp16.h>\n#define VALUE(x) ((x) * SCALE)")
    text = '#include <kerntrace.cuh>\n#include "vu.h"\n__global__ void k(int n) {\n'
    text += 'KT_MARK("é", VALUE(n)); }'
    (tmp_path / "my kérnel.cu").write_text(text, encoding="utf-8-sig", newline="\r\n")
    command = "compile", "my kérnel.cu", "-I", "dé jà", "-DSCALE=0.5f"

    lines = words(cli(*command, "-o", "k.ptx", cwd=tmp_path).stdout)
    assert ["é", "mark", "f32", "my", "kérnel.cu:4"] in lines
    (resources,) = (line for line in lines if line[:1] == ["k"])
    assert int(resources[1]) < int(resources[3])
    ptx = (tmp_path / "k.ptx").read_text()
    assert ".target sm_90a" in ptx
    assert "%globaltimer" in ptx

    cli(*command, "--arch", "sm_80", "-o", "k.cubin", cwd=tmp_path)
    assert b"kerntrace_link" in (tmp_path / "k.cubin").read_bytes()
    cli(*command, "--off", "-o", "k.cubin", cwd=tmp_path)
    assert b"kerntrace_link" not in (tmp_path / "k.cubin").read_bytes()
    assert "already instrumented" in cli("compile", "k.ptx", cwd=tmp_path, status=1).stderr


def test_a_failed_compile_leaves_no_stale_output(tmp_path):
    write(tmp_path / "k.cu", saxpy.SOURCE.replace("return;", "retrun;"))
    write(tmp_path / "k.cubin", "stale")
    errors = cli("compile", "k.cu", "-o", "k.cubin", cwd=tmp_path, status=1).stderr
    assert ("k.cu(6): error" in errors, "kerntrace nvcc" in errors) == (True, False)
    assert os.listdir(tmp_path) == ["k.cu"]


def test_run_hooks_cupy_when_the_script_imports_it(tmp_path):
    code = "import cupy; print(type(cupy.cuda.compiler._compile_module_with_cache).__module__)"
    write(tmp_path / "script.py", code)
    assert cli("run", "script.py", cwd=tmp_path).stdout == "kerntrace.frontends.cupy\n"


def test_run_passes_a_signal_on_and_dies_as_the_script_did(tmp_path):
    write(tmp_path / "script.py", "import time; time.sleep(0.2); print(flush=True); time.sleep(60)")
    command = [sys.executable, "-m", "kerntrace", "run", "script.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        run.terminate()
        assert run.wait(30) == -signal.SIGTERM
        assert run.stdout.read() == b""


@pytest.mark.parametrize("text", ["512M", "512MiB", "512 mb", "0.5g", "536870912"])
def test_sizes(text):
    assert parse_size(text) == 512 << 20


@pytest.mark.parametrize("text", ["", "0", "-1G", "1X", "1e9"])
def test_bad_sizes(text):
    with pytest.raises(KerntraceError, match="512M"):
        parse_size(text)


@pytest.mark.parametrize(
    ("results", "status"),
    [
        ([((1.0, 1.04), True)], 0),
        ([((1.0, 1.04), None)], 0),
        ([((1.0, 1.04), True), ((1.0, 1.1), True)], 3),
        ([((1.06, 1.1), True), ((1.0, 1.1), True)], 1),
        ([((1.0, 1.04), False)], 1),
        ([], 1),
    ],
)
def test_the_overhead_commands_exit_status(results, status):
    fields = dict.fromkeys(
        ["untraced_ns", "traced_ns", "ratio", "pairs", "events", "ns_per_event"], 1
    )
    fields |= {"kernel": "k", "max_percent": 5, "differing": []}
    entries = [
        {"name": "k", "shape": "1 x 1", "result": {**fields, "interval": bounds, "identical": same}}
        for bounds, same in results
    ]
    assert report(entries) == status
