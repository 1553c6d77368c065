"""A kernel's time by source line, over all its launches and roles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from kerntrace.common.arrays import alike, pick
from kerntrace.decode import tally
from kerntrace.decode.places import name_line, place_of
from kerntrace.decode.survey import Survey
from kerntrace.recording.sites import Kind, Site

# How a line relates to the time. Only WAITS counts each wait exactly once.
WAITS, LEADS_TO_WAIT, BEGINS_RANGE = "waits", "leads to", "range"


@dataclass(frozen=True, order=True)
class LineUse:
    file: str
    line: int  # 0 if it is unknown
    place: str
    relation: str
    what: str
    offset: int = -1  # in the machine code, where it has that and no line


@dataclass
class LineTime:
    count: int = 0
    total_ns: int = 0
    unfinished: int = 0  # those that a warp was still in, which the other two leave out


def line_times(survey: Survey) -> dict[int, dict[LineUse, LineTime]]:
    """By kernel. What lacks its begin or its end has no time."""
    cells = survey.scan.cells
    is_wanted = (cells["value"] >= 0) | (cells["value"] == tally.UNFINISHED)
    cells = pick(cells, (cells["site"] > tally.BLOCKS) & is_wanted)
    times: dict[int, dict[LineUse, LineTime]] = defaultdict(lambda: defaultdict(LineTime))
    for rows in alike(cells["kernel"], cells["site"]):
        own, counts = times[int(cells["kernel"][rows[0]])], cells["count"][rows]
        unfinished = int(counts[cells["value"][rows] < 0].sum())
        for use in _uses(survey.catalog.sites[cells["site"][rows[0]]]):
            own[use].count += int(counts.sum()) - unfinished
            own[use].unfinished += unfinished
            own[use].total_ns += int(cells["total_ns"][rows].sum())
    return times


def _uses(site: Site) -> Iterator[LineUse]:
    place = place_of(site)
    if site.kind is Kind.BEGIN:
        yield LineUse(site.file, site.line, place, BEGINS_RANGE, site.name)
    if site.kind is not Kind.WAIT:
        return
    offset = -1 if site.line or site.offset is None else site.offset
    yield LineUse(site.file, site.line, place, WAITS, site.name, offset)
    wait = f"{site.name} wait at {place}"
    if site.load and not site.load.line:
        yield LineUse("", 0, place_of(site.load), LEADS_TO_WAIT, wait, site.load.offset)
    causes = {*site.callers, *([site.load[:2]] if site.load else [])} - {(site.file, site.line)}
    for file, line in causes:
        if line:
            where = name_line(file, line)
            yield LineUse(file, line, where, LEADS_TO_WAIT, wait)
