"""`diff`, `plot`, tables, `doctor`, progress and help."""

import csv
import json
import os
import pty
import random
import re
import subprocess
import sys
from xml.etree import ElementTree

import duckdb
import pyarrow.compute as pc
import pytest
from matplotlib import image
from pyarrow import parquet

import kerntrace
from kerntrace.analysis.comparison import compare
from kerntrace.cli import main
from kerntrace.recording.format import KernelInfo, ModuleInfo
from kerntrace.recording.sites import Kind, Site
from tests.support.commands import DATA, ROOT, cli, cli_in_process, python, write
from tests.support.manual import samples
from tests.support.reading import coverage_of
from tests.support.rows import count
from tests.support.synthetic import Rings, random_rings

HOSTILE = ['=cmd|" /c calc"!A0', "<script>$x^$</script>", "_hidden"]


def launches(path, ns, seed=0, count=12, extra=None):
    """Range `a` takes about `ns` of each launch's 200 µs, with 2% of noise between launches."""
    rings, rng = Rings(), random.Random(seed)
    for grid in range(count):
        at, length = 10**6 * grid, int(ns * rng.gauss(1, 0.02))
        for slot in (0, 4):
            warp = rings.warp(at, slot=slot, block=(slot, 0, 0), grid=grid + 1).begin("a", at)
            warp.end("a", at + length).begin("b", at + length).end("b", at + length + ns // 100)
            if extra:
                warp.begin(extra, at + 190_000).end(extra, at + 191_000)
            warp.exit(at + 200_000)
    rings.save(path)
    return path


def hostile(path):
    sites = [Site(kind, name, "-k.cu", 1) for name in HOSTILE for kind in (Kind.BEGIN, Kind.END)]
    rings = Rings(modules=[ModuleInfo(1, [KernelInfo("@k$a$", 1, 1, [])], sites)])
    warp = rings.warp(0)
    for number, name in enumerate(HOSTILE):
        warp.begin(name, 1000 * number).end(name, 1000 * number + 500)
    warp.exit(5000)
    rings.save(path)
    return path


def test_diff_shows_changes_with_their_noise_and_fails_above_a_limit(tmp_path):
    both = launches(tmp_path / "a", 100_000), launches(tmp_path / "b", 110_000, 1, extra="c")
    text = cli_in_process("diff", *both, "--fail-above=15", cwd=tmp_path).stdout
    assert re.search(r"launch +200 µs +200 µs +[+-]0\.0% +±0\.0% +within noise", text)
    change, noise = map(float, re.search(r" a .* \+([\d.]+)% +±([\d.]+)% +slower", text).groups())
    assert abs(change - 10) < noise < 3
    assert re.search(r" c +(9\d\d ns|1(\.0\d)? µs) +new", text)
    failed = cli_in_process("diff", *both, "--fail-above=5", cwd=tmp_path, status=1).stdout
    assert re.findall(r"Over 5%: k, (\w+)", failed) == ["a"]  # b is too small to be judged
    cli_in_process("diff", *both, "--fail-above=5", "--launches-only", cwd=tmp_path)
    assert "faster" in cli_in_process("diff", *both[::-1], "--fail-above=0", cwd=tmp_path).stdout


def test_noise_alone_is_seldom_called_a_change(tmp_path):
    every = [
        coverage_of(launches(tmp_path / f"{seed}", 100_000, seed, count=5)) for seed in range(80)
    ]
    changes = (
        change for pair in zip(every[::2], every[1::2], strict=True) for change in compare(*pair)
    )
    verdicts = [change.verdict for change in changes if change.key.name == "a"]
    assert 36 <= verdicts.count("within noise") <= len(verdicts) == 40


def test_a_cold_first_launch_does_not_hide_a_change(tmp_path):
    both = DATA / "before.v2.ktrace", DATA / "after.v2.ktrace"
    cold, *warm = kerntrace.load(both[0]).launches["duration_ns"].to_pylist()
    assert cold > 1.5 * max(warm)
    change = compare(*map(coverage_of, both))[0]
    assert (change.key.name, change.verdict) == ("launch", "faster")
    assert change.before.means.tolist() == warm


def test_diff_says_when_it_cannot_know_the_noise(tmp_path):
    both = (launches(tmp_path / f"{ns}", ns, count=1) for ns in (100_000, 110_000))
    text = cli_in_process("diff", *both, cwd=tmp_path).stdout
    assert re.search(r"launch .* noise unknown.*only that between SMs", text, re.DOTALL)


def test_diff_refuses_recordings_with_nothing_in_common(tmp_path):
    both = DATA / "steps.v1.ktrace", DATA / "flood.v1.ktrace"
    assert "no kernel in common" in cli_in_process("diff", *both, cwd=tmp_path, status=1).stderr


def test_the_storys_figures_are_its_recordings(tmp_path):
    before, after = DATA / "before.v2.ktrace", DATA / "after.v2.ktrace"
    outputs = (
        cli_in_process("export", before, "-o", "t.pftrace", cwd=tmp_path).stderr,
        cli_in_process("diff", before, after, cwd=tmp_path).stdout,
    )
    for shown, output in zip(samples("docs/stall.md", "text"), outputs, strict=True):
        assert " ".join(shown.split()) in " ".join(output.split())


def test_a_plot_has_its_ranges_in_their_colours(tmp_path):
    errors = cli_in_process("plot", DATA / "pipeline.v1.ktrace", "-o", "p.png", cwd=tmp_path).stderr
    assert "launch 0 (hopper_gemm), block 15, the slowest" in errors
    pixels = (image.imread(tmp_path / "p.png")[..., :3] * 255).round()
    multiply, store = (
        (pixels == colour).all(2).sum() for colour in ((68, 119, 170), (68, 170, 153))
    )
    (kernel,) = json.loads(
        cli_in_process("summary", DATA / "pipeline.v1.ktrace", "--json", cwd=tmp_path).stdout
    )["kernels"]
    assert multiply / store == pytest.approx(
        kernel["rows"][0]["share"] / kernel["rows"][1]["share"], rel=0.15
    )


@pytest.mark.parametrize(
    ("recording", "texts"),
    [
        (hostile, HOSTILE),
        (lambda _: DATA / "flood.v1.ktrace", ["lost records"]),
        (lambda _: DATA / "deadlock.v2.ktrace", ["Block 7, the slowest", "hatched", "at least"]),
    ],
    ids=["names", "loss", "hang"],
)
def test_a_plot_shows_names_as_text_and_what_is_missing(tmp_path, recording, texts):
    cli_in_process("plot", recording(tmp_path / "r"), "-o", "p.svg", cwd=tmp_path)
    shown = " ".join(ElementTree.parse(tmp_path / "p.svg").getroot().itertext())
    assert [text for text in texts if text not in shown] == []


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["plot", "-o", "p.jpg"], 1, "ends in .png or .svg"),
        (["plot", "-o", "p.png", "--launch=5"], 1, "launches 0 to 0"),
        (["plot", "-o", "p.png", "--block=99"], 1, "from 0 to 15"),
        (["plot", "-o", "p.png", "--block=a"], 1, "like 7 or 3,1"),
        (["export", "-o", "p.xlsx"], 2, ".pftrace, .parquet or .csv"),
        (["export", "-o", "p.pftrace", "--table=warps"], 2, "--table is for"),
        (["export", "-o", "p.csv", "--table=activity", "--sms=1"], 2, "written whole"),
        (["export", "-o", "p.csv", "--kernel=none"], 1, "no warp fits"),
    ],
)
def test_bad_input(tmp_path, arguments, status, message):
    errors = cli_in_process(
        *arguments, DATA / "pipeline.v1.ktrace", cwd=tmp_path, status=status
    ).stderr
    assert (message in errors, os.listdir(tmp_path)) == (True, [])


@pytest.mark.parametrize("command", ["summary", "plot", "open", "diff r", "export"])
@pytest.mark.parametrize(
    "content", [b"hello", b"KTRACE\r\n\x63" + bytes(7)], ids=["other", "newer"]
)
def test_what_is_no_recording_gets_one_line(tmp_path, command, content):
    (tmp_path / "r").write_bytes(content)
    assert re.fullmatch(
        "Error: r .*\n", cli_in_process(*command.split(), "r", cwd=tmp_path, status=1).stderr
    )


def test_a_plot_without_matplotlib_names_the_extra(tmp_path):
    code = "import sys; sys.modules['matplotlib'] = None; from kerntrace.cli import main; main()"
    done = python(
        "-c", code, "plot", DATA / "steps.v1.ktrace", "-o", "p.png", cwd=tmp_path, status=1
    )
    assert "with the extra plot" in done.stderr


@pytest.mark.parametrize("name", ["variety.v1", "deadlock.v2", "pipeline.v1"])
def test_parquet_has_every_slice_and_the_documented_columns(tmp_path, name):
    cli_in_process("export", DATA / f"{name}.ktrace", "-o", "t.parquet", cwd=tmp_path)
    table, trace = (
        parquet.read_table(tmp_path / "t.parquet"),
        kerntrace.load(DATA / f"{name}.ktrace"),
    )
    tables = trace.ranges, trace.waits, trace.async_ranges, trace.marks, trace.counters
    for kind, own in zip(("range", "wait", "async", "mark", "counter"), tables, strict=True):
        found = table.filter(pc.field("kind") == kind)
        start = "start_ns" if "start_ns" in own.column_names else "time_ns"
        assert count(found, "name", "start_ns", "warp_id") == count(own, "name", start, "warp_id")
    manual = (ROOT / "docs" / "analysis.md").read_text().partition("| column |")[2].split("\n\n")[0]
    documented = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", manual, re.MULTILINE)))
    assert sorted(table.column_names) == sorted(documented)
    assert json.loads(table.schema.metadata[b"kerntrace"])["notes"] == trace.notes


@pytest.mark.parametrize("table", ["slices", "warps", "launches", "flows", "activity", "losses"])
def test_each_table_as_csv_even_if_empty(tmp_path, table):
    Rings().save(tmp_path / "empty")
    lengths = []
    for recording in ("empty", DATA / "variety.v1.ktrace"):
        cli_in_process("export", recording, "--table", table, "-o", "t.csv", cwd=tmp_path)
        header, *found = csv.reader((tmp_path / "t.csv").read_text().splitlines())
        assert {"host", "rank", "pid", "device"} <= set(header)
        lengths.append(len(found))
    trace = kerntrace.load(DATA / "variety.v1.ktrace")
    assert lengths[0] == 0
    assert lengths[1] == len(getattr(trace, table)) if table != "slices" else lengths[1] > 0


def test_a_table_can_be_cut_down(tmp_path):
    options = "--table=warps", "--sms=0-1", "--launches=2"
    cli_in_process("export", DATA / "steps.v1.ktrace", *options, "-o", "t.parquet", cwd=tmp_path)
    assert set(count(parquet.read_table(tmp_path / "t.parquet"), "sm", "launch")) == {
        (0, 2),
        (1, 2),
    }


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    cli_in_process("export", hostile(tmp_path / "r"), "-o", "t.csv", cwd=tmp_path)
    found = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert [row["name"] for row in found] == ["'" + HOSTILE[0], *HOSTILE[1:]]
    assert (found[0]["kernel"], found[0]["file"]) == ("'@k$a$", "'-k.cu")


def test_the_manuals_duckdb_query_finds_the_slow_rank(tmp_path, monkeypatch):
    for rank, ns in enumerate((50_000, 90_000, 60_000)):
        monkeypatch.setattr(Rings, "rank", rank)
        cli_in_process(
            "export", launches(tmp_path / "r", ns), "-o", f"{rank}.parquet", cwd=tmp_path
        )
    monkeypatch.chdir(tmp_path)
    (query,) = (each for each in samples("docs/analysis.md", "sql") if "-- DuckDB" in each)
    assert [row[:3] for row in duckdb.sql(query).fetchall()] == [(n, "k", 48) for n in (1, 2, 0)]


def test_doctor_names_a_fix_for_each_fault(tmp_path):
    broken = {
        "CUDA_VISIBLE_DEVICES": "",
        "KERNTRACE_NVDISASM": "/bin/false",
        "CUDA_INJECTION64_PATH": "x.so",
    }
    text = cli("doctor", cwd=tmp_path, status=1, env=os.environ | broken).stdout
    faults = re.findall(r"^(FAULT|warning) +(\S+).*\n +Fix: \S", text, re.MULTILINE)
    assert faults == [("FAULT", "driver"), ("warning", "nvdisasm"), ("warning", "CUPTI")]
    assert re.findall(r"^ok +(\S+)", text, re.MULTILINE)[:3] == ["NVRTC", "ptxas", "CuPy"]


def test_a_long_export_shows_progress_only_on_a_terminal(tmp_path):
    random_rings(3).save(tmp_path / "r.ktrace")
    code = """
        from kerntrace.reports import terminal
        from kerntrace.cli import main
        terminal._PATIENCE_SECONDS = 0
        main(["export", "r.ktrace"])"""
    script = write(tmp_path / "s.py", code)
    assert "Decoding" not in python(script, cwd=tmp_path).stderr
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(
        [sys.executable, script], cwd=tmp_path, stderr=theirs, check=True, env=environment
    )
    assert re.search(rb"Decoding.*Writing.*Wrote", os.read(ours, 1 << 16), re.DOTALL)


@pytest.mark.parametrize("command", ["", *main.commands])
def test_every_help_has_an_example_and_loads_nothing_heavy(tmp_path, command):
    done = python("-X", "importtime", "-m", "kerntrace", *command.split(), "--help", cwd=tmp_path)
    assert re.search(rf"Examples?: kerntrace {command}", done.stdout)
    assert not re.search(
        r"\| +(numpy|pyarrow|rich|cupy|cuda\.bindings|perfetto)$", done.stderr, re.M
    )
