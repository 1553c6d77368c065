"""`kerntrace report`, with its page in a real browser."""

import json
import re
import shutil

import pytest

import kerntrace
from kerntrace.cli import embedding
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.sass.twin import make_twin
from kerntrace.compiler.table import describe_module
from kerntrace.config import Auto, ProbeConfig
from kerntrace.recording.format import ActivityKind, KernelInfo, ModuleInfo
from kerntrace.recording.module_table import ModuleTable
from kerntrace.recording.sites import RESUME, CodePlace, Kind, Site
from kerntrace.recording.snippets import Snippet, SnippetKeeper, SourceFile
from kerntrace.reports.page import contents, picture
from tests.support import browser
from tests.support.commands import DATA, ROOT, cli_in_process, write
from tests.support.cubins import small
from tests.support.rows import rows
from tests.support.synthetic import Rings

BEFORE, AFTER = DATA / "before.v2.ktrace", DATA / "after.v2.ktrace"
HOSTILE = "</script><!--<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def ui():
    with browser.serve_ui() as address:
        yield address


@pytest.fixture
def chromium(ui):
    if not browser.CHROMIUM:
        pytest.skip("needs Chromium")
    with browser.chromium(browser.rule_for(ui)) as started:
        yield started


def report(folder, *arguments):
    cli_in_process("report", *arguments, "-o", "page.html", cwd=folder)
    return folder / "page.html"


def data_of(page):
    text = re.search(r'id="data">(.*?)</script>', page.read_text())[1]
    return json.loads(text)["recordings"][0]


def open_kernel(page, label):
    page.get_by_role("link", name=label, exact=True).first.click()
    page.get_by_role("heading", name=label, exact=True).wait_for()


def cells(page, selector="main table:visible tbody tr"):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    return page.locator(selector).evaluate_all(script)


def save_waits(path, sites, files=(), name="k", code=()):
    """One warp, which waits at each site in turn: for 1 µs, for 2 µs, and so on."""
    module = ModuleInfo(1, [KernelInfo(name, 1, 1, [])], [*sites, RESUME], list(files), list(code))
    warp, now = (rings := Rings(step=32, modules=[module])).warp(0), 0
    for number, site in enumerate(sites, 1):
        warp.wait(site.name, now := now + 32, now := now + 1024 * number)
    warp.exit(now + 32)
    rings.save(path)
    return path


def save_kernels(path, count):
    """The later a kernel, the longer it takes."""
    sites = [Site(Kind.WAIT, "barrier", "k.cu", 1), RESUME]
    modules = [ModuleInfo(n + 1, [KernelInfo(f"k{n}", 1, 1, [])], sites) for n in range(count)]
    rings = Rings(modules=modules)
    for n in range(count):
        start = 100_000 * n
        warp = rings.warp(start, slot=n % 16, kernel=n + 1, grid=n + 1)
        warp.wait("barrier", start + 32, start + 64).exit(start + 96 + 64 * n)
    rings.save(path)
    return path


def test_it_leads_from_the_ranking_to_the_line(tmp_path, chromium):
    with browser.open_report(chromium, report(tmp_path, BEFORE, "--source", ROOT)) as page:
        (row,) = (each for each in cells(page) if each[0] == "normalise")
        assert row[2:] == ["32.2 µs", "8", "4.03 µs", "100%", "31% barrier, normalise.py:34"]
        open_kernel(page, "normalise")
        assert "Uneven warps" in page.locator(".findings:visible").inner_text()
        assert page.locator(".warps div").all_inner_texts() == [f"warp {n}" for n in range(8)]
        assert page.locator("rect.wait").count() == 16
        assert "may have changed since" in page.locator(".listing").inner_text()

        page.locator(".findings:visible button").click()
        ((cost, line, text),) = cells(page, "tr.chosen")
        assert (cost.split(), line) == (["15.4", "ms", "31.1%"], "34")
        assert text.startswith("__syncthreads();")
        assert 0 < page.locator("tr.chosen").bounding_box()["y"] < 800

        page.go_back()
        page.get_by_role("heading", name="GPU time").wait_for()


def test_the_picture_can_be_read_zoomed_and_followed(tmp_path, chromium):
    with browser.open_report(chromium, report(tmp_path, BEFORE)) as page:
        open_kernel(page, "normalise")
        (longest := page.locator("rect.wait").first).click()
        assert cells(page, "tr.chosen")[0][2].startswith("normalise.py:34")
        longest.hover()
        assert "barrier wait (normalise.py:34): 1." in page.locator(".readout").inner_text()
        width = longest.bounding_box()["width"]
        page.get_by_label("Zoom").fill("2")
        assert longest.bounding_box()["width"] == pytest.approx(4 * width, rel=0.02)


def test_every_recording_shows_what_its_summary_warns_of_and_fits_a_phone(tmp_path, chromium):
    def squeezed(text):
        return re.sub(r"[\s`]", "", text)

    cut_short = tmp_path / "cut short.ktrace"
    cut_short.write_bytes((DATA / "steps.v1.ktrace").read_bytes()[:-300_000])
    names = "deadlock.v2 ended_by_trap.v2 flood.v1 markers.v1 ranks_kill.v2 smooth.v2 variety.v3"
    for path in (cut_short, *(DATA / f"{name}.ktrace" for name in names.split())):
        said = cli_in_process("summary", path, cwd=tmp_path).stdout
        summary = json.loads(cli_in_process("summary", "--json", path, cwd=tmp_path).stdout)
        expected = [*said[said.index("\nKept ") :].splitlines(), *summary["gpu_time_notes"]]
        expected += (note for kernel in summary["kernels"] for note in kernel["notes"])
        with browser.open_report(chromium, report(tmp_path, path), width=360) as page:
            shown, builds = page.inner_text("body"), 0
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            for label in (row["label"] for row in summary["gpu_time"] if row["builds"]):
                open_kernel(page, label)
                shown += page.inner_text("body")
                builds += page.locator(".picture").count()
                assert page.evaluate("document.documentElement.scrollWidth") == 360
                page.go_back()
        assert [line for line in expected if squeezed(line) not in squeezed(shown)] == []
        assert builds == len(summary["kernels"]) > 0


def test_it_sorts_and_searches_all_kernels_and_says_which_have_no_picture(tmp_path, chromium):
    path = save_kernels(tmp_path / "many.ktrace", count := contents.MOST_PICTURES + 2)
    with browser.open_report(chromium, report(tmp_path, path)) as page:

        def names():
            return [row[0] for row in cells(page)]

        assert names() == [f"k{n}" for n in reversed(range(count))][:25]
        page.get_by_role("button", name=f"Show all {count}").click()
        for order in (-1, 1):
            page.get_by_role("button", name="Total").click()
            assert names() == [f"k{n}" for n in range(count)][::order]
        page.get_by_role("searchbox").fill("K1 barrier")
        assert names() == ["k1", *(f"k{n}" for n in range(10, 20))]
        assert f"Showing 11 of {count} rows" in page.inner_text("main")
        open_kernel(page, "k1")
        assert "No picture: only the first 50" in page.inner_text("main")
        page.get_by_text("All kernels").click()
        page.get_by_role("searchbox").wait_for()
        assert len(names()) == 11


def test_two_recordings_stand_side_by_side(tmp_path, chromium):
    with browser.open_report(chromium, report(tmp_path, BEFORE, AFTER)) as page:
        assert ["normalise", "32.2 µs", "25.6 µs", "-20.6%"] in [row[:4] for row in cells(page)]
        open_kernel(page, "normalise")
        left, right = (each.bounding_box() for each in page.locator(".picture").all())
        assert left["y"] == right["y"]
        assert left["x"] + left["width"] < right["x"]
        slow, quick = (each.bounding_box() for each in page.locator("svg > :first-child").all())
        assert quick["width"] < 0.8 * slow["width"]  # as they share a scale
    with browser.open_report(chromium, report(tmp_path, BEFORE, DATA / "waits.v2.ktrace")) as page:
        assert ["normalise", "32.2 µs", "", ""] in [row[:4] for row in cells(page)]
        assert "with different options" in page.inner_text("header")
        open_kernel(page, "imbalance")
        assert "no kernel of that name" in page.inner_text("main")


def test_names_and_source_stay_text(tmp_path, chromium):
    file = SourceFile(HOSTILE, [Snippet(1, [HOSTILE, "a\u202eb"])])
    path = save_waits(
        tmp_path / "<b>.ktrace", [Site(Kind.WAIT, HOSTILE, HOSTILE, 1)], [file], HOSTILE
    )
    with browser.open_report(chromium, report(tmp_path, path)) as page:
        page.locator("td a").click()
        page.locator(".listing").wait_for()
        assert [row[2].split("\n")[0] for row in cells(page, ".listing tr")] == [
            HOSTILE,
            r"a\u202eb",
        ]
        assert HOSTILE in page.inner_text(".legend")
        assert page.inner_text("h1") == "<b>.ktrace"
        assert (page.locator("img, b").count(), page.locator("script").count()) == (0, 2)


def test_lines_get_their_own_waits_and_those_that_they_lead_to(tmp_path, chromium):
    sites = [
        Site(Kind.WAIT, "barrier", "a/k.cu", 2),
        Site(Kind.WAIT, "load", "a/k.cu", 2, load=CodePlace("a/k.cu", 1, 16)),
        Site(Kind.WAIT, "mbarrier", "b/k.cu", 2),
        Site(Kind.WAIT, "atomic", "", 0, offset=0x1A0),
    ]
    files = [
        SourceFile("a/k.cu", [Snippet(1, ["x = *p;", "use(x);"]), Snippet(90, ["another kernel"])]),
        SourceFile("b/k.cu", why_none="it had changed since the kernel was built"),
    ]
    path = report(tmp_path, save_waits(tmp_path / "k.ktrace", sites, files))
    assert "another kernel" not in path.read_text()
    with browser.open_report(chromium, path) as page:
        open_kernel(page, "k")
        shown = [" ".join(" ".join(row).split()) for row in cells(page, ".listing tr")]
        text = page.inner_text("main")
    assert shown == [
        "1 x = *p; leads to the load wait at k.cu:2: 2.05 µs (19.7%), 1 time",
        "3.07 µs 29.5% 2 use(x); barrier: 1.02 µs (9.8%), 1 time load: 2.05 µs (19.7%), 1 time",
        "4.1 µs 39.4% offset 0x1a0 atomic: 4.1 µs (39.4%), 1 time",
        "3.07 µs 29.5% k.cu:2 mbarrier: 3.07 µs (29.5%), 1 time",
    ]
    assert "No source: it had changed since the kernel was built" in text
    assert "no line numbers here" in text


def test_a_kernel_with_no_lines_shows_its_machine_code(tmp_path, chromium, remembered_tools):
    twin = make_twin(small("KERNEL(k) { out[I] = in[I] * n; }"), "k", ProbeConfig(auto=Auto.WAITS))
    modules = ModuleTable(SnippetKeeper(1 << 20))
    modules.add(json.loads(json.dumps(describe_module(twin, Origin()))), None)
    ((module,), (_, site)) = modules.modules(), twin.sites
    recording = save_waits(tmp_path / "k.ktrace", [site], code=module.code)
    with browser.open_report(chromium, report(tmp_path, recording)) as page:
        open_kernel(page, "k")
        shown = {at: " ".join(text.split()) for _, at, text in cells(page, ".listing tr")}
    assert re.fullmatch(r"IMAD .* load: 1.02 µs .*", shown[hex(site.offset)])
    assert re.fullmatch(
        rf"LDG.* leads to the load wait at offset {site.offset:#x}: .*",
        shown[hex(site.load.offset)],
    )
    assert "" not in shown
    assert "LDG.E" in report(tmp_path, recording).read_text()
    assert "LDG.E" not in report(tmp_path, recording, "--no-source").read_text()


def test_a_hangs_lines_say_how_many_waits_had_not_ended(tmp_path, chromium):
    with browser.open_report(chromium, report(tmp_path, DATA / "deadlock.v2.ktrace")) as page:
        open_kernel(page, "pipeline")
        stuck = [text for _, _, text in cells(page, "tr.waits") if "had not ended" in text]
    assert [(text.split()[0], text.split("; ")[1]) for text in stuck] == [
        ("deadlock.py:48", "1 had not ended"),
        ("deadlock.py:60", "4 had not ended"),
    ]


def test_a_kernel_shows_the_host_ranges_in_which_it_was_launched(tmp_path, chromium):
    path = DATA / "steps.v1.ktrace"
    with browser.open_report(chromium, report(tmp_path, path)) as page:
        open_kernel(page, "normalise")
        shown = cells(page, "section:has-text('Where it was launched') tbody tr")
    assert any(ranges.startswith("step") for ranges, _, _ in shown)
    assert sum(int(launches) for _, _, launches in shown) == len(kerntrace.load(path).launches)


def test_a_kernels_operators_are_shown_and_searched_as_text(tmp_path, chromium):
    rings = Rings()
    rings.act(ActivityKind.OPERATOR, HOSTILE, 0, 100, track=1)
    for number, (at, name) in enumerate([(50, "gemm"), (500, "other")], 1):
        rings.act(ActivityKind.CALL, "launch", at, at, track=1, correlation=number)
        rings.act(ActivityKind.KERNEL, name, at + 1000, at + 1064, correlation=number)
    rings.save(tmp_path / "k.ktrace")
    with browser.open_report(chromium, report(tmp_path, "k.ktrace")) as page:
        page.get_by_role("searchbox").fill("onerror")
        assert [row[0] for row in cells(page)] == [f"gemm\nfrom {HOSTILE}"]
        open_kernel(page, "gemm")
        assert cells(page, "section:has-text('Where it was launched') tbody tr") == [
            [HOSTILE, "64 ns", "1"]
        ]


def test_a_real_models_names_have_room_and_its_lines_have_their_time(tmp_path, chromium):
    with browser.open_report(chromium, report(tmp_path, DATA / "operators.v3.ktrace")) as page:
        assert page.locator("td.name").first.bounding_box()["width"] > 500
        assert "Largest wait" not in page.inner_text("main")
        assert "All work takes 103 ms." in page.inner_text(".totals")
        (step,) = (row for row in cells(page) if row[0] == "llama.py:22")
        assert step[3:] == ["82", "multi_tensor_apply_kernel<TensorListMetadata, 1> #1"]


def test_it_says_why_a_closed_librarys_kernel_is_only_timed(tmp_path, chromium):
    with browser.open_report(chromium, report(tmp_path, DATA / "eager.v3.ktrace")) as page:
        label, _ = (row[0] for row in cells(page) if row[-1] == "(cuBLAS, only timed)")
        open_kernel(page, label)
        assert "It is cuBLAS's, and NVIDIA's licence" in page.inner_text("main")


def test_no_source_leaves_it_out(tmp_path):
    file = SourceFile("k.cu", [Snippet(1, ["trade secret"])])
    path = save_waits(tmp_path / "k.ktrace", [Site(Kind.WAIT, "barrier", "k.cu", 1)], [file])
    assert "trade secret" in report(tmp_path, path).read_text()
    page = report(tmp_path, path, "--no-source")
    assert "trade secret" not in page.read_text()
    assert "--no-source" in data_of(page)["kernels"][0]["listings"][0]["remark"]


def test_only_source_files_under_the_named_folder_are_read(tmp_path):
    outside = write(tmp_path / "outside.cu", "private")
    write(tmp_path / "src" / ".env", "private")
    write(tmp_path / "src" / "gpu" / "k.cu", "wanted")
    (tmp_path / "src" / "link.cu").symlink_to(outside)
    names = [str(outside), "../outside.cu", "link.cu", ".env", "nul\0.cu", "/elsewhere/gpu/k.cu"]
    sites = [Site(Kind.WAIT, f"kind {n}", name, 1) for n, name in enumerate(names)]
    path = save_waits(tmp_path / "k.ktrace", sites)
    assert data_of(report(tmp_path, path))["texts"] == []
    data = data_of(report(tmp_path, path, "--source", "src"))
    assert data["texts"] == ["wanted"]
    assert data["kernels"][0]["listings"][0]["remark"].startswith("Read from disk, as gpu/k.cu.")


@pytest.mark.parametrize(("name", "kept"), [("pipeline.v1", "start"), ("deadlock.v2", "end")])
def test_a_crowded_picture_is_whole_for_the_time_that_it_shows(tmp_path, monkeypatch, name, kept):
    (whole,) = (
        each["picture"] for each in data_of(report(tmp_path, DATA / f"{name}.ktrace"))["kernels"]
    )
    monkeypatch.setattr(picture, "MOST_BARS", 50)
    part = data_of(report(tmp_path, DATA / f"{name}.ktrace"))["kernels"][0]["picture"]
    inside = [bar for bar in whole["bars"] if bar[2] < part["end_ns"] and bar[3] > part["start_ns"]]
    assert part["bars"] == inside
    assert len(part["warps"]) < len(inside) <= 50 + len(part["warps"])
    assert part[f"{kept}_ns"] == whole[f"{kept}_ns"]
    assert f"Only the block's {kept} is drawn" in part["notes"][-1]


def test_lost_records_are_drawn(tmp_path):
    drawn = data_of(report(tmp_path, DATA / "flood.v1.ktrace"))["kernels"][0]["picture"]
    assert "loss" in {drawn["styles"][bar[1]]["kind"] for bar in drawn["bars"]}
    assert "Not all of this launch was recorded." in drawn["notes"]


def test_a_recording_with_no_warps_or_no_gpu_work(tmp_path, chromium):
    for kind, shown in ((ActivityKind.KERNEL, "library"), (ActivityKind.HOST_RANGE, "No kernel")):
        (rings := Rings()).act(kind, "library", 0, 1000)
        rings.save(tmp_path / "k.ktrace")
        with browser.open_report(chromium, report(tmp_path, "k.ktrace")) as page:
            assert shown in page.inner_text("main")
            if kind is ActivityKind.KERNEL:
                open_kernel(page, "library")
                assert "only timed from outside" in page.inner_text("main")


def test_the_trace_keeps_to_its_size_and_says_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "MOST_BYTES", 20_000)
    data = data_of(report(tmp_path, BEFORE))
    assert 0 < len(data["trace"]["base64"]) <= 20_000 * 4 / 3
    assert f"--launches 7 --sms {data['kernels'][0]['picture']['sm']} " in data["trace"]["notes"][0]
    monkeypatch.setattr(embedding, "MOST_BYTES", 100)
    trace = data_of(report(tmp_path, BEFORE))["trace"]
    assert (trace["base64"], "no trace fits" in trace["notes"][0]) == ("", True)


def test_it_opens_the_launch_in_perfetto(tmp_path, chromium, ui):
    first, length = rows(kerntrace.load(BEFORE).launches, "start_ns", "duration_ns")[-1]
    path = report(tmp_path, BEFORE, "--ui", ui)
    with browser.open_report(chromium, path) as page:
        page.context.add_init_script("localStorage.cookieAck = 'true'")
        open_kernel(page, "normalise")
        with page.expect_popup() as opening:
            page.get_by_role("button", name="Open launch 7 in Perfetto").click()
        perfetto = opening.value
        perfetto.get_by_role("button", name="Yes").click(timeout=90_000)  # as the page is a file
        perfetto.get_by_text(re.compile(r"slot \d")).first.wait_for(
            state="attached", timeout=90_000
        )
        browser.settle(perfetto)
        start, end, expanded = perfetto.evaluate(browser.VIEW)
    assert first - length / 10 < start <= first
    assert first + length <= end < first + 1.1 * length
    sm = data_of(path)["kernels"][0]["picture"]["sm"]
    assert [each for each in expanded if each.startswith("SM")] == [f"SM {sm}"]


def test_the_trace_can_be_saved_offline(tmp_path, chromium):
    cli_in_process("export", BEFORE, "--launches=7", "-o", "7.pftrace", cwd=tmp_path)
    with browser.open_report(chromium, report(tmp_path, BEFORE)) as page:
        with page.expect_download() as saving:
            page.get_by_role("button", name="Save the trace").click()
        assert saving.value.suggested_filename == "before.v2.pftrace"
        assert saving.value.path().read_bytes() == (tmp_path / "7.pftrace").read_bytes()


def test_the_page_goes_beside_the_recording_and_never_over_it(tmp_path):
    shutil.copy(DATA / "waits.v2.ktrace", tmp_path / "k.ktrace")
    assert "Wrote k.html" in cli_in_process("report", "k.ktrace", cwd=tmp_path).stderr
    shutil.copy(tmp_path / "k.ktrace", tmp_path / "k.html")
    assert "also the input" in cli_in_process("report", "k.html", cwd=tmp_path, status=1).stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([BEFORE, AFTER], 2, "with -o"),
        ([BEFORE, "-o", "x.ktrace"], 2, "ends in .html"),
        ([BEFORE, "-o", "x.html", "--source", ".", "--no-source"], 2, "either --source or"),
        ([BEFORE, "-o", "x.html", "--source", "nowhere"], 2, "does not exist"),
        ([BEFORE, "-o", "x.html", "--ui", "javascript:alert(1)"], 1, "not the address of a UI"),
        ([BEFORE, "-o", "nowhere/x.html"], 1, "create it first"),
        (["missing.ktrace"], 1, "missing.ktrace"),
        ([BEFORE, ROOT / "README.md", "-o", "x.html"], 1, "README.md"),
    ],
)
def test_bad_input(tmp_path, words, status, message):
    assert message in cli_in_process("report", *words, cwd=tmp_path, status=status).stderr
    assert not list(tmp_path.iterdir())
