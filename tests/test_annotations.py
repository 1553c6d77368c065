"""NVTX ranges from the real headers, over a stand-in for CUPTI. test_operators.py has PyTorch."""

import json
import signal
import subprocess
import textwrap

import pytest

from tests.support.commands import ROOT, cli, cli_in_process, python, write
from tests.support.exported import check_export
from tests.support.rows import count, rows
from tests.support.scene_checks import where


@pytest.fixture(scope="module")
def load_nvtx(tmp_path_factory, nvidia_headers):
    library = tmp_path_factory.mktemp("nvtx") / "annotating.so"
    source = ROOT / "tests/support/annotating.c"
    flags = "-shared", "-fPIC", "-include", "stdio.h", f"-I{nvidia_headers}"
    subprocess.run(["cc", *flags, source, "-o", library, "-ldl"], check=True)
    return (
        f"import ctypes, os, threading, time; nvtx = ctypes.CDLL({str(library)!r}); "
        "push, pop = nvtx.push, nvtx.pop; "
    )


@pytest.fixture
def annotate(run, start_cupti, load_nvtx):
    """The text's first line is the script's second."""
    return lambda text, *options, **keywords: run(
        load_nvtx + start_cupti + textwrap.dedent(text).lstrip("\n"), *options, **keywords
    )


def ranges(trace):
    return count(where(trace.activity, kind="nvtx_range"), "name", "status")


def grouped(tmp_path, by):
    done = cli_in_process("summary", "script.ktrace", "--json", "--by", by, cwd=tmp_path)
    found = json.loads(done.stdout)[f"gpu_time_by_{by}"]
    return {tuple(each[f"{by}s"]): each["total_ns"] for each in found}


def test_every_form_of_range_is_shown(annotate, tmp_path):
    _, trace = annotate("nvtx.every_form()")
    names = "wide é", "wide start", "event start", "event", "größe: kept", "lib: first"
    assert ranges(trace) == {
        **{(name, "complete"): 1 for name in names},
        ("(no name)", "complete"): 2,
        ("never popped", "no_end"): 1,
    }
    check_export(tmp_path / "script.ktrace", tmp_path)


def test_the_program_gets_the_answers_that_it_would_without_a_tool(annotate, tmp_path, load_nvtx):
    code = "print(push(b'a'), push(b'b'), pop(), pop(), pop())"
    assert annotate(code)[0].stdout == python("-c", load_nvtx + code, cwd=tmp_path).stdout


def test_work_is_grouped_by_ranges_of_both_kinds(annotate, tmp_path):
    annotate("""
        with kerntrace.range("step"):
            push(b"forward"); launch(1, 101); pop()
            loading = nvtx.start(b"loading")
            launch(1, 21)
            other = threading.Thread(target=nvtx.end, args=(loading,))
            other.start(); other.join()
            launch(1, 4)
    """)
    expected = {("step", "forward"): 100, ("step", "loading"): 20, ("step",): 3}
    assert grouped(tmp_path, "range") == expected


def test_a_range_that_began_before_cuda_is_kept(run, start_cupti, load_nvtx):
    _, trace = run(f"{load_nvtx}push(b'early'); pop(); push(b'all')\n{start_cupti}pop()")
    assert ranges(trace) == {("all", "complete"): 1}


def test_a_kill_keeps_the_ranges_that_were_open(annotate):
    _, trace = annotate(
        """
        from kerntrace.client import cupti
        push(b"long"); cupti.flush(); pop()
        push(b"stuck"); cupti.flush()
        os.kill(os.getpid(), 9)
        """,
        status=-signal.SIGKILL,
    )
    assert ranges(trace) == {("long", "complete"): 1, ("stuck", "no_end"): 1}


def test_a_pause_has_no_ranges_but_ends_those_from_before(annotate):
    _, trace = annotate("""
        push(b"before"); kerntrace.pause(); pop()
        push(b"during"); pop()
        kerntrace.resume(); push(b"after"); pop()
    """)
    assert ranges(trace) == {(name, "complete"): 1 for name in ("before", "after")}


def test_forks_among_busy_threads_neither_hang_nor_repeat_a_range(annotate):
    _, trace = annotate("""
        busy = threading.Thread(target=nvtx.many, args=(50_000, 0))
        push(b"parent"); busy.start()
        for _ in range(20):
            if not os.fork():
                push(b"child"); pop(); pop(); os._exit(0)
            assert not os.wait()[1]
        busy.join(); pop()
    """)
    assert ranges(trace) == {("parent", "complete"): 1, ("step 0", "complete"): 50_000}


def test_names_are_bounded_in_length_and_number_and_say_so(annotate):
    _, trace = annotate("""
        push("é".encode() * 5000); pop()
        push(b"\\xff\\x1b[31m"); pop()
        nvtx.many(70_000, 1)
    """)
    found = count(trace.activity, "name")
    assert found["é" * 126 + "..."] == found["\ufffd\x1b[31m"] == found["step 65533"] == 1
    assert found["(too many different names)"] == 70_000 - 65_534


def test_pushes_that_are_never_popped_hide_nothing(annotate):
    _, trace = annotate("""
        for _ in range(3000): push(b"leak")
        push(b"last"); pop()
    """)
    assert ranges(trace) == {("leak", "no_end"): 3000, ("last", "complete"): 1}


def test_ranges_that_come_too_fast_are_counted(annotate):
    _, trace = annotate("""
        stand_in.hold_flushes(1); nvtx.many(300_000, 0); stand_in.hold_flushes(0)
    """)
    missing = 300_000 - len(trace.activity)
    assert missing > 0
    assert f"{missing:,} host or stream slices could not be timed" in " ".join(trace.notes)


def test_another_tool_keeps_nvtx(annotate, monkeypatch):
    monkeypatch.setenv("NVTX_INJECTION64_PATH", "/no/such/tool.so")
    done, trace = annotate("push(b'a'); pop(); work(); print(os.environ['NVTX_INJECTION64_PATH'])")
    assert (done.stdout, ranges(trace)) == ("/no/such/tool.so\n", {})
    assert "there are no NVTX ranges and no operators, as another tool has it" in done.stderr


def test_without_cupti_nvtx_is_left_alone(tmp_path, no_gpu):
    write(tmp_path / "script.py", "import os; print('NVTX_INJECTION64_PATH' in os.environ)")
    assert cli("run", "--no-cupti", "script.py", cwd=tmp_path).stdout == "False\n"
    done = cli_in_process("run", "--no-cupti", "--operators", "script.py", cwd=tmp_path, status=2)
    assert "leave out --no-cupti" in done.stderr


# What PyTorch sends, with a backward pass on a thread of its own, as it is on a GPU.
BACKWARD = """
    from kerntrace.client import cupti
    cupti.find_lines(patterns := (ctypes.c_char_p * 2)(b"<*"))
    exec("def op(name, ns): push(name.encode() + b', op_id = 1'); launch(1, ns + 1); pop()")
    def node(name, number, ns):
        push(f"autograd::engine::evaluate_function: {name}, op_id = 1".encode())
        push(f"{name}, seq = {number}, op_id = 1".encode()); op("aten::mm", ns); pop()
        op("aten::add_", 1); pop()
    def backward():
        ctypes.CDLL(None).prctl(15, b"pt_autograd_0")
        node("MmBackward0", 0, 400)
        op("aten::mul, seq = 1", 0)
        node("BmmBackward0", 1, 800)
        cupti.flush()
    op("aten::matmul, seq = 0", 100)
    op("aten::bmm, seq = 1", 200)
    with kerntrace.range("backward"):
        thread = threading.Thread(target=backward); thread.start(); thread.join()
"""


def test_a_backward_kernel_gets_the_line_of_its_forward_operator_and_the_callers_range(
    annotate, tmp_path
):
    _, trace = annotate(BACKWARD)
    assert grouped(tmp_path, "operator") == {
        ("aten::matmul",): 100,
        ("aten::bmm",): 200,
        ("aten::mul",): 0,
        ("MmBackward0", "aten::mm"): 400,
        ("MmBackward0", "aten::add_"): 1,
        ("BmmBackward0", "aten::mm"): 800,
        ("BmmBackward0", "aten::add_"): 1,
    }
    # Both threads made a node with the number 1, so its line would be a guess.
    assert grouped(tmp_path, "line") == {("script.py:15",): 501, ("script.py:16",): 200, (): 801}
    assert grouped(tmp_path, "range") == {(): 300, ("backward",): 1202}
    assert set(rows(where(trace.activity, name="MmBackward0"), "kind", "file")) == {
        ("operator", "script.py")
    }
    check_export(tmp_path / "script.ktrace", tmp_path)
