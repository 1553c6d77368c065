"""A whole recording's launches, figures and activity, on one clock. Its events stay in the file."""

from __future__ import annotations

import functools

import numpy as np

from kerntrace.common.arrays import (
    Array,
    alike,
    distinct,
    in_blocks,
    number_values,
    offsets,
    order_by,
    pick,
)
from kerntrace.common.buffers import Buffers
from kerntrace.common.progress import Progress, quietly
from kerntrace.decode.activity import find_causes, find_kernels, settle
from kerntrace.decode.alignment import Alignment
from kerntrace.decode.catalog import Catalog
from kerntrace.decode.decoder import time_error_ns
from kerntrace.decode.index import read_index
from kerntrace.decode.launches import NEVER, find_launches
from kerntrace.decode.scan import Scan, scan_recording
from kerntrace.decode.segments import Segment, split_into_segments
from kerntrace.decode.stream_ranges import ActivityGaps
from kerntrace.decode.work import TimedWork
from kerntrace.recording.contents import Recording
from kerntrace.recording.format import ActivityKind, Name

_CLOCK_SLACK_NS = 50_000


def survey_recording(
    recording: Recording, progress: Progress = quietly, *, checks_all: bool = True
) -> Survey:
    """Use the index if there is one. Unless it `checks_all`, damage shows only where it is read."""
    catalog = Catalog(recording.modules)
    if recording.index and checks_all:
        chunks = [chunk for own in recording.records.values() for chunk in own]
        buffers = Buffers()
        for chunk in progress(chunks, len(chunks), "Checking"):
            chunk.read(buffers)
    scan = read_index(recording, catalog) or scan_recording(recording, catalog, progress)
    return Survey(recording, catalog, scan, progress)


class Survey:
    """All times are on the trace's one clock. `progress` is for whoever reads the events again.

    `kinds`, `start_ns` and `end_ns` repeat fields of `activity`, as those are slow to go through.
    """

    def __init__(
        self, recording: Recording, catalog: Catalog, scan: Scan, progress: Progress = quietly
    ) -> None:
        self.recording, self.catalog, self.scan, self.progress = recording, catalog, scan, progress
        self.events, self.kept = scan.events, scan.kept
        self.lost = scan.lost + recording.cut.records
        self.time_error_ns = max(map(time_error_ns, recording.sources.values()), default=0)
        self.activity = settle(recording.activity, ActivityGaps.of(recording))
        self._alignment = Alignment(recording)

        launches = scan.launches
        order = order_by(*(launches[name] for name in ("start_ns", "source", "kernel", "grid_id")))
        self.launches = pick(launches, order)
        self._align()
        self._place_activity()
        by_trace_time = order_by(self.launches["start_ns"])
        self.launches, order = pick(self.launches, by_trace_time), order[by_trace_time]
        self.on_own_clocks = pick(launches, order)
        self.slowest_blocks = scan.slowest_blocks.copy()
        self._renumbered = np.argsort(order)  # each of the scan's launches
        self.slowest_blocks["launch"] = self._renumbered[scan.slowest_blocks["launch"]]
        self._extend_live_launches()
        self.loss_periods = self.in_trace_time(scan.loss_periods)

    @property
    def may_have_lost(self) -> bool:
        """A damaged recording may have lost records beyond those that are counted."""
        return bool(self.lost) or not self.recording.is_intact

    @functools.cached_property
    def segments(self) -> dict[int, list[Segment]]:
        records = sorted(self.recording.records.items())
        return {source: list(split_into_segments(chunks)) for source, chunks in records}

    @functools.cached_property
    def ordinals(self) -> dict[int, Array]:
        """By source: a row for each segment, and then one with each slot's count of warps."""
        found, rest = {}, self.scan.ordinals
        for number, own in self.segments.items():
            source = self.recording.sources[number]
            size = (len(own) + 1) * source.sms * source.slots_per_sm
            found[number], rest = rest[:size].reshape(len(own) + 1, -1), rest[size:]
        return found

    def warp_ids(self, warps: Array) -> Array:
        """Warps are numbered by source, slot and time."""
        return self._ids(warps["source"], warps["slot"], warps["ordinal"])

    def first_warp_ids(self) -> Array:
        """Of each launch's earliest warp."""
        return self._ids(self.launches["source"], *np.divmod(self.launches["first_warp"], 1 << 32))

    def known_sm_counts(self) -> Array:
        """The slices on each SM, of the finished launches that the scan has counted in full."""
        rows, launches = self.scan.sm_counts.copy(), self.launches
        rows["launch"] = self._renumbered[rows["launch"]]
        is_known = np.bincount(rows["launch"], rows["slices"], len(launches)) == launches["slices"]
        rows = pick(rows, (is_known & ~launches["is_live"])[rows["launch"]])
        source = launches["source"][rows["launch"]]
        rows["first_id"] = self._ids(source, *np.divmod(rows["first_id"], 1 << 32))
        return self.in_trace_time(rows, source)

    def used_sms(self) -> Array:
        used = [
            np.flatnonzero(own[-1]) // self.recording.sources[source].slots_per_sm
            for source, own in self.ordinals.items()
        ]
        return distinct(np.concatenate([np.zeros(0, int), *used]))

    def launches_of(self, warps: Array, among: Array | None = None) -> Array:
        """Find the launch of each of the decoder's warps, or -1 if it is not `among` these."""
        found = np.full(len(warps), -1)
        numbers = np.arange(len(self.launches)) if among is None else among
        for rows in alike(warps["source"]):
            source = int(warps["source"][rows[0]])
            own = numbers[self.launches["source"][numbers] == source]
            # Decoded from the middle of the file, a time can fall elsewhere within its step.
            slack_ns = time_error_ns(self.recording.sources[source])
            some = warps if len(rows) == len(warps) else pick(warps, rows)
            launches = pick(self.on_own_clocks, own)
            at = find_launches(launches, some, slack_ns)
            is_inside = some["start_ns"] <= np.append(launches["end_ns"], 0)[at] + slack_ns
            found[rows] = np.where(is_inside, np.append(own, -1)[at], -1)
        return found

    def place_warps(self, warps: Array, launch: Array) -> Array:
        """Put the decoder's warps on the trace's clock, with the live ones until they last ran."""
        warps = self.in_trace_time(warps)
        if warps["is_live"].any():
            warps = warps.copy()
            warps["is_live"] &= self.launches["is_live"][launch]
            live = np.flatnonzero(warps["is_live"])
            added = np.maximum(self.launches["end_ns"][launch[live]] - warps["end_ns"][live], 0)
            warps["end_ns"][live] += added
            warps["unseen_ns"][live] += added
        return warps

    def place_markers(self, markers: Array, warps: Array, has_live: bool = True) -> Array:
        """Do the same for the markers of warps that have been placed."""
        if len(self.recording.sources) > 1:
            markers = self.in_trace_time(markers, warps["source"][markers["warp"]])
        if has_live:
            rows = np.flatnonzero(markers["is_unfinished"])
            markers, whose = markers.copy(), pick(warps, markers["warp"][rows])
            markers["is_unfinished"][rows], markers["end_ns"][rows] = (
                whose["is_live"],
                whose["end_ns"],
            )
        return markers

    def in_trace_time(self, rows: Array, source: Array | None = None) -> Array:
        if len(self.recording.sources) > 1:
            rows, source = rows.copy(), rows["source"] if source is None else source
            for own in alike(source):
                for name in ("start_ns", "end_ns"):
                    rows[name][own] = self._alignment.from_gpu(int(source[own[0]]), rows[name][own])
        return rows

    def from_host(self, ns: Array) -> Array:
        return self._alignment.from_host(ns)

    def of_source(self, rows: Array, name: str) -> Array:
        """A field of each row's source."""
        values = np.ones(max(self.recording.sources, default=0) + 1, np.int32)
        for info in self.recording.sources.values():
            values[info.id] = getattr(info, name)
        found: Array = values[rows["source"]]
        return found

    def _ids(self, source: Array, slot: Array, ordinal: Array) -> Array:
        ids = ordinal.astype(np.int64)
        for own in alike(source):
            ids[own] += self._first_ids_of_slots[int(source[own[0]])].take(slot[own], mode="clip")
        return ids

    @functools.cached_property
    def _first_ids_of_slots(self) -> dict[int, Array]:
        firsts, total = {}, 0
        for source, own in self.ordinals.items():
            firsts[source], total = total + offsets(own[-1]), total + int(own[-1].sum())
        return firsts

    def _extend_live_launches(self) -> None:
        """End them when they last ran: at their process's end or, after a fault, at their last
        record."""
        launches = self.launches
        for number in np.flatnonzero(launches["is_live"]).tolist():
            launch = launches[number]
            checkpoint = self.recording.checkpoints.get(int(launch["source"]))
            if checkpoint and not checkpoint.fault:
                (seen_ns,) = self._alignment.from_host(np.array([checkpoint.host_ns]))
                added, finished = max(seen_ns - launch["end_ns"], 0), launch["finished_sms"]
                launch["end_ns"] += added
                launch["tail_ns"] += added if finished else 0
                launch["idle_ns"] += added * finished
                launch["busy_ns"] += added * (launch["sms"] - finished)
        recorded = self.scan.remains
        self.launch_of_remains = self.launches_of(recorded)
        self.remains = self.place_warps(recorded, self.launch_of_remains)
        added = self.remains["unseen_ns"] - recorded["unseen_ns"]
        np.add.at(launches["warp_ns"], self.launch_of_remains, added)

    @functools.cached_property
    def causes(self) -> Array:
        return find_causes(self.activity)

    @functools.cached_property
    def work(self) -> TimedWork:
        return TimedWork.of(self.activity, np.flatnonzero(self.kinds <= ActivityKind.MEMSET.value))

    @functools.cached_property
    def ranges(self) -> Array:
        """The activity that is neither work nor a call, which is usually little of it."""
        kinds = self.kinds
        is_range = (kinds > ActivityKind.MEMSET.value) & (kinds != ActivityKind.CALL.value)
        return pick(self.activity, is_range)

    def activity_names(self, name_column: Array) -> tuple[list[Name], Array]:
        """The different names of some activity, and which is each row's."""
        ids, which = number_values(np.ascontiguousarray(name_column))
        return self.names_of(ids), which

    def names_of(self, ids: Array) -> list[Name]:
        return [self.recording.names.get(each, Name(each, "unknown")) for each in ids.tolist()]

    @functools.cached_property
    def clock_error_ns(self) -> int:
        """How far a host time can be from a GPU time, by the worst disagreement that was seen."""
        work = np.flatnonzero(self.causes >= 0)
        too_early = self.start_ns[self.causes[work]] - self.start_ns[work]
        error_ns = int(max(self._alignment.error_ns, too_early.max(initial=0)))
        return error_ns + self.recording.merge_error_ns

    def _align(self) -> None:
        launches, activity, alignment = self.launches, self.activity, self._alignment
        sources = distinct(launches["source"]).tolist()
        guess = launches["start_ns"].copy()
        for source in sources:
            own = launches["source"] == source
            guess[own] = alignment.to_host(source, guess[own])
        pid, device = (self.of_source(launches, name) for name in ("pid", "device"))
        if self.recording.cut.activities:
            # Where a launch's row has been let go, a later replay of its graph must not stand in.
            is_kernel = activity["kind"] == ActivityKind.KERNEL
            for each in distinct(pid).tolist():
                left = activity["start_ns"][is_kernel & (activity["pid"] == each)]
                pid[(pid == each) & (guess < left.min(initial=NEVER) - _CLOCK_SLACK_NS)] = -1
        launches["activity"] = find_kernels(activity, pid, device, launches["grid_id"], guess)
        for source in sources:
            own = launches[launches["source"] == source]
            timed = own[own["activity"] >= 0]
            last_ns = int(own["end_ns"].max())
            alignment.refine(source, _spans(timed), _spans(activity[timed["activity"]]), last_ns)

        launches["is_cut"] = launches["start_ns"] < self.recording.cut.until_ns
        self.launches = self.in_trace_time(launches)

    def _place_activity(self) -> None:
        """Put it on the trace's clock, and make the columns in the same pass."""
        count = len(self.activity)
        self.kinds: Array = np.empty(count, np.uint8)
        self.start_ns: Array = np.empty(count, np.int64)
        self.end_ns: Array = np.empty(count, np.int64)

        def place(some: slice) -> None:
            rows = self.activity[some]
            start_ns, end_ns = self.from_host(_spans(rows))
            rows["start_ns"] = self.start_ns[some] = start_ns
            rows["end_ns"] = self.end_ns[some] = np.maximum(end_ns, start_ns)
            self.kinds[some] = rows["kind"]

        in_blocks(place, count)


def _spans(rows: Array) -> Array:
    return np.array([rows["start_ns"], rows["end_ns"]])
