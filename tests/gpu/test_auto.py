"""`--auto`, Triton and Numba on a GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.compute as pc
import pytest

import kerntrace
from kerntrace.compiler.sass.build import has_probes
from kerntrace.testing import measure_overhead
from tests.support import kernels, waiting
from tests.support.commands import ROOT, cli, python
from tests.support.rows import count, rows

pytestmark = pytest.mark.requires_gpu

UNTOUCHED = {"ptx": "only as machine code", "machine-code": "could only be timed"}


def run_unedited(script, tmp_path, *arguments, mode="--auto", same_as=None):
    with ThreadPoolExecutor() as pool:
        untraced = pool.submit(python, script, *arguments, cwd=tmp_path)
        done, plain = cli("run", mode, script, *arguments, cwd=tmp_path), untraced.result()
    print(done.stderr)
    assert "digest" in done.stdout
    assert done.stdout == plain.stdout == (same_as or done.stdout)
    assert "kerntrace: warning" not in done.stderr
    trace = kerntrace.load(tmp_path / f"{script.stem}.ktrace")
    assert trace.lost == 0
    assert set(count(trace.warps, "status")) == {"complete"}
    assert set(count(trace.waits, "status")) <= {"complete"}
    return trace


@pytest.mark.parametrize(
    ("name", "kernels", "kinds"),
    [
        ("triton_matmul", ["matmul", "matmul_by_tma"], {"wgmma", "mbarrier", "async copy"}),
        ("triton_attention", ["attention"], {"barrier", "wgmma"}),
        ("numba_sums", ["block_sums"], {"barrier"}),
    ],
)
def test_unedited_kernels(tmp_path, name, kernels, kinds, route):
    script = ROOT / "tests" / "unedited" / f"{name}.py"
    trace = run_unedited(script, tmp_path)
    launches, own = trace.launches, pc.field("kernel").isin(kernels)
    if route == "machine-code":  # which also takes PyTorch's kernels, that come without lines
        launches = launches.filter(own)
    assert launches["kernel"].to_pylist() == kernels
    assert kinds <= set(count(trace.waits.filter(own), "kind"))
    assert set(count(trace.waits.filter(own), "file")) == {str(script)}


def test_unedited_cupy_arrays(tmp_path, route):
    trace = run_unedited(ROOT / "tests" / "unedited" / "cupy_arrays.py", tmp_path)
    assert {"length", "cupy_sum"} <= {name[:8] for name in count(trace.waits, "kernel")}
    assert any(name.startswith("blend") for name in count(trace.warps, "kernel"))
    assert re.search(f"{UNTOUCHED[route]}.*gemm", " ".join(trace.notes))


def test_unedited_torch_compile_with_cold_and_warm_caches(tmp_path, monkeypatch, route):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "2")
    monkeypatch.delenv("TRITON_CACHE_DIR")
    script = ROOT / "tests" / "unedited" / "transformer.py"
    cold = cli("run", "--auto", "-o", "cold.pftrace", script, cwd=tmp_path)
    assert "kerntrace: warning" not in cold.stderr
    warm = run_unedited(script, tmp_path, same_as=cold.stdout)
    launched = count(warm.launches, "kernel")
    assert launched == count(kerntrace.load(tmp_path / "cold.ktrace").launches, "kernel")
    assert any("layer_norm" in name for name in count(warm.waits, "kernel"))
    notes = [note for note in warm.notes if not note.endswith("as --route ptx was given")]
    assert len(notes) == 1 if route == "ptx" else notes  # the other has one for each library
    assert all(UNTOUCHED[route] in note and "triton_" not in note for note in notes)
    assert not any(has_probes(file.read_bytes()) for file in tmp_path.rglob("*.cubin"))


def test_the_warp_specialised_gemm_with_its_markers_compiled_out(tmp_path, route):
    trace = run_unedited(ROOT / "examples" / "hopper_gemm.py", tmp_path, "--no-markers")
    assert len(trace.ranges) == 0
    waits = trace.waits.filter(pc.field("kernel") == "hopper_gemm")
    assert sorted(count(waits, "kind", "line", "lanes").values()) == [
        128 * 8,  # for the last wgmma
        128 * 12,  # at the barrier
        128 * 32,  # for a free stage
        128 * 8 * 32,  # for a full one
        128 * 8 * 32,  # for the step before
    ]
    last = waits.filter(pc.field("line") == pc.max(waits["line"]))
    assert pc.mean(last["duration_ns"]).as_py() > 40  # the wait is not left out of its slice


def test_waits_nest_inside_the_users_ranges(tmp_path, route):
    trace = run_unedited(ROOT / "examples" / "hopper_gemm.py", tmp_path)
    spans = (
        rows(table.filter(pc.field("role") == "producer"), "start_ns", "duration_ns")
        for table in (trace.ranges, trace.waits.filter(pc.field("kind") == "mbarrier"))
    )
    pairs = list(zip(*spans, strict=True))
    assert len(pairs) == 128 * 32
    assert all(at <= start <= start + ns <= at + length for (at, length), (start, ns) in pairs)


def test_warps_alone(tmp_path, route):
    trace = run_unedited(ROOT / "tests/unedited/numba_sums.py", tmp_path, mode="--auto=warps")
    assert (len(trace.warps), len(trace.waits)) == (196 * 8, 0)


@pytest.mark.alone
def test_a_planted_imbalance_is_ranked_first(run, route):
    done, trace = run(
        f"""
        out = cupy.zeros(5 * 256, "i4")
        options = ("-I" + kerntrace.get_include(),)
        cupy.RawKernel(SOURCE, "imbalance", options)((4,), (256,), (out, {waiting.LATE_NS}))
        """,
        "--auto",
        SOURCE=waiting.IMBALANCE,
    )
    print("the planted wait's error:", waiting.check_imbalance(trace))
    first = re.search(r"<source>:(\d+) +barrier", done.stderr)
    assert waiting.named_lines(waiting.IMBALANCE)[int(first[1])] == "uneven"


@pytest.mark.alone
def test_every_kind_of_wait_is_as_long_as_planted(both_ways, route):
    arrays = np.zeros(512, "i4"), np.zeros((65 * 4096, 4), "i4")
    launch = (2,), (64,), *arrays, np.int32(waiting.LATE_NS)
    trace = both_ways(waiting.EVERY_KIND, "kinds", *launch, auto=True)
    # Nothing uses that try's answer, so the kernel's own machine code does not wait for it.
    waiting.check_every_kind(trace, awaits_lone_try=route == "ptx")


def check_words(trace):
    """Launched with two warps and three steps."""
    assert count(trace.ranges, "name", "payload_int") == {
        ("all", None): 2,
        ("helper", None): 6,
        **{("step", step): 2 for step in range(3)},
    }
    marks = {"bool": 1, "long": 3 << 40, "byte": 3, "half": 0.75, "double": 3.5, "constant": 64}
    marks[kernels.AWKWARD_NAME] = None
    assert count(trace.marks, "name", "payload") == dict.fromkeys(marks.items(), 2)


def test_triton_markers_in_and_out_of_captures(route):
    import torch

    from tests.support.marked_triton import words

    out = torch.ones(64, device="cuda")
    for _ in range(2):
        words[(1,)](out, 3, 64, num_warps=2)
        with kerntrace.capture() as capture:
            words[(1,)](out, 3, 64, num_warps=2)
        check_words(capture.trace)
    assert out.tolist() == [6**4] * 64


def test_a_triton_autotuner_times_untraced_builds_and_its_choice_is_traced():
    import torch

    from tests.support.marked_triton import tuned

    out = torch.zeros(1024, device="cuda")
    with kerntrace.capture() as capture:
        tuned[(1,)](out)
    assert count(capture.trace.marks, "payload_int") == {tuned.best_config.kwargs["size"]: 4}
    assert out.tolist() == [1] * 1024


@pytest.mark.filterwarnings("ignore:.*Grid size")
def test_numba_markers_in_and_out_of_captures(route):
    from numba import cuda

    from tests.support.marked_numba import words

    kernel, out = cuda.jit(words), cuda.to_device(np.ones(64, "f4"))
    for _ in range(2):
        kernel[1, 64](out, 3)
        with kerntrace.capture() as capture:
            kernel[1, 64](out, 3)
        check_words(capture.trace)
    assert out.copy_to_host().tolist() == [6**4] * 64


def test_triton_markers_under_run(tmp_path, route):
    script = ROOT / "examples" / "triton_gemm.py"
    trace = run_unedited(script, tmp_path, "--marked", mode="--kernel=gemm")
    assert count(trace.ranges, "name", "lanes", "status") == {
        ("step", 32, "complete"): 128 * 8 * 32
    }


@pytest.mark.filterwarnings("ignore:.*Grid size")
def test_measure_overhead_takes_triton_and_numba_kernels(cupy):
    import torch
    from numba import cuda

    from tests.support import marked_numba, marked_triton

    ones = torch.ones(1024, device="cuda")
    options = {"size": 64, "num_warps": 2}
    with torch.cuda.stream(torch.cuda.Stream()):
        on_a_stream = measure_overhead(marked_triton.words, (1,), None, (ones, 300), kwargs=options)
    results = [
        on_a_stream,
        measure_overhead(marked_triton.tuned, (1,), None, (ones,)),
        measure_overhead(marked_triton.bare, (1,), None, (ones, 300), kwargs=options, auto="warps"),
        measure_overhead(cuda.jit(marked_numba.words), 1, 64, (cupy.ones(64, "f4"), 300)),
    ]
    assert [(each.kernel, each.events, each.identical) for each in results] == [
        ("words", 2 * (9 + 4 * 300), True),
        ("tuned", 4, True),
        ("bare", 4, True),
        ("words", 2 * (9 + 4 * 300), True),
    ]
    assert min(results[0].percent, results[3].percent) > 20
    assert ones.tolist() == [1] * 1024
    with pytest.raises(kerntrace.KerntraceError, match="recorded nothing"):
        measure_overhead(marked_triton.bare, (1,), None, (ones, 300), kwargs=options)
