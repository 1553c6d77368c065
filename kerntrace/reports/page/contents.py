"""All that the page shows of one recording: the summary's JSON, with pictures and source."""

from __future__ import annotations

import base64
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kerntrace.analysis.contexts import Grouping
from kerntrace.analysis.details import Analysis
from kerntrace.recording.sites import CLOSED_PREFIX
from kerntrace.reports.page.listings import Listings
from kerntrace.reports.page.picture import Picture, picture_of
from kerntrace.reports.post_mortem import post_mortem
from kerntrace.reports.summary import as_json, describe_run

MOST_PICTURES = 50  # as each decodes a launch again


@dataclass(frozen=True)
class EmbeddedTrace:
    data: bytes
    link: str  # to the UI, which is then handed the data
    links: dict[int, str]  # the same, zoomed to a launch
    notes: list[str]  # on what it leaves out


def describe_recording(
    name: str,
    analysis: Analysis,
    listings: Listings,
    embed: Callable[[list[Picture]], EmbeddedTrace],
) -> dict[str, Any]:
    groupings = list(Grouping) if analysis.contexts.has_operators else [Grouping.RANGE]
    summary, survey = as_json(analysis, groupings), analysis.survey
    for row in summary["gpu_time"]:
        if (row["untouched"] or "").startswith(CLOSED_PREFIX):
            row["closed_library"] = row["untouched"].removeprefix(CLOSED_PREFIX)
    labels = (label for row in summary["gpu_time"] for label in row["builds"])
    ids = dict(zip(labels, analysis.ranked, strict=True))
    pictures = {
        kernel: picture_of(analysis.figures.coverage, kernel)
        for kernel in analysis.ranked[:MOST_PICTURES]
    }
    for fields in summary["kernels"]:
        kernel = ids[fields["label"]]
        fields["listings"] = listings.of(kernel)
        if picture := pictures.get(kernel):
            fields["picture"] = vars(picture) | {"styles": list(map(vars, picture.styles))}
        elif kernel in pictures:
            fields["why_no_picture"] = "that part of the recording is damaged"
        else:
            fields["why_no_picture"] = (
                f"only the first {MOST_PICTURES} traced kernels have one. "
                "`kerntrace plot` draws any launch"
            )

    trace = embed(list(filter(None, pictures.values())))
    return summary | {
        "name": name,
        "devices": sorted({each.device_name for each in survey.recording.sources.values()}),
        "options": [str(survey.recording.config), survey.recording.config.auto.value],
        "run": [line.strip() for line in describe_run(analysis.figures.coverage)],
        "unfinished": list(post_mortem(survey)),
        "texts": list(listings.texts),
        "trace": {
            "base64": base64.b64encode(trace.data).decode(),
            "link": trace.link,
            "links": {str(launch): link for launch, link in trace.links.items()},
            "notes": trace.notes,
        },
    }
