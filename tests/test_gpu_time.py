"""The table of a whole program's GPU time: in the summary, by range, and in `diff`."""

import json
import re
from collections import Counter

import pytest

import kerntrace
from kerntrace.common.labels import short_labels
from kerntrace.compiler.sass.closed import label_of
from kerntrace.recording.format import (
    PAUSED_RANGE,
    ActivityKind,
    KernelInfo,
    ModuleInfo,
    OwnWork,
)
from kerntrace.recording.writer import RecordingWriter
from tests.support.commands import DATA, cli_in_process
from tests.support.synthetic import SITES, Rings

SHAPE = {"grid": (1, 1, 1), "block": (32, 1, 1)}
ADD = (
    "at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<{}>, "
    "std::array<char*, 3ul> >"
)


def summary(path, *options):
    return json.loads(cli_in_process("summary", path, "--json", *options, cwd=DATA).stdout)


def by_name(path):
    return {row["name"]: row for row in summary(path)["gpu_time"]}


def library_run(path, ns=10_000, kernels=("gemm",), launches=10):
    rings, at = Rings(), 0
    for number in range(launches):
        for name in kernels:
            rings.act(ActivityKind.KERNEL, name, at, at + ns + number % 3 * 50, **SHAPE)
            at += ns + 1000
    rings.save(path)
    return path


def test_a_closed_librarys_kernel_is_labelled(tmp_path, monkeypatch):
    close = RecordingWriter.close

    def close_with_reasons(writer, status):
        writer.add_untouched_kernel("gemm", label_of("cuBLAS"))
        writer.add_untouched_kernel("odd", "it is odd")
        close(writer, status)

    monkeypatch.setattr(RecordingWriter, "close", close_with_reasons)
    path = library_run(tmp_path / "k.ktrace", kernels=("gemm", "odd", "other"))
    text = cli_in_process("summary", path, cwd=tmp_path).stdout
    assert re.findall(r"(\w+) .* \((\w+), only timed\)", text) == [("gemm", "cuBLAS")]
    reasons = [by_name(path)[name]["untouched"] for name in ("gemm", "odd", "other")]
    assert reasons == ["closed: cuBLAS", "it is odd", None]


@pytest.mark.parametrize("name", ["steps.v1", "variety.v3", "streams.v1", "workers.v1"])
def test_the_rows_are_the_sums_of_a_real_recordings_activity(name):
    path, counts, totals = DATA / f"{name}.ktrace", Counter(), Counter()
    for row in kerntrace.load(path).activity.to_pylist():
        if row["kind"] in ("kernel", "copy", "memset"):
            counts[row["name"]] += 1
            totals[row["name"]] += row["duration_ns"]
    *rows, idle = summary(path)["gpu_time"]
    assert {row["name"]: (row["launches"], row["total_ns"]) for row in rows} == {
        name: (counts[name], ns) for name, ns in totals.items()
    }
    assert [row["total_ns"] for row in rows] == sorted(totals.values(), reverse=True)
    assert sum(row["share"] for row in rows) == pytest.approx(1)
    assert (idle["kind"], idle["share"]) == ("idle", None)


def test_a_row_says_how_much_was_seen_and_the_largest_wait():
    assert by_name(DATA / "before.v2.ktrace")["normalise"]["largest_wait"] == (
        "31% barrier, normalise.py:34"
    )
    rows = by_name(DATA / "pipeline.v1.ktrace")
    seen = {name: row["seen"] for name, row in rows.items() if row["kind"] == "kernel"}
    assert seen == {"hopper_gemm": 192 / 1536, "cupy_copy__float32_float16": 0}


def test_idle_time_leaves_out_overlaps_pauses_and_set_up(tmp_path):
    rings = Rings()
    for start, end in [(1000, 5000), (2000, 6000), (7000, 8000), (20_000, 21_000)]:
        rings.act(ActivityKind.KERNEL, "gemm", start, end, **SHAPE)
    rings.act(ActivityKind.HOST_RANGE, PAUSED_RANGE, 9000, 12_000)
    rings.act(ActivityKind.HOST_RANGE, OwnWork.SET_UP.value, 18_000, 30_000)
    rings.act(ActivityKind.HOST_RANGE, OwnWork.SET_UP.value, 0, 500)
    rings.save(tmp_path / "r")
    assert by_name(tmp_path / "r")["idle"]["total_ns"] == 1000 + 1000 + 6000


def test_an_autotuners_trials_are_a_row_of_their_own(tmp_path):
    rings = Rings()
    rings.act(ActivityKind.HOST_RANGE, OwnWork.TUNING.value, 0, 10_000)
    for start in (1000, 5000, 20_000):
        rings.act(ActivityKind.KERNEL, "gemm", start, start + 1000, **SHAPE)
    rings.save(tmp_path / "r")
    rows = by_name(tmp_path / "r")
    assert (rows["autotuning"]["launches"], rows["gemm"]["launches"]) == (2, 1)


def test_traced_kernels_that_cupti_names_alike_keep_their_rows(tmp_path):
    rings = Rings(modules=[ModuleInfo(1, [KernelInfo(each, 1, 1, []) for each in "ab"], SITES)])
    for number in (1, 2):
        at = 10_000 * number
        rings.act(ActivityKind.KERNEL, "kernel", at, at + 1000 * number, amount=number, **SHAPE)
        rings.warp(at, grid=number, kernel=number).exit(at + 500)
    rings.save(tmp_path / "r")
    rows = by_name(tmp_path / "r")
    assert [(rows[each]["total_ns"], rows[each]["builds"]) for each in "ab"] == [
        (1000, ["a"]),
        (2000, ["b"]),
    ]


def test_without_cupti_the_table_says_what_it_lacks():
    found = summary(DATA / "waits.v2.ktrace")
    assert [(row["name"], row["total_ns"]) for row in found["gpu_time"]] == [
        (each["name"], each["mean_launch_ns"]) for each in found["kernels"][::-1]
    ]
    assert "only traced kernels" in found["gpu_time_notes"][0]


def test_totals_of_a_file_that_is_cut_short_are_lower_bounds(tmp_path):
    (tmp_path / "r").write_bytes(library_run(tmp_path / "whole").read_bytes()[:-8])
    text = cli_in_process("summary", "r", cwd=tmp_path).stdout
    assert re.search(r"gemm +10 +>100 µs.*are lower bounds", text, re.DOTALL)
    assert "idle" not in text


def test_a_hung_launch_is_a_lower_bound():
    hung = [row for row in by_name(DATA / "deadlock.v2.ktrace").values() if row["is_lower_bound"]]
    assert hung[0]["kind"] == "kernel"
    assert hung[0]["seen"] is None
    assert summary(DATA / "deadlock.v2.ktrace")["findings"] == []


def test_a_run_of_many_kernels_fills_one_screen_and_says_how_to_get_more(tmp_path):
    names = [ADD.format(number) for number in range(90)]
    rings = Rings(modules=[ModuleInfo(1, [KernelInfo(each, 1, 1, []) for each in names], SITES)])
    for number in range(90):
        at = 10**6 * number
        warp = rings.warp(at, grid=number + 1, kernel=number + 1).begin("a", at)
        warp.end("a", at + 100).exit(at + 1000 + 64 * number)
    rings.save(tmp_path / "r.ktrace")
    *lines, _ = cli_in_process("export", "r.ktrace", cwd=tmp_path).stderr.splitlines()
    assert len(lines) <= 45
    assert max(map(len, lines[:12])) <= 100
    assert re.match(r" vectorized_elementwise_kernel<CUDAFunctor_add, 89> +1 ", lines[3])
    shown = sum(": 1 launch of" in line for line in lines)
    assert f"has the inside of {90 - shown} more kernels" in "".join(lines)
    assert any(line.startswith(" (82 more) ") for line in lines)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("shapes::clustered<2>", "shapes::clustered<2>"),
        (ADD.format("c10::BFloat16"), "vectorized_elementwise_kernel<CUDAFunctor_add>"),
        (
            "at::native::elementwise_kernel<128, 2, at::native::gpu_kernel_impl_nocast<at::native"
            "::direct_copy_kernel_cuda(at::TensorIteratorBase&)::{lambda()#3}::operator()() const"
            "::{lambda(float)#1}>(at::TensorIteratorBase&, int const&)::{lambda(int)#1}>",
            "elementwise_kernel<direct_copy_kernel_cuda>",
        ),
        (
            "at::native::(anonymous namespace)::cunn_SoftMaxForward<4, float, float>",
            "cunn_SoftMaxForward<...>",
        ),
        ("at::native::(anonymous namespace)::a_plain_kernel", "a_plain_kernel"),
        (
            "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT_x",
            "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT_x",
        ),
        ("<" * 50, "<" * 50),
    ],
)
def test_a_label_has_no_template_wall(name, label):
    assert short_labels([name]) == [label]


def test_the_full_summary_heads_a_kernel_with_its_label_and_gives_its_name_below():
    text = cli_in_process("summary", "eager.v3.ktrace", cwd=DATA).stdout
    assert "\nvectorized_elementwise_kernel<CUDAFunctor_add>: 2 launches" in text
    assert f"Its name is {ADD.format('float')}." in " ".join(text.split())


def test_labels_differ_where_names_do():
    names = [ADD.format("float"), ADD.format("c10::Half"), "x" * 200 + "a", "x" * 200 + "b"]
    labels = short_labels(names)
    assert [each.partition("add")[2] for each in labels[:2]] == [", float>", ", Half>"]
    assert [each[-6:] for each in labels[2:]] == ["... #1", "... #2"]


def test_work_belongs_to_the_ranges_round_its_call(tmp_path):
    rings = Rings()
    rings.act(ActivityKind.HOST_RANGE, "step", 0, 9000, track=1)
    rings.act(ActivityKind.HOST_RANGE, "forward", 1000, 3000, track=1)
    calls = [(2000, 1), (4000, 1), (5000, 1), (2000, 2), (9500, 1), None]
    for number, call in enumerate(calls, 1):
        if call:
            at, thread = call
            rings.act(ActivityKind.CALL, "launch", at, at + 10, track=thread, correlation=number)
        at = 100_000 * number  # long after the ranges have ended
        rings.act(ActivityKind.KERNEL, "gemm", at, at + 2**number, correlation=number, **SHAPE)
    rings.save(tmp_path / "r")
    found = summary(tmp_path / "r", "--by", "range")["gpu_time_by_range"]
    assert [(each["ranges"], each["total_ns"]) for each in found] == [
        (None, 64),
        ([], 16 + 32),
        (["step"], 4 + 8),
        (["step", "forward"], 2),
    ]
    text = cli_in_process("summary", "r", "--by", "range", cwd=tmp_path).stdout
    assert re.search(r"step > forward +1 +2 ns +1.6%\n   gemm +1 ", text)


def test_a_real_steps_kernels_are_under_its_ranges():
    found = summary(DATA / "steps.v1.ktrace", "--by", "range")
    places = {
        tuple(each["ranges"]): row["launches"]
        for each in found["gpu_time_by_range"]
        for row in each["rows"]
        if row["name"] == "normalise"
    }
    assert sum(places.values()) == 4
    assert all(places)


def test_diff_compares_kernels_that_were_never_probed(tmp_path):
    old = library_run(tmp_path / "old", kernels=("gemm", "gone"))
    new = library_run(tmp_path / "new", 12_000, ("gemm", "added"), launches=20)
    same = cli_in_process("diff", old, old, "--fail-above=1", cwd=tmp_path).stdout
    assert re.search(r"gemm +10 +100 µs +100 µs +\+0.0% .* within noise", same)
    text = cli_in_process("diff", old, new, "--fail-above=15", cwd=tmp_path, status=1).stdout
    assert re.search(r"gemm +10 -> 20 +100 µs +241 µs +\+19.9% .* slower", text)
    assert re.search(r"added +20 +241 µs +new\n.*gone +10 +100 µs +gone", text, re.DOTALL)
    assert re.findall(r"Over 15%: (\w+)", text) == ["gemm"]
    cli_in_process("diff", old, new, "--fail-above=25", cwd=tmp_path)


def test_diff_adds_up_all_work_and_does_not_call_a_smaller_total_slower(tmp_path):
    old = library_run(tmp_path / "old", kernels=("cast", "gone"), launches=30)
    new = library_run(tmp_path / "new", 20_000, ("cast",), launches=3)
    text = cli_in_process("diff", old, new, cwd=tmp_path).stdout
    assert re.search(r"\(all work\) +603 µs +60.[12] µs +total -90.0%\n", text)
    assert re.search(r"cast +30 -> 3 +30[12] µs +60.[12] µs +\+99.7% .* total -80.0%\n", text)
    assert re.search(r"cast .* total \+401", cli_in_process("diff", new, old, cwd=tmp_path).stdout)
    cli_in_process("diff", old, new, "--fail-above=50", cwd=tmp_path, status=1)  # by the mean


def test_diff_of_a_whole_model_is_short_and_says_how_to_get_the_rest(tmp_path):
    both = [DATA / "training.v3.ktrace"] * 2
    text = cli_in_process("diff", *both, cwd=tmp_path).stdout
    assert re.search(r"\(all work\) +1.71 s +1.71 s +total \+0.0%", text)
    assert (text.count("mean of  "), "at::native" in text) == (5, False)
    assert "`kerntrace diff --all` has every row, and the inside of 59 more" in text
    assert text.count("kernels of cuBLAS") == 1
    text = cli_in_process("diff", *both, "--all", cwd=tmp_path).stdout
    assert (text.count("mean of  "), "changed by less" in text) == (64, False)


def test_diff_does_not_pass_a_kernel_whose_warps_only_one_side_has(tmp_path):
    rings = Rings()
    rings.warp(0).exit(10_000)
    rings.save(tmp_path / "traced")
    both = "traced", library_run(tmp_path / "timed", kernels=("k",))
    text = cli_in_process("diff", *both, "--fail-above=5", cwd=tmp_path, status=3).stdout
    assert re.search(r" k .* partial\n.*no kernel left warps in both", text, re.DOTALL)
