"""Takes this folder's screenshots of Perfetto's UI and of reports, from real GPUs' recordings.

Run `make screenshots`. It needs Chromium on the PATH.
"""

import re
import tempfile
import urllib.parse
from pathlib import Path

import kerntrace
from kerntrace.common.files import PACKAGE_DIR
from tests.support import browser
from tests.support.commands import DATA, ROOT, cli
from tests.support.scene_checks import on_streams, spans, where

HERE = Path(__file__).parent
WIDTH, TOP = 1400, 112

# The UI draws the arrows of what is selected.
SELECT_SLICE = """async sql => {
    const {id} = (await app.trace.engine.query(sql)).firstRow({id: 0});
    app.trace.selection.selectSqlEvent("slice", id);
}"""
SELECT_TRACK = """name => {
    const {start, end} = app.trace.traceInfo;
    const track = app.trace.workspace.flatTracks.find(each => each.name == name);
    app.trace.selection.selectArea({start, end, trackUris: [track.uri]});
    app.trace.flows.setCategoryVisible("_all_", true);
}"""


def take(recording, name, *options, height, start=None, end=None, sm=None, select=None):
    """With no view given, it is the one that `kerntrace open` chooses."""
    with tempfile.TemporaryDirectory() as folder, browser.serve_ui() as ui:
        cli("export", recording, "-o", "x.pftrace", *options, cwd=folder)
        command = "open", "x.pftrace", "--ui", ui, "--port=0"
        with browser.kerntrace_serving(*command, cwd=folder) as (_, link, port):
            if sm is not None:
                link = re.sub(r"visStart=\d+&visEnd=\d+", f"visStart={start}&visEnd={end}", link)
                link = re.sub(r"SM%20%28.*?%29", urllib.parse.quote(f"SM {sm}"), link)
            with browser.open_page(ui, f"{link}&hideSidebar=true", port, WIDTH) as page:
                if select:
                    page.evaluate(*select)
                browser.settle(page)
                clip = {"x": 0, "y": TOP, "width": WIDTH, "height": height}
                page.screenshot(path=HERE / name, clip=clip)


def attention():
    recording = PACKAGE_DIR / "demo" / "attention.ktrace"
    start, end = spans(where(kerntrace.load(recording).warps, sm=0, slot=0))
    view = {"start": start[0] - 1500, "end": end[0] + 3000, "sm": 0}
    take(recording, "attention.png", **view, height=680)


def pipeline():
    trace = kerntrace.load(recording := DATA / "pipeline.v1.ktrace")
    (producer,) = where(trace.warps, sm=0, role="producer")["slot"].to_pylist()
    start = spans(where(trace.async_ranges, sm=0))[0]
    view = {"start": start[0] - 100, "end": start[10], "sm": 0}
    select = SELECT_TRACK, f"slot {producer}"
    take(recording, "pipeline.png", **view, height=884, select=select)


def tilelang():
    trace = kerntrace.load(recording := DATA / "tilelang.v3.ktrace")
    loads = where(trace.ranges, name="load")
    sm = min(loads["sm"].to_pylist())
    start = sorted(spans(where(loads, sm=sm))[0])
    take(recording, "tilelang.png", start=start[0] - 300, end=start[9], sm=sm, height=728)


def host_to_warp():
    trace = kerntrace.load(recording := DATA / "steps.v1.ktrace")
    start = spans(where(trace.activity, kind="host_range", name="step"))[0]
    end = spans(where(trace.activity, kind="kernel"))[1]
    kernel_start = spans(on_streams(trace)[0])[0][-1]
    sm = where(trace.warps, launch=len(trace.launches) - 1).sort_by("start_ns")["sm"][0].as_py()
    select = SELECT_SLICE, f"select id from slice where name = 'normalise' and ts = {kernel_start}"
    view = {"start": start[-1] - 3000, "end": end[-1] + 10_000, "sm": sm}
    take(recording, "host-to-warp.png", f"--sms={sm}", **view, height=680, select=select)


def story():
    take(DATA / "before.v2.ktrace", "stall.png", "--launches=7", height=638)
    for name in ("before", "after"):
        cli("plot", DATA / f"{name}.v2.ktrace", "-o", HERE / f"{name}.png", cwd=HERE)


def report():
    before, after = (DATA / f"{name}.v2.ktrace" for name in ("before", "after"))
    with tempfile.TemporaryDirectory() as folder, browser.chromium() as chromium:
        for name, recordings, size, kernel in (
            ("report-ranking.png", [before], (1100, 680), None),
            ("report.png", [before], (1100, 1660), "normalise"),
            ("report-pair.png", [before, after], (WIDTH, 930), "normalise"),
            ("report-phone.png", [before], (390, 844), "normalise"),
        ):
            cli("report", *recordings, "--source", ROOT, "-o", "x.html", cwd=folder)
            with browser.open_report(chromium, Path(folder, "x.html"), *size) as page:
                if kernel:
                    page.get_by_role("link", name=kernel).first.click()
                    page.locator(".axis span").first.wait_for()
                page.mouse.move(0, 0)
                page.screenshot(path=HERE / name)


def main():
    if not browser.CHROMIUM:
        raise SystemExit("Chromium was not found; install it")
    for picture in (attention, pipeline, tilelang, host_to_warp, story, report):
        picture()


if __name__ == "__main__":
    main()
