"""Finds the warps that fit `--launches`, `--kernel` and `--sms`."""

from __future__ import annotations

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.common.spans import Spans, as_spans, format_spans
from kerntrace.common.symbols import matches
from kerntrace.config import Selection
from kerntrace.decode.survey import Survey
from kerntrace.errors import KerntraceError

_NAMED_SPANS = 5


def within(numbers: Array, spans: Spans) -> Array:
    is_within = np.full(len(numbers), not spans)
    for first, last in spans:
        is_within |= (numbers >= first) & (numbers <= last)
    return is_within


def is_asked_for(survey: Survey, selection: Selection) -> Array:
    launches, kernels = survey.launches, survey.catalog.kernels
    names = {each: kernels[each].name for each in np.unique(launches["kernel"]).tolist()}
    fitting = [each for each, name in names.items() if matches(selection.kernels, name)]
    is_asked = within(np.arange(len(launches)), selection.launches)
    is_asked &= np.isin(launches["kernel"], fitting)
    is_asked = is_asked[survey.launch_of_warp] & within(survey.sm_of_warp, selection.sms)
    if str(selection) and not is_asked.any():
        there_is = "no traced launch"
        if len(launches):
            listed = sorted(set(names.values()))
            there_is = (
                f"{name_launches(np.arange(len(launches)))}, on SMs "
                f"{_name_numbers(np.unique(survey.sm_of_warp))}, of {', '.join(listed[:10])}"
                f"{' and others' if len(listed) > 10 else ''}"
            )
        raise KerntraceError(f"no warp fits {selection}; the recording has {there_is}")
    return is_asked


def name_launches(numbers: Array) -> str:
    return f"{'launches' if len(numbers) > 1 else 'launch'} {_name_numbers(numbers)}"


def _name_numbers(numbers: Array) -> str:
    spans = as_spans(numbers.tolist())
    earlier = sum(last - first + 1 for first, last in spans[:-_NAMED_SPANS])
    latest = format_spans(spans[-_NAMED_SPANS:])
    return f"{latest} and {earlier:,} before" if earlier else latest
