"""`kerntrace nvcc`, with the real nvcc and no GPU."""

import json
import os
import shutil
import subprocess

import pytest

import kerntrace
from kerntrace.compiler.nvcc import build
from kerntrace.config import Auto, ProbeConfig
from tests.support import kernels, waiting
from tests.support.built import build_cmake_example, kinds_in, stand_in, tables_in
from tests.support.commands import ROOT, cli, write
from tests.support.compiling import machine_code

pytestmark = [
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
    pytest.mark.usefixtures("no_gpu"),
]

MAIN = "int main() { ticks<<<1, 1>>>(1, 0); return cudaGetLastError() ? 42 : 0; }"


def test_an_executable_for_several_targets_carries_a_table_for_each(tmp_path):
    write(tmp_path / "dé jà" / "my k.cu", kernels.TICKS + MAIN)
    targets = (
        "-gencode=arch=compute_80,code=[sm_80,sm_86]",
        "-gencode",
        "arch=compute_90,code=sm_90",
    )
    flags = "-t", "2", "-no-compress", "-Xcompiler=-Wall,-Wextra,-Werror", '-DTEXT="a b"'
    assert not cli("nvcc", *targets, *flags, "dé jà/my k.cu", "-o", "k", cwd=tmp_path).stderr
    tables = tables_in(tmp_path / "k")
    assert len(tables) == 3
    assert {site["file"] for table in tables for site in table["sites"]} == {
        str(tmp_path / "dé jà" / "my k.cu")
    }
    # With no GPU, its launch fails as any would, with kerntrace and without.
    assert subprocess.run(["./k"], cwd=tmp_path).returncode == 42
    assert "no GPU" in cli("run", "./k", cwd=tmp_path, status=42).stderr
    assert sorted(os.listdir(tmp_path)) == ["dé jà", "k"]


@pytest.mark.parametrize("stream", ["legacy", "per-thread"])
def test_objects_link_into_a_shared_library_and_launch_through_the_hook(tmp_path, stream):
    write(tmp_path / "a.cu", f"{kernels.TICKS} void a() {{ ticks<<<1, 1>>>(1, 0); }}")
    write(tmp_path / "b.cu", waiting.IMBALANCE.replace("__device__", "static __device__"))
    flags = "--auto", f"--default-stream={stream}", "-Xcompiler=-fPIC", "-no-compress"
    cli("nvcc", *flags, "-c", "a.cu", "b.cu", cwd=tmp_path)
    cli("nvcc", "--shared", "a.o", "b.o", "-o", "ab.so", cwd=tmp_path)
    assert {"tick", "barrier"} <= set().union(*map(kinds_in, tables_in(tmp_path / "ab.so")))
    code = subprocess.check_output(["objdump", "-dr", "a.o"], cwd=tmp_path, text=True)
    suffix = "_ptsz" if stream == "per-thread" else ""
    assert f"PLT32\tkerntrace_cudaLaunchKernel{suffix}-" in code
    assert "__cudaLaunchKernel" not in code


@pytest.mark.parametrize(
    ("words", "appended"),
    [
        ("-MD -c k.cu -o out.o", ""),
        ("-MMD -MT made.o -MF own.d -MP -ptx k.cu -o out.o", ""),
        ("--generate-dependencies-with-compile --dependency-output own.d -cubin k.cu -o out.o", ""),
        ("-Xptxas -v -MD -MT t.o -MF t.d -c k.cu -o out.o", ""),
        ("-Xlinker -o -Xlinker -t -MD -ptx k.cu -o out.o", ""),
        ("--options-file dependencies -ptx k.cu -o=out.o", ""),
        ("-fatbin k.cu -o out.o", "-MD -t 2 -arch=compute_80 -code=sm_80,sm_86"),
        ("-MD -cubin k.cu other.cu -odir .", ""),
    ],
)
def test_dependency_files_are_nvccs_own(tmp_path, monkeypatch, words, appended):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", appended)
    for name in ("k.cu", "other.cu"):
        write(tmp_path / name, kernels.TICKS)
    write(tmp_path / "dependencies", '-MMD\r\n-MF "my own.d"')
    arguments = [*words.split(), "-no-compress", f"-I{kerntrace.get_include()}"]

    def take_files():
        files = {file.name: file.read_text() for file in tmp_path.glob("*.d")}
        for name in files:
            (tmp_path / name).unlink()
        return files

    assert "untraced" not in cli("nvcc", *arguments, cwd=tmp_path).stderr
    assert tables_in(tmp_path / ("out.o" if "out.o" in words else "k.cubin"))
    ours = take_files()
    subprocess.run(["nvcc", *arguments], cwd=tmp_path, check=True, capture_output=True)
    assert ours == take_files() != {}


@pytest.mark.parametrize("place", ["file", "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS"])
@pytest.mark.parametrize(
    ("flags", "tables"),
    [
        ("--threads 2 -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90", 2),
        ("-G -Werror all-warnings -gencode arch=compute_90,code=sm_90", 1),
    ],
    ids=["threads", "debug"],
)
def test_options_count_wherever_they_are_given(tmp_path, monkeypatch, place, flags, tables):
    write(tmp_path / "k.cu", kernels.TICKS + "static_assert(SUM == 3);")
    flags += ' -DSUM="1 + 2"' if place == "file" else " -DSUM=3"
    write(tmp_path / "inner", flags)
    write(tmp_path / "outer", "-optf inner" if place == "file" else "-DUNUSED")
    monkeypatch.setenv(place, flags)
    assert not cli("nvcc", "-optf=outer", "-no-compress", "-fatbin", "k.cu", cwd=tmp_path).stderr
    assert len(tables_in(tmp_path / "k.fatbin")) == tables


def test_a_file_with_nothing_to_trace_gets_nvccs_own_machine_code(tmp_path):
    write(tmp_path / "k.cu", "__global__ void k(float* p) { *p = sinf(*p); __syncthreads(); }")
    cli("nvcc", "--cubin", "k.cu", "-o", "ours.cubin", cwd=tmp_path)
    subprocess.run(["nvcc", "--cubin", "k.cu"], cwd=tmp_path, check=True)
    ours, theirs = ((tmp_path / name).read_bytes() for name in ("ours.cubin", "k.cubin"))
    assert machine_code(ours) == machine_code(theirs)
    assert b"kerntrace" not in ours


@pytest.mark.parametrize(
    "flags",
    [
        ["-ptx"],
        ["--cubin", "-G"],
        ["-c", "-no-compress", "-arch=sm_90a"],
        ["--fatbin", "-no-compress"],
    ],
)
def test_device_only_outputs(tmp_path, flags):
    write(tmp_path / "k.cu", kernels.TICKS)
    cli("nvcc", *flags, "k.cu", "-o", "out", cwd=tmp_path)
    assert "tick" in kinds_in(tables_in(tmp_path / "out")[0])


@pytest.mark.parametrize(
    ("text", "flags", "reason"),
    [
        (kernels.TICKS, ["-dlto", "-dc"], "remove -dlto"),
        (kernels.TICKS, ["-rdc=true", "-c"], "remove -rdc=true"),
        (kernels.TICKS + "\n#ifdef KERNTRACE_ENABLED\n#error no\n#endif", ["-c"], "markers off"),
        (kernels.TICKS.replace('"tick"', r'"a\nb"'), ["-c"], "printable name"),
    ],
    ids=["lto", "rdc", "error", "name"],
)
def test_what_cannot_be_traced_is_built_untraced_with_one_warning(tmp_path, text, flags, reason):
    write(tmp_path / "k.cu", text)
    errors = cli("nvcc", "-arch=sm_90", "-no-compress", *flags, "k.cu", cwd=tmp_path).stderr
    assert (errors.count("k.cu is built untraced"), reason in errors) == (1, True)
    assert b"kerntrace_link" not in (tmp_path / "k.o").read_bytes()


@pytest.mark.parametrize("arguments", [["-c", "k.cu"], ["--no-such-flag"], ["--version"], ["x.cu"]])
def test_nvccs_own_messages_and_status_come_through(tmp_path, arguments):
    write(tmp_path / "k.cu", "__global__ void k() { oops(); }")
    theirs = subprocess.run(["nvcc", *arguments], cwd=tmp_path, capture_output=True, text=True)
    ours = cli("nvcc", *arguments, cwd=tmp_path, status=theirs.returncode)
    assert (ours.stdout, ours.stderr) == (theirs.stdout, theirs.stderr)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_takes_it_as_its_compiler(tmp_path):
    program = build_cmake_example(tmp_path / "build", stand_in(tmp_path), "--auto -no-compress")
    tables = tables_in(program.with_name("libsmoothing.so"))
    assert {frozenset(kinds_in(each)) for each in tables} == {
        frozenset({"load", "blend", "barrier"})
    }
    assert [kernel["name"] for kernel in tables_in(program)[0]["kernels"]] == ["fill"]


def test_a_source_in_a_string_as_cupy_would_build_it():
    flags = "-gencode=arch=compute_90,code=sm_90", "-ftz=true"
    result = build.build_text(
        ["nvcc"], kernels.DIVERGENT, flags, ProbeConfig(auto=Auto.WAITS), cooperative=False
    )
    assert {"whole", "barrier"} <= {site.name for site in result.sites}
    assert {site.file for site in result.sites} == {"/kerntrace/<source>", ""}


def test_a_build_under_kerntrace_run_follows_its_options(tmp_path):
    write(tmp_path / "k.cu", waiting.IMBALANCE)
    cli("run", "--auto", "--", stand_in(tmp_path), "--cubin", "k.cu", cwd=tmp_path)
    assert kinds_in(tables_in(tmp_path / "k.cubin")[0]) == {"barrier"}


@pytest.mark.parametrize(
    ("option", "message"),
    [("--no-cupti", "ticks runs untraced: it needs rings"), ("--kernel=other", "no GPU to trace")],
)
def test_a_modules_table_reaches_the_supervisor_once(tmp_path, option, message):
    write(tmp_path / "k.cu", kernels.TICKS)
    cli("nvcc", "--cubin", "k.cu", cwd=tmp_path)
    write(tmp_path / "table", json.dumps(tables_in(tmp_path / "k.cubin")[0]))
    stand_in_driver = ROOT / "tests" / "support" / "stand_in_driver.c"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", stand_in_driver, "-o", "d.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    text = """
        import ctypes, os
        driver, helper = map(ctypes.CDLL, ("./d.so", os.environ["KERNTRACE_HELPER"]))
        table = open("table", "rb").read()
        ctypes.memmove(driver.table, table, len(table))
        for kernel in (8, 8, 16, 8):
            helper.kerntrace_before_launch(ctypes.c_void_p(kernel), driver.find)
        print([ctypes.c_int.in_dll(driver, name).value for name in ("look_ups", "link")])
        """
    done = cli("run", option, write(tmp_path / "s.py", text), cwd=tmp_path)
    assert (done.stdout, done.stderr.count(message)) == ("[2, 0]\n", 1)
    assert ("runs untraced" in done.stderr) == (option == "--no-cupti")


def test_every_way_into_a_graph_goes_through_a_hook(tmp_path):
    calls = ("AddNode", "AddKernelNode", "NodeSetParams", "KernelNodeSetParams")
    calls += ("ExecNodeSetParams", "ExecKernelNodeSetParams")
    uses = ", ".join(f"(void*)(cudaError_t (*)(...))&cudaGraph{name}" for name in calls)
    write(tmp_path / "k.cu", f"{kernels.TICKS} void* uses[] = {{{uses}}};")
    cli("nvcc", "-c", "k.cu", cwd=tmp_path)
    relocations = subprocess.check_output(["objdump", "-r", "k.o"], cwd=tmp_path, text=True)
    assert [name for name in calls if f"kerntrace_cudaGraph{name}\n" not in relocations] == []
