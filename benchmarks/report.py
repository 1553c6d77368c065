"""The report's page for 1,000 traced kernels, on two cores. Needs Chromium, and no GPU."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.reading import on_two_cores, run
from benchmarks.shared import ROOT, Row
from kerntrace.recording.format import KernelInfo, ModuleInfo
from kerntrace.recording.sites import RESUME, Kind, Site
from kerntrace.recording.snippets import Snippet, SourceFile
from tests.support import browser
from tests.support.bulk import write_bulk
from tests.support.reading import add_index
from tests.support.synthetic import Rings

KERNELS, WAITS, WARPS = 1000, 16, 4
# Each gives the milliseconds until the frame after it has been drawn.
TIMED = """async () => {{
    const began = {start};
    {action};
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - began;
}}"""
PRESS = "[...document.querySelectorAll('button')].find(b => b.textContent.startsWith('{}')).click()"
ACTIONS = {
    "show all rows": PRESS.format("Show all"),
    "sort them": PRESS.format("Mean"),
    "search": "const box = document.querySelector('input'); box.value = 'kernel_1'; box.oninput()",
    "open the first kernel": "location.hash = '1'; await new Promise(f => onhashchange = f)",
}


def write_kernels(path):
    """Each has its own source. The first 50 take enough steps to fill their pictures."""
    sites = [Site(Kind.WAIT, f"kind {n}", "k.py", 25 + 2 * n) for n in range(WAITS)]
    modules = []
    for id in range(1, KERNELS + 1):
        lines = [f"    value_{id}_{n} = tl.load(pointer + offsets, mask=mask)" for n in range(71)]
        info = KernelInfo(f"kernel_{id}<{'Argument, ' * 20}>", 32, 32, [])
        modules.append(
            ModuleInfo(id, [info], [*sites, RESUME], [SourceFile("k.py", [Snippet(5, lines)])])
        )
    rings, start = Rings(modules=modules), 0
    for id in range(1, KERNELS + 1):
        for number in range(WARPS):
            warp, now = rings.warp(start, slot=number, warp=number, kernel=id, grid=id), start
            for site in sites * (64 if id <= 50 else 1):
                warp.wait(site.name, now := now + 64, now := now + 96)
            warp.exit(now + 32)
        start = now + 64
    rings.save(path)
    return path


def in_browser(path):
    def timed(page, action, start="performance.now()"):
        return page.evaluate(TIMED.format(start=start, action=action))

    times = []
    with browser.chromium() as chromium:
        for _ in range(5):
            with browser.open_report(chromium, path) as page:
                times.append([timed(page, "", "0"), *(timed(page, js) for js in ACTIONS.values())])
    for name, own in zip(["load", *ACTIONS], zip(*times, strict=True), strict=True):
        yield Row(f"  in Chromium: {name}", f"{statistics.median(own):.0f} ms")


def written(what, recording, page):
    seconds, peak = run(ROOT, "report", recording, "-o", page, times=3)
    yield Row(f"report of {what}", f"{seconds:.1f} s, {peak:.0f} MiB")
    yield Row("  the page", f"{page.stat().st_size / 1e6:.1f} MB")


def measure():
    with on_two_cores(), tempfile.TemporaryDirectory() as folder:
        recording, page = Path(folder, "x.ktrace"), Path(folder, "x.html")
        yield from written(f"{KERNELS:,} traced kernels", write_kernels(recording), page)
        yield from in_browser(page)
        add_index(write_bulk(recording, 5, 480, packs=True))
        yield from written("one kernel with 20 M ranges", recording, page)
