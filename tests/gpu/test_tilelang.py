"""TileLang kernels give the same bits however they are traced, and exactly their events.

These tests have not been run yet. tests/languages/test_tilelang.py builds and probes their kernels.
"""

import importlib.util

import pytest

from tests.support.commands import python, with_repository
from tests.support.rows import count

pytestmark = [
    pytest.mark.requires_gpu,
    pytest.mark.usefixtures("sm_90"),
    pytest.mark.skipif(not importlib.util.find_spec("tilelang"), reason="needs TileLang"),
]

SCRIPT = """
    import contextlib, hashlib, tilelang, torch
    from tilelang.tools.cuda import iket
    from tests.support import tilelang_kernels

    with iket.session() if STYLE == "iket" else contextlib.nullcontext():
        function = getattr(tilelang_kernels, NAME)(STYLE)
        kernel = tilelang.compile(function, out_idx=[-1], execution_backend=BACKEND)
    torch.manual_seed(0)
    shapes = [(1024, 1024)] * 2 if NAME == "gemm" else [(512, 64)] * 3
    inputs = [torch.randn(shape).half() for shape in shapes]
    result = kernel(*(each.cuda() for each in inputs)).cpu()
    a, b, *values = (each.float() for each in inputs)
    expected = torch.softmax(a @ b.T / 8, -1) @ values[0] if values else a @ b
    torch.testing.assert_close(result.float(), expected, rtol=1e-2, atol=1e-2)
    print("digest", hashlib.sha256(result.numpy()).hexdigest())
"""
BLOCKS = {"gemm": 64, "attention": 8}
# In each block, four warps consume. Of the producer's four, one loops.
WARPS = 8
RANGES = {
    "gemm": {"clear": 4, "loop": WARPS, "load": 16, "mma": 16 * 4},
    "attention": {"scores": 8 * 5, "softmax": 8 * 4, "values": 8 * 5},
}
MARKS = {"gemm": {"stored": 4}, "attention": {}}
PRODUCTS = {"gemm": 16 * 4, "attention": 8 * 2 * 4}
NUMBERED = {"gemm": ("load", 16, 1), "attention": ("scores", 8, 5)}  # its steps, and its warps


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", with_repository()["PYTHONPATH"])
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "tilelang-cache"))


def digest(done):
    (line,) = (each for each in done.stdout.splitlines() if each.startswith("digest "))
    return line


def check_markers(trace, name):
    for table, each_block in ((trace.ranges, RANGES[name]), (trace.marks, MARKS[name])):
        assert count(table, "name") == {key: n * BLOCKS[name] for key, n in each_block.items()}
    assert set(count(trace.ranges, "status")) == {"complete"}
    numbered, steps, warps = NUMBERED[name]
    payloads = count(trace.ranges, "name", "payload_int")
    assert [payloads[numbered, step] for step in range(steps)] == [warps * BLOCKS[name]] * steps


@pytest.mark.parametrize(
    ("name", "backend"),
    [("gemm", "tvm_ffi"), ("attention", "tvm_ffi"), ("gemm", "nvrtc"), ("gemm", "cython")],
)
def test_the_same_bits_three_ways(run, name, backend, tmp_path):
    digests = set()
    for style, options in {"plain": ["--auto"], "markers": [], "iket": []}.items():
        done, trace = run(SCRIPT, *options, NAME=name, STYLE=style, BACKEND=backend)
        digests |= {digest(done), digest(python("script.py", cwd=tmp_path))}
        assert count(trace.warps, "kernel", "status") == {
            (f"{name}_kernel", "complete"): WARPS * BLOCKS[name]
        }
        assert trace.lost == 0
        if style == "plain":
            assert count(trace.waits, "kind")["wgmma"] == PRODUCTS[name] * BLOCKS[name]
            assert all(each.endswith("tilelang_kernels.py") for each in count(trace.waits, "file"))
        else:
            check_markers(trace, name)
    assert len(digests) == 1


@pytest.mark.alone
def test_a_range_a_step_costs_the_gemm_at_most_two_percent(run):
    script = """
        import torch
        from examples.tilelang_gemm import gemm
        from kerntrace.testing import assert_overhead

        arrays = [torch.randn(4096, 4096, dtype=torch.float16, device="cuda") for _ in "abc"]
        print(assert_overhead(gemm(4096), args=arrays, max_percent=2, identical=True).verdict)
    """
    done, _ = run(script)
    assert done.stdout.endswith("pass\n")
