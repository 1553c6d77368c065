"""What the summary says of planted causes, and of a real model beside PyTorch's own profiler."""

import json

import pytest

from tests.support import planted
from tests.support.answer_checks import check_operators, check_planted, summary, top_kernels
from tests.support.commands import ROOT, cli, python, write

pytestmark = [pytest.mark.requires_gpu, pytest.mark.alone, pytest.mark.usefixtures("sm_90")]

PROFILED_TWICE = """
    import runpy, sys, torch
    for run in range(2):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            runpy.run_path(sys.argv[1], run_name="__main__")
        profile.export_chrome_trace(f"torch{run}.json")
"""
# It keeps the GPU busy with long kernels. Those of a few microseconds vary too much between runs.
LLAMA = ROOT / "examples/llama.py"


def record(stem, *words):
    cli("run", "-o", f"{stem}.pftrace", *words, cwd=stem.parent, timeout=300)
    return stem.parent / f"{stem.name}.ktrace"


@pytest.mark.parametrize("name", planted.CAUSES)
def test_a_planted_cause_comes_first_and_its_fix_keeps_to_the_bound(tmp_path, name):
    words = "--auto", "--all", planted.__file__, name
    before = record(tmp_path / f"planted_{name}.v3", *words)
    check_planted(name, before, record(tmp_path / f"planted_{name}_fixed.v3", *words, "fixed"))


def profiled_kernels(path):
    """The nanoseconds of each launch, by name."""
    found = {}
    for event in json.loads(path.read_text())["traceEvents"]:
        if event.get("cat") == "kernel":
            found.setdefault(event["name"], []).append(1000 * event["dur"])
    return found


def compare(found, runs):
    """Print the table beside the profiler's runs, and return the rows 2% off their mean."""
    kernels = [row for row in found["gpu_time"] if row["kind"] == "kernel"]
    whole = {key: sum(row[key] for row in kernels) for key in ("launches", "total_ns")}
    differing = []
    print("launches: ours, theirs; our ms; ours / each of their runs; their second / first")
    for row in [{**whole, "name": "", "label": "all kernels"}, *top_kernels(found)]:
        # PyTorch's names keep the return type and the parameters.
        first, second = (
            [ns for name, own in run.items() if f"{row['name']}(" in f"{name}(" for ns in own]
            for run in runs
        )
        ours, theirs = row["total_ns"], [sum(each) or float("nan") for each in (first, second)]
        print(
            f"{row['launches']:6} {len(first):6} {ours / 1e6:9.3f} {ours / theirs[0]:.4f}",
            f"{ours / theirs[1]:.4f} {theirs[1] / theirs[0]:.4f} {row['label']}",
            (row.get("launcher") or {}).get("text", ""),
        )
        if not first:
            print("No name of theirs has", row["name"], "in it:", *runs[0], sep="\n")
        if ours != pytest.approx(sum(theirs) / len(theirs), rel=0.02):
            differing.append(row["label"])
    return differing


def test_llamas_table_agrees_with_pytorchs_profiler_and_has_its_operators(tmp_path):
    pytest.importorskip("transformers")
    script = write(tmp_path / "profiled.py", PROFILED_TWICE)
    print(python(script, LLAMA, cwd=tmp_path, timeout=300).stdout)
    found = summary(record(tmp_path / "llama", "--operators", LLAMA), "--by", "range")
    runs = [profiled_kernels(tmp_path / f"torch{run}.json") for run in range(2)]
    assert compare(found, runs) == []
    check_operators(found)


def test_backward_kernels_are_in_the_range_that_waits_for_them(tmp_path):
    pytest.importorskip("torch")
    script = """
        import torch
        x = torch.ones(64, device="cuda", requires_grad=True)
        y = x.tanh().sum()
        with torch.cuda.nvtx.range("backward"):
            y.backward()
    """
    found = summary(record(tmp_path / "k", write(tmp_path / "script.py", script)), "--by", "range")
    groups = found["gpu_time_by_range"]
    paths = [each["ranges"] for each in groups if "tanh_backward" in str(each["rows"])]
    assert paths == [["backward"]]
