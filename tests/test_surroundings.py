"""Ordinary files, other locales, and machines that are short of something."""

import os
import re
import resource
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest

import kerntrace
from kerntrace.client.recorders import recorder
from kerntrace.common.files import PACKAGE_DIR
from kerntrace.common.symbols import matches
from kerntrace.config import Auto, RunSettings
from kerntrace.device import driver
from kerntrace.errors import DeviceError
from kerntrace.recording.format import KernelInfo, ModuleInfo
from kerntrace.recording.sites import RESUME, Kind, Site
from kerntrace.supervisor.run_state import RunState
from tests.support import kernels
from tests.support.commands import DATA, ROOT, cli, python, write
from tests.support.synthetic import Rings, one_mark

pytestmark = pytest.mark.usefixtures("no_gpu")

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
MARKED = '#include <kerntrace.cuh>\n__global__ void k() { KT_MARK("é"); __syncthreads(); }'


@pytest.mark.parametrize("name", ["K.CU", 'a"b.cu', "a\\b.cu"])
def test_sources_with_awkward_names(tmp_path, name):
    write(tmp_path / name, MARKED)
    assert cli("compile", "--auto", name, cwd=tmp_path).stdout.count(f" {name}:2") == 2


def test_a_header_with_a_byte_order_mark(tmp_path):
    write(tmp_path / "sub" / "inner.h", '\ufeff#pragma once\n#define NAME "inner"')
    text = '\ufeff#pragma once\n#include "inner.h"\n#include "plain.h"\n'
    text += "__device__ void f() { KT_MARK(NAME, ONE); }"
    write(tmp_path / "sub" / "outer.h", text)
    write(tmp_path / "sub" / "plain.h", "#define ONE 1")
    write(
        tmp_path / "k.cu",
        "#include <kerntrace.cuh>\n"
        + '#include "sub/outer.h"\n' * 2
        + "__global__ void k() { f(); }",
    )
    assert re.search(
        r"inner +mark +s32 +sub/outer.h:4", cli("compile", "k.cu", cwd=tmp_path).stdout
    )


@pytest.mark.parametrize(
    "command", ["compile --auto é.cu", "summary é", "diff é é", "export é -o é.csv"]
)
def test_other_alphabets_in_an_ascii_locale(tmp_path, command):
    write(tmp_path / "é.cu", MARKED)
    one_mark("é日").save(tmp_path / "é")
    done = cli(*command.split(), cwd=tmp_path, env=os.environ | ASCII)
    assert (done.stdout + done.stderr).isascii()
    assert "\\xe9" in done.stdout or "é日" in (tmp_path / "é.csv").read_text()


@pytest.mark.parametrize(
    ("text", "options", "status", "message"),
    [
        ("#include <cstdio>\n__global__ void k() {}", [], 1, "use `kerntrace nvcc`"),
        ("__global__ void k() {}\nint main() { k<<<1, 1>>>(); }", [], 1, "use `kerntrace nvcc`"),
        ("template <int> __global__ void k() {}", ["--auto"], 0, "The file has no kernel"),
        ("", ["--off"], 0, "The file has no kernel"),
        ("__global__ void k() {}", ["-o", "k.cubin"], 0, "Wrote k.cubin, untraced"),
    ],
)
def test_compile_says_what_a_file_lacks(tmp_path, text, options, status, message):
    done = cli("compile", write(tmp_path / "k.cu", text), *options, cwd=tmp_path, status=status)
    assert message in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("pattern", "name", "fits"),
    [
        ("gemm<float>", "ns::gemm<float>", True),
        ("gemm<float>", "_ZN2ns4gemmIfEEvPT_", True),
        ("b::gemm", "a::b::gemm<c::half, 4>", True),
        ("gemm<c::half,4>", "a::b::gemm<c::half, 4>", True),
        ("k", "(anonymous namespace)::k", True),
        ("run", "outer<int>::run<2>", True),
        ("k<int[3]>", "k<int [3]>", True),
        ("gemm<float>", "ns::gemm<double>", False),
        ("half*", "gemm<c::half>", False),
        ("gemm", "ns::my_gemm", False),
    ],
)
def test_a_kernel_pattern_may_leave_out_namespaces(pattern, name, fits):
    assert matches([pattern], name) == fits


def small_files(limit):
    """As on a full disk, writes fail, and no signal says so."""

    def set_limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    return set_limit


@pytest.mark.parametrize(
    ("words", "limit", "message"),
    [
        (["export", DATA / "steps.v1.ktrace", "-o", "t.pftrace"], 100, "cannot write t.pftrace"),
        (["export", DATA / "steps.v1.ktrace", "-o", "t.parquet"], 100, "cannot write t.parquet"),
        (["export", DATA / "steps.v1.ktrace", "-o", "t.csv"], 100, "cannot write t.csv"),
        (["compile", "k.cu"], 100, "cannot write /.*ptx"),
        (["compile", "--off", "k.cu"], 4000, "ptxas .* room in /"),
    ],
)
def test_a_full_disk_is_named_with_its_file(tmp_path, words, limit, message):
    write(tmp_path / "k.cu", kernels.TICKS)
    errors = cli(*words, cwd=tmp_path, status=1, preexec_fn=small_files(limit)).stderr
    assert re.fullmatch(f"Error: {message}.*\n", errors)
    assert os.listdir(tmp_path) == ["k.cu"]


def test_running_out_of_memory_gets_one_line(tmp_path):
    code = """import numpy, kerntrace.decode.survey as survey
survey.scan_recording = lambda *_: numpy.empty(1 << 50)
from kerntrace.cli import main; main()"""
    errors = python("-c", code, "summary", DATA / "flood.v1.ktrace", cwd=tmp_path, status=1).stderr
    assert re.fullmatch("Error: there is not enough memory; .*--max-size\n", errors)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda _: b"", "not a Perfetto trace"),
        (lambda _: b"\nhello, world\n" * 20, "not a Perfetto trace"),
        (lambda _: (DATA / "flood.v1.ktrace").read_bytes(), "not a Perfetto trace"),
        (lambda whole: whole[: len(whole) // 2], "damaged or cut short"),
    ],
    ids=["empty", "text", "recording", "truncated"],
)
def test_open_serves_nothing_but_a_trace(tmp_path, spoil, message):
    kerntrace.load(DATA / "flood.v1.ktrace").save(path := tmp_path / "t.pftrace")
    path.write_bytes(spoil(path.read_bytes()))
    assert message in cli("open", "--no-browser", "--port=0", path, cwd=tmp_path, status=1).stderr


def test_table_rows_never_break_inside_a_name(tmp_path):
    name, file = "softmax_of_the_second_half_of_the_tile", "a_rather_long_name_for_a_source_file.cu"
    sites = [Site(kind, name, "", 1) for kind in (Kind.BEGIN, Kind.END)]
    sites += [Site(Kind.WAIT, "named barrier 12", file, 1234), RESUME]
    rings = Rings(modules=[ModuleInfo(1, [KernelInfo("k", 1, 1, [])], sites)])
    rings.warp(0).begin(name, 0).wait("named barrier 12", 10, 123_456).end(name, 234_567).exit(
        300_000
    )
    rings.save(tmp_path / "r")
    text = cli("summary", "r", cwd=tmp_path).stdout
    assert [each for each in (name, f"{file}:1234", "named barrier 12") if each not in text] == []
    assert max(map(len, text.splitlines())) <= 100


def test_a_truncated_library_of_ours_is_named_and_the_script_runs(tmp_path):
    shutil.copytree(PACKAGE_DIR, tmp_path / "kerntrace")
    (tmp_path / "instrument").symlink_to(ROOT / "instrument")
    for library in (tmp_path / "kerntrace").rglob("*.so"):
        os.truncate(library, 5000)
    write(tmp_path / "s.py", "import kerntrace\nwith kerntrace.range('x'): print('ran')")
    done = cli("run", "s.py", cwd=tmp_path)
    assert (done.stdout, "missing or damaged; install kerntrace" in done.stderr) == ("ran\n", True)
    assert re.search("FAULT +libraries .*damaged", cli("doctor", cwd=tmp_path, status=1).stdout)


def test_a_missing_driver_is_looked_for_once(monkeypatch):
    def call(function, *_):
        calls.append(function)
        raise DeviceError("no NVIDIA driver was found")

    calls = []
    monkeypatch.setattr(driver, "call", call)
    driver._is_installed.cache_clear()
    assert ([driver.has_started() for _ in range(3)], len(calls)) == ([False] * 3, 1)
    driver._is_installed.cache_clear()


@pytest.mark.parametrize("is_shared", [0, 1])
def test_mps_gets_a_warning(monkeypatch, is_shared):
    attributes = {"MPS_ENABLED": is_shared, "COMPUTE_MODE": 0}
    monkeypatch.setattr(driver, "attribute", lambda _, name: attributes.get(name, 1))
    monkeypatch.setattr(driver, "find_device", lambda _: 0)
    run = RunState(SimpleNamespace(add_note=print), RunSettings())
    run.spare_rings[0].append("rings")
    assert (run.make_rings(""), sum("MPS" in each for each in run.warnings)) == ("rings", is_shared)


def test_captures_may_end_in_any_order():
    first, second = kerntrace.capture(auto=True), kerntrace.capture(auto="warps")
    modes = []
    for step in (first.__enter__, second.__enter__, lambda: first.__exit__(*[None] * 3)):
        step()
        modes.append(recorder.config.auto)
    second.__exit__(None, None, None)
    assert [*modes, recorder.config.auto] == [Auto.WAITS, Auto.WARPS, Auto.WARPS, Auto.OFF]


def test_modules_beside_the_script_are_not_hidden(tmp_path):
    for name in ("email", "asyncio", "wrapt"):
        write(tmp_path / "app" / f"{name}.py", "WHOSE = 'mine'")
    write(
        tmp_path / "app" / "s.py",
        "import asyncio, email, wrapt; print(email.WHOSE, wrapt.WHOSE, asyncio.WHOSE)",
    )
    assert cli("run", "app/s.py", cwd=tmp_path).stdout == "mine mine mine\n"


def test_a_demangled_name_is_freed_by_a_preloaded_allocator(tmp_path):
    """People preload jemalloc or tcmalloc, whose memory libc's `free` would abort on."""
    source = """
        #include <string.h>
        #include <unistd.h>
        void __libc_free(void *);
        void free(void *memory) {
            if (memory && !memcmp(memory, "void gemm<float>(", 17)) (void)!write(1, "freed ", 6);
            __libc_free(memory);
        }"""
    command = ["cc", "-shared", "-fPIC", write(tmp_path / "a.c", source), "-o", tmp_path / "a.so"]
    subprocess.run(command, check=True)
    code = "from kerntrace.common.symbols import demangle; demangle('_Z4gemmIfEvPT_')"
    environment = os.environ | {"LD_PRELOAD": str(tmp_path / "a.so")}
    assert "freed" in python("-c", code, cwd=tmp_path, env=environment).stdout


def test_a_thread_that_outlives_the_main_one_can_be_the_first_to_use_kerntrace(tmp_path):
    text = f"""
        import threading, kerntrace
        def late():
            threading.main_thread().join()
            with kerntrace.range("late"):
                from kerntrace.testing import assert_resources
                assert_resources({kernels.TICKS!r})
                print(kerntrace.load({str(DATA / "markers.v1.ktrace")!r}).kept > 0)
        threading.Thread(target=late).start()
        """
    assert cli("run", write(tmp_path / "s.py", text), cwd=tmp_path).stdout == "True\n"
    assert kerntrace.load(tmp_path / "s.ktrace").activity["name"].to_pylist() == ["late"]
