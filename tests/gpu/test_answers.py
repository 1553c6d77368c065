"""What the summary says of planted causes, and of a real model beside PyTorch's own profiler."""

import json
from collections import Counter

import pytest

import kerntrace
from tests.support import planted
from tests.support.commands import ROOT, cli, python, write
from tests.support.scene_checks import spans, where

pytestmark = [pytest.mark.requires_gpu, pytest.mark.alone, pytest.mark.usefixtures("sm_90")]

PROFILED = """
    import json, runpy, sys, torch
    sys.argv = sys.argv[1:]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        runpy.run_path(sys.argv[0], run_name="__main__")
    profile.export_chrome_trace("torch.json")
"""
LLAMA = ROOT / "tests/unedited/llama.py", "eager", 10


def summarise(folder, *words, by="range"):
    cli("run", "-o", "k.pftrace", *words, cwd=folder, timeout=300)
    return json.loads(cli("summary", "k.ktrace", "--json", "--by", by, cwd=folder).stdout)


@pytest.mark.parametrize(("name", "cause"), planted.CAUSES.items())
def test_a_planted_cause_comes_first_and_its_fix_keeps_to_the_bound(tmp_path, name, cause):
    findings, ns = [], []
    for words in ([], ["fixed"]):
        found = summarise(tmp_path, "--auto", "--all", planted.__file__, name, *words)
        assert found["lost"] == 0
        start, end = spans(where(kerntrace.load(tmp_path / "k.ktrace").activity, kind="kernel"))
        findings.append(found["findings"])
        ns.append(end[-1] - start[0] if name == "gaps" else (end - start).sum())
    print(*findings, ns, sep="\n")
    before, after = findings
    assert before[0]["cause"] == cause
    assert ("part-filled" in before[0]["evidence"]) == (name == "last_wave")
    assert 0 < ns[0] - ns[1] <= before[0]["bound_ns"]
    assert cause not in [each["cause"] for each in after]


def test_llamas_table_agrees_with_pytorchs_profiler_and_has_its_operators(tmp_path):
    pytest.importorskip("transformers")
    python(write(tmp_path / "profiled.py", PROFILED), *LLAMA, cwd=tmp_path, timeout=300)
    theirs = Counter()
    for event in json.loads((tmp_path / "torch.json").read_text())["traceEvents"]:
        if event.get("cat") == "kernel":
            theirs[event["name"]] += 1000 * event["dur"]

    found = summarise(tmp_path, "--operators", *LLAMA)
    kernels = [row for row in found["gpu_time"] if row["kind"] == "kernel"]
    ratios = {}
    for row in kernels[:20]:
        # PyTorch's names keep the return type and the parameters.
        own = (ns for name, ns in theirs.items() if f"{row['name']}(" in f"{name}(")
        ratios[row["label"]] = row["total_ns"] / sum(own)
        print(row["label"], f"{ratios[row['label']]:.3f}", row["launcher"])
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.02)
    launchers = [row["launcher"] for row in kernels[:20]]
    assert all(each and each["operator"] for each in launchers)
    assert any("Backward" in each["within"] and "modeling_" in each["line"] for each in launchers)
    paths = [each["ranges"] for each in found["gpu_time_by_range"]]
    assert ["Optimizer.step#AdamW.step"] in paths


def test_backward_kernels_are_in_the_range_that_waits_for_them(tmp_path):
    pytest.importorskip("torch")
    script = """
        import torch
        x = torch.ones(64, device="cuda", requires_grad=True)
        y = x.tanh().sum()
        with torch.cuda.nvtx.range("backward"):
            y.backward()
    """
    found = summarise(tmp_path, write(tmp_path / "script.py", script))["gpu_time_by_range"]
    paths = [each["ranges"] for each in found if "tanh_backward" in str(each["rows"])]
    assert paths == [["backward"]]
