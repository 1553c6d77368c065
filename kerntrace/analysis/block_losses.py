"""Finds the gaps in one warp's records, for the pictures of a block."""

from __future__ import annotations

from kerntrace.common.arrays import Array
from kerntrace.decode.replay import Excerpt
from kerntrace.decode.survey import Survey
from kerntrace.ring_layout import LANES


def losses_of(survey: Survey, block: Excerpt, warp: Array) -> Array:
    """Their times are cut to the warp's life."""
    losses, span = block.losses, (warp["start_ns"], warp["end_ns"])
    is_own = (losses["source"] == warp["source"]) & (losses["ring"] // LANES == warp["slot"])
    # A loss ahead of a warp's first record has no length, and is known only to a timer's step.
    is_own &= losses["end_ns"] >= span[0] - survey.time_error_ns
    own: Array = losses[is_own & (losses["start_ns"] < span[1])]
    for name in ("start_ns", "end_ns"):
        own[name] = own[name].clip(*span)
    return own
