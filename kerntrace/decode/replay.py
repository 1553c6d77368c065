"""Decodes some launches again, for whoever needs their events. It reads only their segments."""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from kerntrace.common.arrays import Array, alike, distinct, merge_spans, pick, places_in
from kerntrace.decode.decoder import ALL, NO_BATCH, Batch, Decoder, Wishes
from kerntrace.decode.feeding import Stride, feed
from kerntrace.decode.held_keys import HeldKeys, Paired
from kerntrace.decode.launches import NEVER
from kerntrace.decode.segments import Segment, sides_from_scratch
from kerntrace.decode.survey import Survey

Result = TypeVar("Result")

AS_THEY_END = Wishes(gives_markers=True)
WHOLE_WARPS = Wishes(gives_markers=True, most_held=ALL)  # each with all its markers
# An SM goes through this much at once, so that few long warps are held at any time.
STRIDE_WORDS = 1 << 24
_SPARSE_WORDS = 8  # for each slice that is wanted; its own are two or three


@dataclass(frozen=True)
class Excerpt:
    """Some of one source's warps, with their markers, on the trace's clock."""

    source: int
    warps: Array
    launch: Array  # of each warp
    ids: Array  # of each warp
    markers: Array
    losses: Array  # of any launch
    unusual: Array  # the markers that say more than their site, or do not nest


@dataclass(frozen=True)
class Scope:
    """The launches to decode, and on which SMs. None stands for all."""

    launches: Array | None = None
    sms: Array | None = None


EVERYTHING = Scope()


def replay(
    survey: Survey,
    scope: Scope,
    wishes: Wishes,
    consume: Callable[[Excerpt], Result],
    doing: str = "Decoding",
) -> Iterator[Result]:
    """Give what `consume` makes of each excerpt. Several threads run it at once."""
    for _, result, _ in _replay(survey, scope, wishes, consume, doing):
        yield result


def replay_warps(
    survey: Survey, scope: Scope, consume: Callable[[Excerpt], Result]
) -> Iterator[Result]:
    """The same with no markers, and each warp once. Few warps need no decoding."""
    if not len(few := survey.scan.few_warps):
        yield from replay(survey, scope, Wishes(), lambda each: consume(_finished(each)))
        return
    if scope.sms is not None:
        few = pick(few, np.isin(few["sm"], scope.sms))
    for rows in alike(few["source"]):
        batch = dataclasses.replace(NO_BATCH, warps=pick(few, rows))
        yield consume(_excerpt(survey, int(few["source"][rows[0]]), batch, scope.launches))


def replay_by_launch(
    survey: Survey, scope: Scope, wishes: Wishes, consume: Callable[[Excerpt], Result]
) -> Iterator[tuple[list[Result], Array]]:
    """Give the results for each segment, and which launches of its source have more to come."""
    launches, results = survey.launches, []
    for stride, result, is_last in _replay(survey, scope, wishes, consume, "Decoding"):
        results.append(result)
        if is_last:
            source, last = stride.decoder.source.id, stride.segments[-1]
            is_due = (launches["source"] == source) & (launches["last_segment"] > last.number)
            yield results, is_due
            results = []


def replay_losses(survey: Survey, scope: Scope = EVERYTHING) -> Iterator[Array]:
    """Give every gap or, if they are too many to have been kept, at least those in the scope."""
    if len(survey.scan.few_losses) == survey.scan.losses:
        return iter([survey.in_trace_time(survey.scan.few_losses)])
    return replay(survey, scope, Wishes(most_warps=0), lambda each: each.losses)


def replay_pairs(
    survey: Survey, scope: Scope = EVERYTHING, *, at_once: bool = False
) -> Iterator[Paired]:
    """Pair the async and flow markers of each launch once it is over, or of each source at once."""
    launches, pairer = survey.launches, Pairer(survey)
    numbers = np.arange(len(launches)) if scope.launches is None else scope.launches
    numbers = numbers[survey.catalog.kernel_table["has_keys"][launches["kernel"][numbers]]]
    keyed_only = Wishes(most_warps=0)
    segments = replay_by_launch(survey, Scope(numbers, scope.sms), keyed_only, lambda each: each)
    for excerpts, is_due in segments:
        if at_once and is_due[numbers].any():
            is_due = launches["source"] == excerpts[0].source
        yield from pairer.add(excerpts, is_due)


class Pairer:
    """It takes one source after another."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._keys, self._launch = survey, HeldKeys(), np.zeros(0, int)

    def add(self, excerpts: list[Excerpt], is_due: Array) -> Iterator[Paired]:
        survey, launches = self._survey, [self._launch]
        for each in excerpts:
            is_held = self._keys.add(survey.catalog, each.warps, each.markers, each.losses)
            launches.append(each.launch[is_held])
        launch = np.concatenate(launches)
        self._launch = launch[is_due[launch]]
        if len(self._launch) < len(launch):
            over = np.where(is_due[launch], -1, launch)
            yield self._keys.take(over, survey.launches["is_cut"][launch], survey.time_error_ns)
        self._keys.forget_losses(int(survey.launches["start_ns"][is_due].min(initial=NEVER)))


def _replay(
    survey: Survey, scope: Scope, wishes: Wishes, consume: Callable[[Excerpt], Result], doing: str
) -> Iterator[tuple[Stride, Result, bool]]:
    launches = survey.launches
    numbers = np.arange(len(launches)) if scope.launches is None else scope.launches

    @functools.lru_cache(4)
    def launches_in(first: int, last: int) -> Array:
        is_there = (launches["first_segment"] <= last) & (launches["last_segment"] >= first)
        found: Array = numbers[is_there[numbers]]
        return found

    def consume_batch(stride: Stride, batch: Batch) -> Result:
        near = launches_in(stride.segments[0].number, stride.segments[-1].number)
        return consume(_excerpt(survey, stride.decoder.source.id, batch, near))

    strides = deque(
        each for source in survey.segments for each in _strides(survey, source, scope, wishes)
    )
    words = sum(segment.words for stride in strides for segment in stride.segments)
    if words > _SPARSE_WORDS * launches["slices"][numbers].sum():
        strides = deque(dataclasses.replace(each, is_sparse=True) for each in strides)
    count = sum(len(stride.groups) for stride in strides)
    # Each decoder goes once it is done.
    results = feed((strides.popleft() for _ in range(len(strides))), consume_batch)
    return iter(survey.progress(results, count, doing))


def _strides(survey: Survey, source: int, scope: Scope, wishes: Wishes) -> Iterator[Stride]:
    segments, sms = survey.segments[source], np.arange(survey.recording.sources[source].sms)
    sms = sms if scope.sms is None else sms[np.isin(sms, scope.sms)]
    runs = [(0, len(segments))]
    if scope.launches is not None:
        own = pick(survey.launches, scope.launches)
        own = pick(own, own["source"] == source)
        _, starts, ends = merge_spans(own["source"], own["first_segment"], own["last_segment"] + 1)
        grids = distinct(own["kernel"].astype(np.int64) << 32 | own["grid_id"])
        wishes = dataclasses.replace(wishes, grids=grids)
        runs = list(zip(starts.tolist(), ends.tolist(), strict=True))
    for start, end in runs if len(sms) else ():
        decoder = Decoder(survey.recording, source, survey.catalog, resumes=start > 0)
        sides = sides_from_scratch(survey.recording.records[source], segments[start])
        run = [dataclasses.replace(segments[start], sides=sides), *segments[start + 1 : end]]
        groups = list(_together(run, STRIDE_WORDS if wishes.most_held else 0))
        if not run[-1].is_last:
            groups[-1].append(Segment(run[-1].number, (), (), 0, is_last=True))
        for some in groups:
            ordinals = [survey.ordinals[source][each.number] for each in some]
            yield Stride(decoder, some, wishes, sms, ordinals)


def _together(segments: Sequence[Segment], most_words: int) -> Iterator[list[Segment]]:
    group, words = [segments[0]], segments[0].words
    for segment in segments[1:]:
        if (words := words + segment.words) > most_words:
            yield group
            group, words = [], segment.words
        group.append(segment)
    yield group


def _finished(excerpt: Excerpt) -> Excerpt:
    rows = np.flatnonzero(~excerpt.warps["is_open"])
    columns = {name: pick(getattr(excerpt, name), rows) for name in ("warps", "launch", "ids")}
    return Excerpt(
        excerpt.source,
        markers=NO_BATCH.markers,
        losses=excerpt.losses,
        unusual=NO_BATCH.unusual,
        **columns,
    )


def _excerpt(survey: Survey, source: int, batch: Batch, launches: Array | None) -> Excerpt:
    warps, markers, unusual = batch.warps, batch.markers, batch.unusual
    launch = survey.launches_of(warps, launches)
    if not (is_wanted := launch >= 0).all():
        kept = np.flatnonzero(is_wanted[markers["warp"]])
        markers, unusual = pick(markers, kept), places_in(kept, unusual)
        markers["warp"] = (np.cumsum(is_wanted) - 1)[markers["warp"]]
        warps, launch = pick(warps, is_wanted), launch[is_wanted]
    warps, ids = survey.place_warps(warps, launch), survey.warp_ids(warps)
    losses = survey.in_trace_time(batch.losses)
    return Excerpt(
        source,
        warps,
        launch,
        ids,
        survey.place_markers(markers, warps, bool(batch.warps["is_live"].any())),
        losses,
        unusual,
    )
