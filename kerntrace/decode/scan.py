"""The one pass over a recording, which keeps only sums, and so needs little memory.

It can follow a recording that grows, and say at any time how things stand.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from kerntrace.common.arrays import Array, join, merge_spans, pick
from kerntrace.common.cores import usable_cores
from kerntrace.common.progress import Progress, quietly
from kerntrace.decode import segments, tally
from kerntrace.decode.blocks import BLOCK, slowest
from kerntrace.decode.catalog import Catalog, Status
from kerntrace.decode.decoder import Batch, Decoder, Wishes, time_error_ns
from kerntrace.decode.feeding import Stride, feed
from kerntrace.decode.held_keys import HeldKeys
from kerntrace.decode.launches import LAUNCH, NEVER, LaunchFinder, find_launches
from kerntrace.decode.rows import LOSS, MARKER, OVERFLOW, PART, WARP
from kerntrace.decode.segments import SIDE_LAG, Segment, split_into_segments
from kerntrace.decode.slice_counts import SLICE_COUNT
from kerntrace.recording.contents import Recording

FEW_WARPS, FEW_LOSSES = 20_000, 100_000
_POLITE_SHARE = 3  # a third of the cores


@dataclass(frozen=True)
class Scan:
    """All that is kept. Each row's times are on its own source's clock."""

    launches: Array  # by source
    cells: Array
    launch_cells: Array  # of the kernels that were sampled, from when that began
    slowest_blocks: Array  # of each source and kernel
    sm_counts: Array  # of some launches, as far as they were counted
    remains: Array  # the live warps, and the others of their blocks
    latest: Array  # of each live warp: its unfinished ranges, and the last that is not one
    few_warps: Array  # every warp, or none
    few_losses: Array  # every gap, or none
    loss_periods: Array  # the stretches of time in which any of a source's rings lost records
    overflows: Array
    ordinals: Array  # by source, segment and slot: of its first warp there; then each slot's count
    events: int
    kept: int
    lost: int
    losses: int
    disordered_slots: int
    is_rounded: bool  # whether its quantiles are


def scan_recording(recording: Recording, catalog: Catalog, progress: Progress = quietly) -> Scan:
    return Scanner().finish(recording, catalog, progress)


class Scanner:
    def __init__(self) -> None:
        self._sources: dict[int, _SourceScanner] = {}
        self._tally = tally.Tally()

    def copy(self) -> Scanner:
        twin = Scanner()
        twin._sources = {number: each.copy() for number, each in self._sources.items()}
        twin._tally = self._tally.copy()
        return twin

    def advance(
        self, recording: Recording, catalog: Catalog, may_go_on: Callable[[], bool] | None = None
    ) -> None:
        """Take the segments that no later chunk can change.

        With `may_go_on`, it takes them only while that holds, on few cores and at a low priority.
        """
        is_polite = may_go_on is not None

        def strides() -> Iterator[Stride]:
            for own in self._scanners(recording, catalog):
                for segment in own.segments_left(recording):
                    if not segment.is_settled or (may_go_on and not may_go_on()):
                        break
                    yield own.stride(segment, is_polite=is_polite)

        for _ in self._take(
            strides(), max(usable_cores() // _POLITE_SHARE, 1) if is_polite else None
        ):
            pass

    def finish(self, recording: Recording, catalog: Catalog, progress: Progress = quietly) -> Scan:
        """Take all that is left. After that, the scanner is of no more use."""
        sources = self._scanners(recording, catalog)
        left = [(own, each) for own in sources for each in own.segments_left(recording)]
        strides = (own.stride(segment) for own, segment in left)
        for _ in progress(self._take(strides), len(left), "Decoding"):
            pass

        launches = [each.finder.launches() for each in sources]
        slow = [each.slowest.copy() for each in sources]
        by_sm = [each.finder.sm_counts.copy() for each in sources]
        latest = [each.latest.copy() for each in sources]
        first_launch = first_warp = 0
        for own, found, blocks, sms, markers in zip(
            sources, launches, slow, by_sm, latest, strict=True
        ):
            blocks["launch"] += first_launch
            sms["launch"] += first_launch
            live = np.flatnonzero(own.remains["is_live"])
            live = live[np.argsort(own.remains["slot"][live])]
            markers["warp"] = (
                first_warp + live[np.searchsorted(own.remains["slot"][live], markers["warp"])]
            )
            first_launch, first_warp = first_launch + len(found), first_warp + len(own.remains)
        counts = {name: sum(each.counts[name] for each in sources) for name in _COUNTS}
        has_few_warps = sum(int(each["warps"].sum()) for each in launches) <= FEW_WARPS
        return Scan(
            launches=join(LAUNCH, launches),
            cells=self._tally.cells(),
            launch_cells=join(
                tally.LAUNCH_CELL,
                (
                    tally.as_launch_cells(each.by_launch.cells(), each.decoder.source.id)
                    for each in sources
                ),
            ),
            slowest_blocks=join(BLOCK, slow),
            sm_counts=join(SLICE_COUNT, by_sm),
            remains=join(WARP, (each.remains for each in sources)),
            latest=join(MARKER, latest),
            few_warps=join(WARP, (each.few_warps for each in sources if has_few_warps)),
            few_losses=join(
                LOSS, (each.few_losses for each in sources if counts["losses"] <= FEW_LOSSES)
            ),
            loss_periods=join(LOSS, (each.loss_periods for each in sources)),
            overflows=join(OVERFLOW, (each.overflows for each in sources)),
            ordinals=np.concatenate(
                [np.zeros(0, np.uint32), *(row for each in sources for row in each.ordinals)]
            ),
            is_rounded=any(each.words > segments.SEGMENT_WORDS for each in sources),
            **counts,
        )

    def _scanners(self, recording: Recording, catalog: Catalog) -> list[_SourceScanner]:
        for source in recording.records.keys() - self._sources.keys():
            self._sources[source] = _SourceScanner(Decoder(recording, source, catalog))
        counts = (each for log in recording.launch_logs for each in log.counts.items())
        sampled = np.unique([stratum.kernel for stratum, count in counts if count.passed_over])
        sampled_from_ns = recording.sampled_from_ns if len(sampled) else None
        for each in self._sources.values():
            each.decoder.catalog = catalog
            each.sampled, each.sampled_from_ns = sampled, sampled_from_ns
        return [self._sources[source] for source in sorted(self._sources)]

    def _take(self, strides: Iterable[Stride], threads: int | None = None) -> Iterator[Stride]:
        batches = []
        for stride, batch, is_last in feed(strides, lambda _, batch: batch, threads):
            batches.append(batch)
            if is_last:
                for cells in self._sources[stride.decoder.source.id].add(stride, batches):
                    self._tally.add(cells)
                batches = []
                yield stride


_COUNTS = "events", "kept", "lost", "losses", "disordered_slots"


class _SourceScanner:
    """No array of its own is changed once a segment has been added."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.finder = decoder, LaunchFinder(decoder.source.id)
        self.by_launch = tally.Tally()
        self.sampled: Array = np.zeros(0, int)  # kernels
        self.sampled_from_ns: int | None = None
        self.counts = dict.fromkeys(_COUNTS, 0)
        self.ordinals: tuple[Array, ...] = ()
        self.slowest, self.overflows = np.zeros(0, BLOCK), np.zeros(0, OVERFLOW)
        self.few_warps = self.remains = np.zeros(0, WARP)
        self.few_losses = self.loss_periods = np.zeros(0, LOSS)
        self.latest = np.zeros(0, MARKER)
        self.words = self._chunks = self._warps = 0
        self._keys = HeldKeys()
        # Recent segments' last rounds, and the latest time seen by then.
        self._horizons: tuple[tuple[int, int], ...] = ((-NEVER, -NEVER),)

    def copy(self) -> _SourceScanner:
        twin = copy.copy(self)
        twin.decoder, twin.counts = self.decoder.copy(), dict(self.counts)
        twin.finder, twin._keys = copy.copy(self.finder), copy.copy(self._keys)
        twin.by_launch = self.by_launch.copy()
        return twin

    def segments_left(self, recording: Recording) -> Iterator[Segment]:
        chunks = recording.records[self.decoder.source.id]
        return split_into_segments(chunks, self._chunks, len(self.ordinals))

    def stride(self, segment: Segment, *, is_polite: bool = False) -> Stride:
        source = self.decoder.source
        self._chunks, self.words = self._chunks + len(segment.mains), self.words + segment.words
        rows = 2 if segment.is_last else 1
        self.ordinals += (np.zeros(rows * source.sms * source.slots_per_sm, np.uint32),)
        since_ns = NEVER if self.sampled_from_ns is None else self.sampled_from_ns
        wishes = Wishes(
            tallies=True,
            by_launch=segment.mains[-1].drained_ns >= since_ns,
            precision=tally.PRECISION if self.words > segments.SEGMENT_WORDS else tally.EXACT,
            most_warps=FEW_WARPS + 1 if self._warps <= FEW_WARPS else 0,
            is_polite=is_polite,
        )
        return Stride(self.decoder, [segment], wishes, np.arange(source.sms), self.ordinals[-1:])

    def add(self, stride: Stride, batches: list[Batch]) -> Iterator[Array]:
        """Take in a segment's batches, and give its cells."""
        (segment,), precision = stride.segments, stride.wishes.precision
        parts = join(PART, (each.parts for each in batches))
        for name in ("events", "kept", "disordered_slots"):
            self.counts[name] += sum(getattr(each, name) for each in batches)
        for cells in (each.cells for each in batches):
            if stride.wishes.by_launch:
                is_of_launch = cells["value"] <= tally.FIRST_GRID
                self.by_launch.add(
                    pick(cells, is_of_launch & np.isin(cells["kernel"], self.sampled))
                )
                cells = pick(cells, ~is_of_launch)
            yield cells
        self._add_losses(join(LOSS, (each.losses for each in batches)))
        self._warps += int(parts["warps"].sum())
        if self._warps <= FEW_WARPS:
            finished = (pick(each.warps, ~each.warps["is_open"]) for each in batches)
            self.few_warps = join(WARP, [self.few_warps, *finished])
        if segment.is_last:
            self.remains = join(WARP, (each.remains for each in batches))
            self.latest = join(MARKER, (each.latest for each in batches))
            self.overflows = join(OVERFLOW, (each.overflows for each in batches))

        horizon_ns = self._advance_horizon(segment, max(each.newest_ns for each in batches))
        found = self.finder.add(parts, horizon_ns)
        blocks = found.blocks
        yield tally.count(blocks["kernel"], 0, tally.BLOCKS, blocks["duration_ns"], precision)
        blocks = join(BLOCK, [self.slowest, pick(blocks, blocks["launch"] >= 0)])
        self.slowest = pick(blocks, slowest(blocks))
        if self.decoder.catalog.kernel_table["has_keys"].any():
            for each in batches:
                self._keys.add(self.decoder.catalog, each.warps, each.markers, each.losses)
            if len(found.launches) or segment.is_last:
                launches = self.finder.launches() if segment.is_last else found.launches
                yield from self._pair(launches, precision)
            self._keys.forget_losses(
                int(parts["start_ns"][parts["is_open"]].min(initial=horizon_ns))
            )

    def _advance_horizon(self, segment: Segment, newest_ns: int) -> int:
        """Whatever happened before the events of one round is in the recording after the next."""
        round = segment.mains[-1].round
        horizons = *self._horizons, (round, max(newest_ns, self._horizons[-1][1]))
        passed = sum(each + SIDE_LAG < round for each, _ in horizons)
        self._horizons = horizons[passed - 1 :]
        return NEVER if segment.is_last else self._horizons[0][1]

    def _add_losses(self, losses: Array) -> None:
        if not len(losses):
            return
        self.counts["lost"] += sum(losses["records"].tolist())
        self.counts["losses"] += len(losses)
        if self.counts["losses"] <= FEW_LOSSES:
            self.few_losses = join(LOSS, [self.few_losses, losses])
        losses = join(LOSS, [self.loss_periods, losses])
        period, start_ns, end_ns = merge_spans(
            losses["source"], losses["start_ns"], losses["end_ns"]
        )
        self.loss_periods = periods = np.zeros(len(start_ns), LOSS)
        periods["start_ns"], periods["end_ns"] = start_ns, end_ns
        periods["source"] = self.decoder.source.id
        np.add.at(periods["records"], period, losses["records"])

    def _pair(self, launches: Array, precision: int) -> Iterable[Array]:
        warps = self._keys.warps()
        launch = find_launches(launches, warps)
        launch[warps["start_ns"] > np.append(launches["end_ns"], 0)[launch]] = -1
        paired = self._keys.take(
            launch, np.zeros(len(launch), bool), time_error_ns(self.decoder.source)
        )
        pairs, alone = paired.pairs, paired.pairs.unpaired_flows
        ns = pairs.async_end_ns - pairs.markers["ns"][pairs.async_rows]
        ns[pairs.status[pairs.async_rows] != Status.COMPLETE] = tally.UNMEASURED
        for rows, values in ((pairs.async_rows, ns), (alone, np.full(len(alone), tally.UNPAIRED))):
            markers = pick(pairs.markers, rows)
            kernel, role = (paired.warps[name][markers["warp"]] for name in ("kernel", "role"))
            yield tally.count(kernel, role, markers["site"], values, precision)
