"""`kerntrace summary`, against SQL over the exported trace in the real trace processor."""

import json
import re

import pytest

import kerntrace
from kerntrace.common.files import PACKAGE_DIR
from kerntrace.recording.format import KernelInfo, ModuleInfo
from kerntrace.recording.sites import RESUME, CodePlace, Kind, Site
from kerntrace.ring_layout import FIRST_SITE
from tests.support.commands import DATA, cli_in_process
from tests.support.manual import samples
from tests.support.synthetic import ALL, Rings, one_mark, random_rings
from tests.support.trace_processor import open_trace

# Each slice in a warp, with that warp's kernel and role. Some lie on a slot's overlapping track.
SCHEMA = """
create perfetto table place as
  select s.*, cast(substr(p.name, 4) as int) as sm, replace(t.name, ', overlapping', '') as slot
  from slice s join track t on s.track_id = t.id join track p on t.parent_id = p.id
  where p.name glob 'SM *';
create perfetto table warp as
  select id, sm, slot, ts, dur, category as kernel, str_split(name, ' ', 1) as block,
    ifnull(rtrim(str_split(name, '(', 1), ')'), '') as role,
    extract_arg(arg_set_id, 'debug.grid id') as grid
  from place where name glob 'block * warp *';
create perfetto table inner_time as select parent_id as id, sum(dur) as ns from slice group by 1;
create perfetto table inside as
  select w.kernel, w.role, p.name, p.sm, p.ts, p.dur, p.dur - ifnull(inner_time.ns, 0) as self
  from warp w join place p on p.sm = w.sm and p.slot = w.slot and p.ts between w.ts and w.ts + w.dur
  left join inner_time on inner_time.id = p.id where p.name not glob 'block * warp *';
"""
FIGURES = """
with ranked as (
  select *, row_number() over (order by dur) as at, count(*) over () as n from inside
  where kernel = '{kernel}' and role = '{role}' and name glob '{name}')
select count(*) as a, sum(dur) as b, sum(self) as c, min(iif(at >= 0.5 * n, dur, null)) as d,
  min(iif(at >= 0.99 * n, dur, null)) as e,
  1.0 * sum(dur) / (select sum(dur) from warp where kernel = '{kernel}' and role = '{role}') as f
from ranked"""
BLOCKS = """select max(ts + dur) - min(ts) as ns from warp where kernel = '{kernel}'
group by grid, block order by ns"""
TAIL = """
with launch as (select grid, min(ts) as start, max(ts + dur) as stop from warp
                where kernel = '{kernel}' group by grid),
idle as (select grid, stop - max(ts + dur) as ns, stop - start as whole
         from warp join launch using (grid) group by grid, sm)
select (select avg(ns) from (select max(ns) as ns from idle group by grid)) as a,
  1.0 * sum(ns) / sum(whole) as b, (select avg(stop - start) from launch) as c from idle"""
ON_STREAMS = """select avg(dur) as ns from slice s join track t on s.track_id = t.id
where t.name glob 'Stream *' and s.name = '{kernel}'"""
OVERLAP = """
with chosen as (select sm, ts, dur, name = '{0}' as a, name = '{1}' as b from place),
edges as (select sm, ts, a, b from chosen union all select sm, ts + dur, -a, -b from chosen),
moments as (select sm, ts, sum(a) as a, sum(b) as b from edges group by sm, ts),
open as (select sum(a) over w > 0 as a, sum(b) over w > 0 as b, lead(ts) over w - ts as ns
         from moments window w as (partition by sm order by ts))
select sum(a * ns) as x, sum(b * ns) as y, sum(a * b * ns) as z from open"""


def summary(recording, tmp_path, *options):
    return json.loads(cli_in_process("summary", recording, "--json", *options, cwd=tmp_path).stdout)


@pytest.mark.parametrize(
    ("recording", "pair"),
    [
        (DATA / "pipeline.v1.ktrace", ("load", "multiply")),
        (DATA / "reduction.v1.ktrace", ()),
        (DATA / "markers.v1.ktrace", ()),
        (DATA / "waits.v2.ktrace", ()),
        (DATA / "smooth.v2.ktrace", None),
        (PACKAGE_DIR / "demo" / "attention.ktrace", ("wait", "store")),
    ],
    ids=lambda each: getattr(each, "stem", ""),
)
def test_the_figures_are_those_that_sql_gives(tmp_path, recording, pair):
    found = summary(recording, tmp_path, *(["--overlap", *pair] if pair else []))
    cli_in_process("export", recording, "-o", "t.pftrace", cwd=tmp_path)
    with open_trace(tmp_path / "t.pftrace") as processor:
        processor.rows(SCHEMA + "select 1")
        for kernel in found["kernels"]:
            name = kernel["name"]
            ranges = [(row, row["name"]) for row in kernel["rows"] if row["kind"] == "range"]
            waits = [(row, f"{row['kind']} wait ({row['name']})") for row in kernel["waits"]]
            assert ranges or waits or name in ("payloads", "fill")
            for row, pattern in ranges + waits:
                (sql,) = processor.rows(FIGURES.format(kernel=name, role=row["role"], name=pattern))
                self_ns = row["total_ns"] if row["self_ns"] is None else row["self_ns"]
                ours = row["count"], row["total_ns"], self_ns, row["p50_ns"], row["p99_ns"]
                assert (*ours, pytest.approx(row["share"])) == sql
            if pair is None:  # a graph's replays share a grid id
                continue
            blocks = [ns for (ns,) in processor.rows(BLOCKS.format(kernel=name))]
            assert [each["duration_ns"] for each in kernel["slowest_blocks"]] == blocks[::-1][:3]
            assert kernel["median_block_ns"] == blocks[(len(blocks) - 1) // 2]
            ours = kernel["tail"]["mean_ns"], kernel["tail"]["idle_share"], kernel["mean_launch_ns"]
            ((*tail, span_ns),) = processor.rows(TAIL.format(kernel=name))
            if kernel["tail"]["is_partial"]:  # then a launch's length is CUPTI's
                ((span_ns,),) = processor.rows(ON_STREAMS.format(kernel=name))
            assert (*tail, span_ns) == pytest.approx(ours)
            if pair:
                (overlap,) = kernel["overlaps"]
                ours = overlap["first_ns"], overlap["second_ns"], overlap["both_ns"]
                assert processor.rows(OVERLAP.format(*pair)) == [ours]
                assert 0 < overlap["both_ns"] < overlap["first_ns"]


def test_self_time_leaves_out_only_what_nests_directly(tmp_path):
    rings = Rings(auto=True)
    warp = rings.warp(0).begin("a", 0).begin("b", 3200).wait("barrier", 6400, 9600).end("b", 16_000)
    warp.begin("c", 19_200).end("a", 32_000).end("c", 64_000).exit(64_000)
    rings.save(tmp_path / "r")
    found = {row["name"]: row["self_ns"] for row in summary("r", tmp_path)["kernels"][0]["rows"]}
    assert found == pytest.approx({"a": 32_000, "b": 9600, "c": 44_800}, abs=40)


def test_kinds_of_wait_on_one_line_stay_apart(tmp_path):
    rings = Rings(auto=True)
    warp = rings.warp(0).wait("mbarrier", 0, 4800).wait("async copy", 6400).wait("barrier", 9600)
    warp.mark("a", 12_800).exit(16_000)
    rings.save(tmp_path / "r.ktrace")
    text = cli_in_process("export", "r.ktrace", cwd=tmp_path).stderr
    assert re.findall(r"(k.cu:\d+) +([a-z, ]+?) +(\d) .* (\d+)\.\d%", text) == [
        ("k.cu:61", "mbarrier", "1", "30"),
        ("k.cu:60", "barrier", "1", "20"),
        ("k.cu:60", "async copy", "1", "20"),
    ]
    assert re.search(r"the rest +30\.0%", text)


@pytest.mark.parametrize("name", ["pipeline.v1", "smooth.v2", "before.v2", "reduction.v1"])
def test_a_roles_rows_add_up_to_its_warp_time(tmp_path, name):
    kernel = summary(DATA / f"{name}.ktrace", tmp_path)["kernels"][0]
    assert kernel["rest"]
    for rest in kernel["rest"]:
        rows = [row for row in kernel["rows"] + kernel["waits"] if row["role"] == rest["role"]]
        assert sum(row["self_share"] or 0 for row in rows) + rest["share"] == pytest.approx(1)


def test_ranges_that_partly_overlap_have_no_rest(tmp_path):
    rings = Rings()
    rings.warp(0).begin("a", 0).begin("b", 320).end("a", 640).end("b", 960).exit(3200)
    rings.save(tmp_path / "r")
    (kernel,) = summary("r", tmp_path)["kernels"]
    assert (kernel["rest"], [row["count"] for row in kernel["rows"]]) == ([], [1, 1])
    assert kernel["notes"] == ["the rows do not add up, as others partly overlap 1 slice"]
    assert "2 ranges" in repr(kerntrace.load(tmp_path / "r"))


def test_a_line_counts_its_stalls_for_every_load(tmp_path):
    loads = (CodePlace("k.cu", line, 16 * line) for line in (3, 4))
    sites = [Site(Kind.WAIT, "load", "k.cu", 9, offset=160, load=load) for load in loads]
    rings = Rings(modules=[ModuleInfo(1, [KernelInfo("k", 10, 10, [])], [*sites, RESUME])])
    warp = rings.warp(0)
    for site, ns in enumerate((0, 3200, 8000), FIRST_SITE):
        warp.raw(site, ns, ALL, [], False)
    warp.exit(16_000)
    rings.save(tmp_path / "r.ktrace")
    (row,) = summary("r.ktrace", tmp_path)["kernels"][0]["waits"]
    assert (row["name"], row["count"], row["total_ns"]) == ("k.cu:9", 2, 8000)


@pytest.mark.parametrize("seed", range(3))
def test_lossy_recordings_have_a_summary_too(tmp_path, seed):
    rings = random_rings(seed, auto=True)
    rings.save(tmp_path / "r", capacity=32, side_capacity=4)
    found = summary("r", tmp_path, "--overlap", "a", "b")
    assert found["kept"] + found["lost"] == rings.written
    assert found["kernels"][0]["is_partial"]


def test_it_fits_a_hundred_columns_with_no_colour(tmp_path):
    long = "wide " * 51
    sites = [Site(kind, long, "", 1) for kind in (Kind.BEGIN, Kind.END)]
    rings = Rings(modules=[ModuleInfo(1, [KernelInfo("k<" + "T," * 99, 1, 1, [])], sites)])
    rings.warp(0).begin(long, 10).end(long, 50).begin(long, 60)
    rings.save(tmp_path / "r")
    for recording in ("r", DATA / "pipeline.v1.ktrace", DATA / "deadlock.v2.ktrace"):
        text = cli_in_process("summary", recording, cwd=tmp_path).stdout
        assert 80 < max(map(len, text.splitlines())) <= 100
        assert "\x1b" not in text


def test_an_unknown_name_to_overlap_is_refused_with_the_known_ones(tmp_path):
    options = "--overlap", "load", "mma"
    errors = cli_in_process(
        "summary", DATA / "pipeline.v1.ktrace", *options, cwd=tmp_path, status=1
    ).stderr
    assert re.fullmatch(r"Error: no range is called 'mma'; .*'multiply'.*\n", errors)


def test_a_notebook_gets_the_summary_with_names_as_text(tmp_path):
    name = "<script>&"
    one_mark(name).save(tmp_path / "r")
    page = kerntrace.load(tmp_path / "r")._repr_html_()
    assert (page.count("&lt;script&gt;&amp;"), re.findall("<.*?>", page)) == (
        3,
        ["<pre>", "</pre>"],
    )


def test_the_manuals_perfetto_queries(tmp_path):
    queries = [each for each in samples("docs/analysis.md", "sql") if "-- Perfetto" in each]
    cli_in_process(
        "export", PACKAGE_DIR / "demo" / "attention.ktrace", "-o", "t.pftrace", cwd=tmp_path
    )
    (kernel,) = summary(PACKAGE_DIR / "demo" / "attention.ktrace", tmp_path)["kernels"]
    with open_trace(tmp_path / "t.pftrace") as processor:
        totals, warps, by_payload = map(processor.rows, queries)
    assert totals == [(row["name"], row["count"], row["total_ns"]) for row in kernel["rows"]]
    assert [row[0] for row in warps] == [kernel["name"]] * 10
    assert len(by_payload) > 1
