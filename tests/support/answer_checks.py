"""What the summary must say of planted causes and of a Llama, on a GPU and in its recordings."""

import json

import kerntrace
from tests.support import planted
from tests.support.commands import cli_in_process
from tests.support.scene_checks import spans, where


def summary(path, *options):
    return json.loads(cli_in_process("summary", path, "--json", *options, cwd=path.parent).stdout)


def check_planted(name, *recordings):
    """They are from before the fix and after it."""
    found, ns = list(map(summary, recordings)), []
    for path in recordings:
        start, end = spans(where(kerntrace.load(path).activity, kind="kernel"))
        ns.append(end[-1] - start[0] if name == "gaps" else (end - start).sum())
        print(cli_in_process("summary", path, cwd=path.parent).stdout, ns[-1], "ns")
    assert [each["lost"] for each in found] == [0, 0]
    before, after = (each["findings"] for each in found)
    assert [each["cause"] for each in before[:1]] == [planted.CAUSES[name]]
    assert ("part-filled" in before[0]["evidence"]) == (name == "last_wave")
    assert ns[0] / 4 < ns[0] - ns[1] <= before[0]["bound_ns"]
    assert planted.CAUSES[name] not in [each["cause"] for each in after]


def top_kernels(found):
    return [row for row in found["gpu_time"] if row["kind"] == "kernel"][:20]


def check_operators(found):
    """It is the summary by range of a Llama's training."""
    launchers = [row["launcher"] for row in top_kernels(found)]
    assert [bool(each and each["operator"]) for each in launchers] == [True] * 20
    assert any("Backward" in each["within"] and "modeling_" in each["line"] for each in launchers)
    paths = [each["ranges"] for each in found["gpu_time_by_range"]]
    assert ["Optimizer.step#AdamW.step"] in paths
