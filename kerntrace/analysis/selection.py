"""Finds the warps that fit `--launches`, `--kernel` and `--sms`."""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array, distinct, join
from kerntrace.common.spans import Spans, as_spans, format_spans
from kerntrace.common.symbols import matches
from kerntrace.config import Selection
from kerntrace.decode.replay import Excerpt, Scope, replay_warps
from kerntrace.decode.slice_counts import SLICE_COUNT, sum_counts
from kerntrace.decode.survey import Survey
from kerntrace.errors import KerntraceError
from kerntrace.recording.format import MAX_SMS

_NAMED_SPANS = 5


def within(numbers: Array, spans: Spans) -> Array:
    is_within = np.full(len(numbers), not spans)
    for first, last in spans:
        is_within |= (numbers >= first) & (numbers <= last)
    return is_within


def choose_scope(survey: Survey, selection: Selection) -> tuple[Scope, Array | None]:
    """Return the launches that have such warps, and with `--sms` their count of slices too."""
    launches, kernels = survey.launches, survey.catalog.kernels
    names = {each: kernels[each].name for each in distinct(launches["kernel"]).tolist()}
    fitting = [each for each, name in names.items() if matches(selection.kernels, name)]
    is_asked = within(np.arange(len(launches)), selection.launches)
    numbers, sms, counts = (
        np.flatnonzero(is_asked & np.isin(launches["kernel"], fitting)),
        None,
        None,
    )
    if selection.sms:
        sms = np.flatnonzero(within(np.arange(MAX_SMS), selection.sms))
        counts = count_slices(survey, Scope(numbers, sms))
        numbers = distinct(counts["launch"])
    if str(selection) and not len(numbers):
        there_is = "no traced launch"
        if len(launches):
            listed = sorted(set(names.values()))
            there_is = (
                f"{name_launches(np.arange(len(launches)))}, on SMs "
                f"{_name_numbers(survey.used_sms())}, of {', '.join(listed[:10])}"
                f"{' and others' if len(listed) > 10 else ''}"
            )
        raise KerntraceError(f"no warp fits {selection}; the recording has {there_is}")
    return Scope(numbers, sms), counts


def count_slices(survey: Survey, scope: Scope) -> Array:
    """Give a row for each launch on each SM, in that order."""
    return sum_counts(
        join(SLICE_COUNT, replay_warps(survey, scope, lambda each: sum_counts(as_counts(each))))
    )


def as_counts(excerpt: Excerpt) -> Array:
    """Give a row for each warp."""
    rows = np.empty(len(excerpt.warps), SLICE_COUNT)
    rows["launch"], rows["first_id"] = excerpt.launch, excerpt.ids
    for name in ("kernel", "sm", "slices", "start_ns", "end_ns"):
        rows[name] = excerpt.warps[name]
    return rows


def name_launches(numbers: Array) -> str:
    return f"{'launches' if len(numbers) > 1 else 'launch'} {_name_numbers(numbers)}"


def _name_numbers(numbers: Array) -> str:
    spans = as_spans(numbers.tolist())
    earlier = sum(last - first + 1 for first, last in spans[:-_NAMED_SPANS])
    latest = format_spans(spans[-_NAMED_SPANS:])
    return f"{latest} and {earlier:,} before" if earlier else latest
