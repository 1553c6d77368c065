"""What is said of a run that left launches out: counts, estimates and their margins."""

import json
import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import kerntrace
from kerntrace.analysis.details import Analysis
from kerntrace.analysis.statistics import weighted_ratio
from kerntrace.decode import segments, tally
from kerntrace.decode.index import encode_index, read_index
from kerntrace.decode.survey import survey_recording
from kerntrace.recording.chunk_file import append_index
from kerntrace.recording.chunk_file import as_json as chunk_of
from kerntrace.recording.format import ActivityKind, Checkpoint, Chunk, Cut, KernelInfo, ModuleInfo
from kerntrace.recording.launch_log import LaunchCount, LaunchLog, Onset, Stratum
from kerntrace.recording.merge import read_recordings
from kerntrace.recording.reader import Window, read_recording
from kerntrace.recording.writer import RecordingWriter
from kerntrace.reports.summary import as_json, show_short
from kerntrace.reports.terminal import as_text
from tests.support.bulk import BATCH_ROWS, write_sampled_run
from tests.support.commands import DATA, cli_in_process
from tests.support.sampled import (
    CUT,
    EXCLUDED,
    PASSED_OVER,
    PERIOD_NS,
    PICKED,
    STOPPED,
    WHOLE,
    Made,
    sampled_rings,
    true_share,
)
from tests.support.synthetic import Rings


@pytest.fixture
def analyse(tmp_path):
    def analyse(launches, change=None, saving=None, **options):
        rings = sampled_rings(launches, **options)
        if change:
            change(rings)
        rings.save(tmp_path / "k.ktrace", **saving or {})
        return Analysis(survey_recording(read_recording(tmp_path / "k.ktrace")))

    return analyse


def every(nth, count, **fields):
    return [Made(PASSED_OVER if at % nth else PICKED, **fields) for at in range(1, count + 1)]


def text_of(analysis):
    return " ".join(as_text(lambda console: show_short(console, analysis)).split())


@pytest.mark.parametrize("cupti", [True, False])
def test_left_out_and_lost_are_counted_apart(analyse, tmp_path, cupti):
    analysis = analyse([Made(WHOLE)] * 2 + every(10, 98), cupti=cupti)
    summary, trace = as_json(analysis), kerntrace.load(tmp_path / "k.ktrace")
    assert (summary["left_out"], summary["lost"], summary["unseen"]) == (89, 0, [])
    assert (trace.left_out, trace.lost) == (89, 0)
    assert trace.notes == [
        "kerntrace sampled from 12 ms on, as a test asked for it. It left out 89 launches, "
        "and chose 9 to stand for them. `kerntrace run --all` probes every launch"
    ]
    (kernel,), row = summary["kernels"], summary["gpu_time"][0]
    counts = [kernel[each] for each in ("launches", "recorded_launches", "left_out_launches")]
    assert counts == [100, 11, 89]
    assert (row["launches"], row["is_lower_bound"]) == ((100, False) if cupti else (11, True))
    assert kernel["warps_launched"] == (100 if cupti else None)
    text = text_of(analysis)
    assert "lost 0 records. Left out 89 launches on purpose." in text
    assert "rest on 11 of 100 launches. Its shares are estimates for the whole run" in text
    json.dumps(summary, allow_nan=False)


def test_a_launch_that_is_missing_by_accident_is_not_taken_for_one_left_out(analyse):
    def forget_one(rings):
        (log,) = rings.launch_logs
        rings.launch_logs = [replace(log, counts={Stratum(1, 1, 1): LaunchCount(3, 0, 17)})]

    (unseen,) = as_json(analyse(every(10, 20), forget_one))["unseen"]
    assert (unseen["launches"], unseen["of_launches"]) == (1, 20)


def test_shares_are_of_the_whole_run_however_unevenly_it_was_sampled(analyse):
    """What was recorded is mostly from the start, when the kernel waited far less."""
    launches = (
        [Made(WHOLE, 3200)] * 60 + every(4, 40, wait_ns=3200) + every(60, 900, wait_ns=96_000)
    )
    analysis = analyse(launches)
    kernel = analysis.figures.of(1)
    (wait,), (rest,) = kernel.waits, kernel.rest
    assert wait.total_ns / kernel.warp_ns < 0.2
    assert true_share(launches) == pytest.approx(0.6775)
    assert abs(wait.share - 0.6775) <= wait.share_error < 0.1
    assert wait.share == pytest.approx(0.6775, abs=0.025)
    assert (rest.share, rest.share_error) == pytest.approx((1 - wait.share, wait.share_error))
    assert as_json(analysis)["gpu_time"][0]["largest_wait"].startswith(f"{wait.share:.0%} barrier")
    assert f"{wait.share:.1%} {wait.share_error:.1%}" in text_of(analysis)


@pytest.mark.parametrize("is_sifted", [False, True])
def test_a_pick_on_some_sms_stands_for_the_others_too(analyse, is_sifted):
    """The launches that wait longer were picked on one SM in four."""
    early, late = every(10, 50, wait_ns=3200, blocks=16), every(10, 50, wait_ns=96_000, blocks=16)
    launches = [*early, *(each._replace(stride=4, is_sifted=is_sifted) for each in late)]
    analysis = analyse(launches)
    kernel = analysis.figures.of(1)
    assert kernel.waits[0].share == pytest.approx(true_share(launches), abs=0.04)
    assert (kernel.slowdown.launches, kernel.warps) == (10 if is_sifted else 5, 5 * 16 + 5 * 4)
    text = text_of(analysis)
    assert "10 of 100 launches, 5 of them on 1 of 4 SMs. Its shares are" in text
    assert ("5 sampled launches had probes on only some SMs" in text) != is_sifted


@pytest.mark.parametrize("cupti", [True, False])
def test_launches_that_found_the_recording_stopped_are_left_out(analyse, cupti):
    fates = [WHOLE] * 3 + [CUT] + [STOPPED] * 6
    analysis = analyse(
        [*(Made(each, blocks=4) for each in fates), *every(5, 25, blocks=4)], cupti=cupti
    )
    summary, text = as_json(analysis), text_of(analysis)
    assert (summary["left_out"], summary["lost"], summary["unseen"]) == (6 + 20, 0, [])
    assert (summary["kernels"][0]["launches"], summary["kernels"][0]["warps"]) == (35, 8 * 4 + 1)
    assert "recording stopped in the middle of 1 launch," in text
    assert analysis.figures.coverage.is_whole.sum() == 8 * cupti


def test_picks_among_a_graphs_replays_are_weighed_apart(analyse):
    launches = every(20, 100, wait_ns=3200) + every(100, 500, wait_ns=96_000)
    (replayed,), (launched,) = (
        analyse(launches, is_graph=each).figures.of(1).waits for each in (True, False)
    )
    assert (replayed.share, replayed.share_error) == (launched.share, launched.share_error)
    assert replayed.share_error > 0


@pytest.mark.parametrize(("graph", "is_said"), [(0, False), (3, True)])
def test_what_timing_a_graphs_launches_costs_is_said(analyse, graph, is_said):
    def add_replays(rings):
        rings.act(ActivityKind.KERNEL, "other", 100, 200, graph=graph)
        rings.activity[-1] = np.repeat(rings.activity[-1], 10_000)

    assert ("10,000 launches in graphs" in text_of(analyse([Made(WHOLE)], add_replays))) == is_said


@pytest.mark.parametrize("reported", [16, 32])
def test_unprobed_launches_are_found_though_cupti_raises_their_registers(analyse, reported):
    def raise_registers(rings):
        for rows in rings.activity:
            rows["registers"][rows["registers"] == 10] = reported

    kernel = analyse(every(10, 100), raise_registers, slowdown=0.25).figures.of(1)
    assert kernel.slowdown.percent == pytest.approx(25, abs=0.1)


def test_each_size_counts_for_its_own_launches(analyse):
    small, large = every(50, 400, wait_ns=3200), every(2, 8, wait_ns=96_000, blocks=8)
    (wait,) = analyse([*small, *large]).figures.of(1).waits
    assert wait.share == pytest.approx(true_share([*small, *large]))


@pytest.mark.parametrize(
    ("ns", "share", "margin"),
    [(12_800, 0.5, 0.0391), (12_800, 0.1, 0.0391), (12_800, 0.01, 0.01), (1_280_000, 0.5, 0.00039)],
)
def test_picks_that_all_agree_leave_a_margin_for_their_cold_start(analyse, ns, share, margin):
    (wait,) = analyse(every(50, 400, wait_ns=round(ns * share), ns=ns)).figures.of(1).waits
    assert (wait.share, wait.share_error) == pytest.approx((share, margin), rel=0.03)


@pytest.mark.parametrize(
    ("launches", "why"),
    [
        ([Made(WHOLE), *[Made(PASSED_OVER)] * 9], "that takes 5 sampled launches, and it has none"),
        (every(5, 20), "that takes 5 sampled launches, and it has 4"),
        (
            [*every(2, 12), Made(PASSED_OVER, blocks=4)],
            "25% of its blocks are in launches of sizes that no sample has",
        ),
    ],
)
def test_with_too_little_to_go_by_it_gives_no_margin_and_says_why(analyse, launches, why):
    kernel = analyse(launches).figures.of(1)
    assert kernel.waits[0].share_error is None
    assert kernel.notes[-1].endswith(f"How far its shares are off is unknown: {why}")


def test_a_pick_that_lost_records_stands_for_nothing(analyse):
    def flood_the_second_pick(rings):
        at = 20 * PERIOD_NS
        warp = rings.warp(at, slot=5, grid=20, warp=1)
        for step in range(100):
            warp.wait("barrier", at + 1280 * step, at + 1280 * step + 1248)
        warp.exit(at + 128_000)

    drains = [number * PERIOD_NS + PERIOD_NS // 2 for number in range(40)]
    analysis = analyse(every(10, 40), flood_the_second_pick, {"drains": drains, "capacity": 32})
    assert analysis.survey.lost
    picks = analysis.figures.coverage.left_out.representatives(1)
    assert analysis.survey.launches["grid_id"][picks.launches].tolist() == [10, 30, 40]
    assert picks.stands_for.tolist() == [18, 13.5, 4.5]


def test_a_pick_that_left_no_warps_is_not_mistaken_for_the_next(analyse):
    def lose_the_first(rings):
        for runs in rings.runs.values():
            runs[:] = [run for run in runs if run[2][2] != 10]

    analysis = analyse(every(10, 30), lose_the_first)
    picks = analysis.figures.coverage.left_out.representatives(1)
    assert picks.stands_for.tolist() == [22.5, 4.5]


def test_slowdown_is_measured_against_unprobed_launches_of_the_same_shape(analyse):
    long = every(5, 60, ns=1_280_000, blocks=2)
    mixed = [each for pair in zip(every(5, 60, blocks=3), long, strict=True) for each in pair]
    analysis = analyse(mixed, slowdown=0.12)
    slowdown = analysis.figures.of(1).slowdown
    assert (slowdown.percent, *slowdown.interval) == pytest.approx([12] * 3, abs=0.01)
    assert "Probes change its time by +12.0% (+12.0% to +12.0%), in 24 launches" in text_of(
        analysis
    )
    few = analyse(every(5, 25), slowdown=0.12).figures.of(1).slowdown
    assert few.interval == pytest.approx((12, 12), abs=0.01)
    assert analyse(every(5, 20), slowdown=0.12).figures.of(1).slowdown is None
    assert analyse(every(5, 60), cupti=False).figures.of(1).slowdown is None


def test_excluded_launches_are_counted_and_nothing_is_estimated(analyse, tmp_path):
    launches = [Made(EXCLUDED)] * 5 + [Made(WHOLE, 64_000)] * 3 + [Made(EXCLUDED)] * 2
    kernel = analyse(launches, rule="--skip 5 --count 3").figures.of(1)
    assert (kernel.is_estimated, kernel.waits[0].share) == (False, 0.5)
    assert kernel.notes == ["these figures rest on 3 of 10 launches"]
    assert kerntrace.load(tmp_path / "k.ktrace").notes == [
        "7 launches ran without probes, as --skip 5 --count 3 asks"
    ]


def test_launches_that_no_option_could_leave_out_are_named(analyse):
    def count_none(rings):
        rings.launch_logs = [LaunchLog(rule="--count 1")]

    (note,) = as_json(analyse([Made(WHOLE)] * 4, count_none))["notes"]
    assert note.startswith("4 launches kept their probes, as do all in a plain capture")
    assert note.endswith(": k")


@pytest.mark.parametrize(("status", "fault", "is_said"), [(0, "", 0), (-9, "", 1), (0, "trap", 1)])
def test_a_hang_or_a_fault_without_probes_still_names_its_kernel(analyse, status, fault, is_said):
    def never_end_the_last(rings):
        rings.activity.pop()
        rings.exit_status, rings.checkpoints = status, [Checkpoint(0, 10**9, fault)]

    notes = as_json(analyse(every(5, 12), never_end_the_last))["notes"]
    assert sum("not all seen to end: k. --all shows" in each for each in notes) == is_said


def test_merged_recordings_keep_their_logs_apart(tmp_path):
    first, second = every(5, 20, wait_ns=12_800), every(20, 60, wait_ns=64_000)
    paths = [tmp_path / "a.ktrace", tmp_path / "b.ktrace"]
    for launches, path in zip((first, second), paths, strict=True):
        sampled_rings(launches).save(path, command=[path.name])
    kernel = Analysis(survey_recording(read_recordings(paths))).figures.of(1)
    assert (kernel.launches, kernel.recorded_launches) == (80, 7)
    assert kernel.waits[0].share == pytest.approx(true_share(first + second))


def test_a_capture_within_a_sampled_run_leaves_nothing_out(analyse, tmp_path):
    analyse(every(5, 20))
    assert not read_recording(tmp_path / "k.ktrace", Window(0, None, pid=1)).launch_logs


@pytest.mark.parametrize(
    "fields",
    [
        {"counts": [[1, 1, 1, -1, 0, 0]]},
        {"counts": [[1, 0, 1, 1, 0, 0]]},
        {"counts": [[1, 1, 64, 1, 0, 0]]},
        {"picks": [[1, 1, 1]]},
        {"picks": [[1, 1, 1, 1e30, 0]]},
        {"picks": [[1, 1, 1, 0, 0, 0]]},
        {"stops": [[1]]},
        {"onset": {"host_ns": "soon"}},
    ],
)
def test_a_log_that_makes_no_sense_counts_as_damage(tmp_path, fields):
    writer = RecordingWriter(tmp_path / "k.ktrace", packs=False)
    writer._append(Chunk.LAUNCH_LOG, chunk_of(LaunchLog().as_fields() | fields))
    writer.close()
    trace = kerntrace.load(writer.path)
    assert (trace.left_out, trace.lost_is_exact) == (0, False)


def as_if_sampled(name):
    recording = read_recording(DATA / name)
    (source,) = recording.sources.values()
    kernels = range(1, 1 + sum(len(each.kernels) for each in recording.modules))
    counts = {Stratum(source.pid, each, 1): LaunchCount(0, 0, 1) for each in kernels}
    recording.launch_logs = [LaunchLog(Onset(0, "", 2.0), counts)]
    return survey_recording(recording)


@pytest.mark.parametrize("words", [segments.SEGMENT_WORDS, 1])
def test_a_real_recordings_sums_by_launch_are_those_of_its_tables(monkeypatch, words):
    monkeypatch.setattr(segments, "SEGMENT_WORDS", words)
    survey, trace = as_if_sampled("smooth.v2.ktrace"), kerntrace.load(DATA / "smooth.v2.ktrace")
    assert np.array_equal(survey.scan.cells, trace._survey.scan.cells)
    cells, grid_ids = survey.scan.launch_cells, survey.launches["grid_id"].tolist()
    slices = pa.concat_tables(
        each.select(["launch", "duration_ns"]) for each in (trace.ranges, trace.waits)
    )
    for table, own in {True: trace.warps, False: slices}.items():
        expected, found = Counter(), Counter()
        for launch, ns in zip(
            *(own[each].to_pylist() for each in ("launch", "duration_ns")), strict=True
        ):
            expected[grid_ids[launch]] += ns
        for cell in cells[(cells["site"] == tally.WARPS) == table]:
            found[int(cell["grid_id"]) & 0xFFFFFFFF] += int(cell["total_ns"])
        assert found == expected


def test_the_index_keeps_the_sums_by_launch(analyse, tmp_path):
    survey = analyse(every(5, 20)).survey
    append_index(tmp_path / "k.ktrace", encode_index(survey.scan, survey.recording))
    scan = read_index(read_recording(tmp_path / "k.ktrace"), survey.catalog)
    assert len(scan.launch_cells) == 8
    assert np.array_equal(scan.launch_cells, survey.scan.launch_cells)


KERNELS = {
    "steady": lambda rng, at: (0.3 + rng.gauss(0, 0.01), 1),
    "drifting": lambda rng, at: (0.2 + 0.2 * at + rng.gauss(0, 0.01), 1 + at),
    "changing at once": lambda rng, at: (0.2 + 0.3 * (at > 0.37) + rng.gauss(0, 0.01), 1),
    "two kinds of launch": lambda rng, at: rng.choice([(0.1, 1), (0.4, 1.8)]),
    "skewed": lambda rng, at: (0.1 + 0.03 * rng.expovariate(1), 1 + rng.random()),
}


@pytest.mark.parametrize("picks", [5, 12, 60])
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_truth_is_within_the_margin_nine_times_in_ten(kernel, picks):
    rng, count, tries = random.Random(1), 1000, 300
    shares, wholes = np.array([KERNELS[kernel](rng, at / count) for at in range(count)]).T
    parts, hits, margins = shares * wholes, 0, []
    for _ in range(tries):
        # One from each stretch of the run, and the stretches grow longer.
        edges = (count * np.linspace(0, 1, picks + 1) ** 1.5).astype(int)
        at = np.array([rng.randrange(*edges[each : each + 2]) for each in range(picks)])
        weights = np.diff([0, *(at[1:] + at[:-1] + 1) / 2, count]) - 1
        known = parts[at].sum(), wholes[at].sum()
        ratio, margin = weighted_ratio(known, parts[at], wholes[at], weights, np.zeros(picks, int))
        hits += abs(ratio - parts.sum() / wholes.sum()) <= margin
        margins.append(margin)
    assert hits >= 0.9 * tries
    if kernel == "steady":  # a margin that is merely wide would pass too
        assert np.median(margins) < 0.1 / picks**0.5


def test_a_launch_whose_row_was_let_go_is_not_matched_to_a_later_replay(tmp_path):
    rings = Rings()
    rings.warp(1000).exit(9000)
    rings.act(ActivityKind.KERNEL, "k", 10**9, 10**9 + 9000, amount=1)
    rings.save(tmp_path / "k.ktrace")
    recording = read_recording(tmp_path / "k.ktrace")
    recording.cut = Cut(activities=1, activity_until_ns=10**6)
    survey = survey_recording(recording)
    assert survey.launches["activity"].tolist() == [-1]
    assert survey.activity["start_ns"].tolist() == [10**9]


def diff(tmp_path, before, after, status, **options):
    for name, launches in {"a": before, "b": after}.items():
        sampled_rings(launches, **options).save(tmp_path / f"{name}.ktrace")
    words = "diff", "a.ktrace", "b.ktrace", "--fail-above=5"
    return " ".join(cli_in_process(*words, cwd=tmp_path, status=status).stdout.split())


def test_diff_does_not_take_the_probes_cost_for_a_change(tmp_path):
    text = diff(tmp_path, every(10, 100), [Made(WHOLE)] * 100, 3, slowdown=0.3)
    assert (text.count("sampled unlike"), "slower" in text) == (2, False)
    text = diff(tmp_path, every(10, 100), [Made(WHOLE)] * 80 + every(4, 20), 0, slowdown=0.3)
    assert (text.count("+0.0%"), "slower" in text) == (3, False)
    text = diff(tmp_path, every(10, 100), every(4, 20, ns=160_000), 1, slowdown=0.3)
    assert "Over 5%: k, launch, by 24.6%" in text


def test_diff_weights_a_wait_by_what_its_picks_stand_for(tmp_path):
    late = every(60, 900, wait_ns=96_000)
    early = [Made(WHOLE, 3200)] * 60, every(10, 60, wait_ns=3200)
    text = diff(tmp_path, early[1] + late, early[0] + late, 0)
    (percent,) = re.findall(r"barrier wait .*? (\S+)% ±\S+ within noise", text)
    assert abs(float(percent)) < 4


def test_diff_does_not_call_a_kernel_gone_that_was_left_out(tmp_path):
    def two_kernels(fate):
        rings = sampled_rings([Made(fate)] * 4)
        rings.modules = [*rings.modules, ModuleInfo(2, [KernelInfo("other", 1, 1, [])], [])]
        for at in range(3):
            rings.warp(10**8 + at * 10**6, kernel=2, grid=99 + at).exit(10**8 + at * 10**6 + 640)
        return rings

    for fate in (WHOLE, EXCLUDED):
        two_kernels(fate).save(tmp_path / fate)
    text = cli_in_process("diff", WHOLE, EXCLUDED, "--fail-above=5", cwd=tmp_path, status=3).stdout
    assert ("may be lost" in text, "gone" in text) == (True, False)


def test_builds_that_cupti_cannot_tell_apart_do_not_take_each_others_launches(tmp_path):
    short, long = sampled_rings(every(10, 100)), every(10, 100, ns=1_280_000)
    both = sampled_rings(long, start_ns=PERIOD_NS * 3 // 2, kernel=2, into=short)
    both.save(tmp_path / "k.ktrace")
    figures = Analysis(survey_recording(read_recording(tmp_path / "k.ktrace"))).figures
    found = [(k.launches, k.mean_launch_ns, k.slowdown) for k in map(figures.of, (1, 2))]
    assert found == [(100, pytest.approx(ns, abs=64), None) for ns in (128_000, 1_280_000)]


@pytest.mark.parametrize(
    ("others", "is_found"),
    [
        (every(10, 50), True),
        ([Made(PASSED_OVER, blocks=99)], False),
        ([Made(EXCLUDED)], False),
        (every(10, 50, blocks=16, stride=4), False),
    ],
)
def test_no_finding_speaks_for_launches_that_nothing_stands_for(analyse, others, is_found):
    findings = as_json(analyse([Made(WHOLE)] * 2 + others))["findings"]
    assert [each["cause"] for each in findings] == ["too few SMs"] * is_found


@pytest.mark.parametrize(("blocks", "is_known"), [(1, False), (16, True)])
def test_small_whole_launches_do_not_give_the_tail_of_thinned_ones(analyse, blocks, is_known):
    analysis = analyse([Made(WHOLE, blocks=blocks), *every(10, 50, blocks=16, stride=4)])
    assert analysis.details(analysis.figures.of(1)).tail.is_partial != is_known


def test_a_whole_recording_merged_with_a_sampled_one_gets_no_false_note(tmp_path):
    paths = [tmp_path / "a.ktrace", tmp_path / "b.ktrace"]
    sampled_rings(every(5, 20)).save(paths[0])
    (whole := sampled_rings([Made(WHOLE)] * 3)).launch_logs = []
    whole.save(paths[1], command=["whole"])
    notes = as_json(Analysis(survey_recording(read_recordings(paths))))["notes"]
    assert [each.split()[1] for each in notes] == ["recordings", "sampled"]


def test_picks_of_many_kernels_are_found_in_a_long_timeline(tmp_path):
    path = write_sampled_run(tmp_path / "r.ktrace", 200 * BATCH_ROWS, 200, ranges=1, sms=1)
    analysis = Analysis(survey_recording(read_recording(path)))
    coverage, launches = analysis.figures.coverage, 100 * BATCH_ROWS
    assert (coverage.left_out.total, coverage.unseen_kernels()) == (launches - 200, [])
    assert coverage.is_whole.tolist() == [True] * 200
    kernels = list(map(analysis.figures.of, analysis.ranked))
    assert (len(kernels), sum(each.launches for each in kernels)) == (100, launches)
    for kernel in kernels:
        picks = coverage.left_out.representatives(kernel.id)
        assert len(picks.launches) == kernel.recorded_launches
        assert picks.stands_for.sum() == kernel.launches - kernel.recorded_launches
