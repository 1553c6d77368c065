"""TileLang kernels give the same bits however they are traced, and exactly their events.

tests/languages/test_tilelang.py builds and probes their kernels without a GPU.
"""

import fcntl
import importlib.util
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import kerntrace
from tests.support.commands import ROOT, cli, python, with_repository, write
from tests.support.language_checks import files_of
from tests.support.rows import count

pytestmark = [
    pytest.mark.requires_gpu,
    pytest.mark.usefixtures("sm_90"),
    pytest.mark.skipif(not importlib.util.find_spec("tilelang"), reason="needs TileLang"),
]

# The host makes the inputs and checks the result, so that no kernel of PyTorch's is probed.
SCRIPT = """
    import contextlib, hashlib, sys, tilelang, torch
    from tilelang.tools.cuda import iket
    from tests.support import tilelang_kernels

    name, backend, style = sys.argv[1:]
    with iket.session() if style == "iket" else contextlib.nullcontext():
        function = getattr(tilelang_kernels, name)(style)
        kernel = tilelang.compile(function, out_idx=[-1], execution_backend=backend)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    shapes = [(1024, 1024)] * 2 if name == "gemm" else [(512, 64)] * 3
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
    # TileLang would look for NVRTC's headers beside the nvcc on the PATH, which may be a wrapper.
    if "CUDA_HOME" not in os.environ and os.path.exists("/usr/local/cuda/include/cuda_runtime.h"):
        monkeypatch.setenv("CUDA_HOME", "/usr/local/cuda")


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


def untraced_digest(folder, name, backend):
    """That of the plain kernel. The first of xdist's workers to ask runs it for them all."""
    folder.mkdir(exist_ok=True)
    with open(folder / "digest", "a+") as kept:
        fcntl.flock(kept, fcntl.LOCK_EX)
        if not kept.seek(0, os.SEEK_END):
            script = write(folder / "script.py", SCRIPT)
            environment = {**os.environ, "TILELANG_CACHE_DIR": str(folder / "tilelang-cache")}
            kept.write(digest(python(script, name, backend, "plain", cwd=folder, env=environment)))
        kept.seek(0)
        return kept.read()


@pytest.mark.parametrize("style", ["markers", "iket", "plain"])
@pytest.mark.parametrize(
    ("name", "backend"),
    [("gemm", "tvm_ffi"), ("attention", "tvm_ffi"), ("gemm", "nvrtc"), ("gemm", "cython")],
)
def test_the_same_bits_three_ways(name, backend, style, tmp_path, tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    shared = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / f"{name}-{backend}"
    options = ["--auto"] if style == "plain" else []
    with ThreadPoolExecutor() as pool:
        untraced = pool.submit(untraced_digest, shared, name, backend)
        script = write(tmp_path / "script.py", SCRIPT)
        done = cli("run", *options, script, name, backend, style, cwd=tmp_path, timeout=300)
    print(done.stderr)
    assert digest(done) == untraced.result()
    trace = kerntrace.load(tmp_path / "script.ktrace")
    assert count(trace.warps, "kernel", "status") == {
        (f"{name}_kernel", "complete"): WARPS * BLOCKS[name]
    }
    assert trace.lost == 0
    if style == "plain":
        assert count(trace.waits, "kind")["wgmma"] == PRODUCTS[name] * BLOCKS[name]
        assert files_of(trace.waits) == {"tilelang_kernels.py"}
    else:
        check_markers(trace, name)


@pytest.mark.alone
def test_a_range_a_step_costs_the_gemm_at_most_two_percent(tmp_path):
    """The example has two in each step, and a payload. Both figures are printed."""
    example = (ROOT / "examples" / "tilelang_gemm.py").read_text()
    write(
        tmp_path / "one_range.py", re.sub(r'with kt.range\("(load|store)".*', "if True:", example)
    )
    script = """
        import torch
        import one_range
        from examples import tilelang_gemm
        from kerntrace.testing import measure_overhead

        arrays = [torch.randn(4096, 4096, dtype=torch.float16, device="cuda") for _ in "abc"]
        for module in (one_range, tilelang_gemm):
            result = measure_overhead(module.gemm(4096), args=arrays, max_percent=2)
            print(module.__name__, result.verdict, result.identical, result)
    """
    options = "--all", "--no-cupti", "--max-slices=1000"
    done = cli("run", *options, write(tmp_path / "script.py", script), cwd=tmp_path, timeout=300)
    print(done.stdout)
    assert "one_range pass True" in done.stdout
