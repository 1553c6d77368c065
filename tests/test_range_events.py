"""The log's handling of CUDA events, with made-up ones. No driver or GPU takes part."""

import contextlib
import ctypes
import types

import pytest

from kerntrace.client import host_log, range_events
from kerntrace.client.stream_clock import Stamp
from kerntrace.recording.format import ActivityKind as Kind
from kerntrace.recording.format import RangeFlag

PLACE = "step", "script.py", 3


class MadeUpStream:
    """Stands in for the stream's clock, CUPTI's flag and the recorder."""

    def __init__(self):
        self.stamps, self.reached, self.has_started = 0, 0, True
        self.is_watched = ctypes.c_int()
        self.rows, self.dropped = [], 0

    def stamp(self, stream, track):
        self.stamps += 1
        return Stamp(self.stamps, 7)

    def read(self, stamps):
        for each in stamps:
            if each.event <= self.reached:
                each.ns, each.error_ns = (1 << 61) + each.event, 5
        return [each for each in stamps if each.ns is None]

    def add_activity(self, rows, names, dropped):
        self.rows += list(rows)
        self.dropped += dropped

    def sent(self, kind, *columns):
        return [tuple(row[each] for each in columns) for row in self.rows if row["kind"] == kind]


@pytest.fixture
def stream():
    return MadeUpStream()


@pytest.fixture
def log(stream, monkeypatch):
    driver = types.SimpleNamespace(
        has_started=lambda: stream.has_started,
        is_active=lambda _: True,
        on_device=lambda _: contextlib.nullcontext(),
    )
    monkeypatch.setattr(range_events, "driver", driver)
    monkeypatch.setattr(range_events, "current_streams", lambda: [(2, 0)])
    monkeypatch.setattr(range_events, "StreamClock", lambda: stream)
    monkeypatch.setattr(host_log.cupti, "watching_flag", lambda: stream.is_watched)
    monkeypatch.setattr(host_log.HostLog, "_start_thread", lambda _: None)  # the tests flush
    return host_log.HostLog(stream)


def test_a_slice_is_sent_once_its_events_are_reached_or_else_counted(log, stream):
    outer = log.begin(PLACE)
    log.end(log.begin(PLACE))
    log.flush()
    log.end(outer)
    log.begin(PLACE)
    assert stream.sent(Kind.STREAM_RANGE) == []
    stream.reached = 3
    log.flush()
    log.flush(is_last=True)
    columns = "correlation", "device", "track", "start_ns", "end_ns", "amount"
    assert stream.sent(Kind.STREAM_RANGE, *columns) == [(2, 2, 7, (1 << 61) + 2, (1 << 61) + 3, 5)]
    assert stream.sent(Kind.HOST_RANGE, "correlation", "is_open", "amount") == [
        (2, 0, 0),
        (1, 1, 0),
        (1, 0, 0),
        (3, 1, 0),
        (3, 1, 0),
    ]
    assert stream.dropped == 2


@pytest.mark.parametrize(
    ("watched_at_first", "watched_at_last", "flags", "events"),
    [
        (True, True, RangeFlag.DERIVED, 0),
        (False, True, RangeFlag.DERIVED, 0),
        (True, False, RangeFlag.DERIVED_BEGIN, 1),
        (False, False, 0, 1),
    ],
)
def test_an_event_ends_a_range_only_if_cupti_is_not_watching(
    log, stream, watched_at_first, watched_at_last, flags, events
):
    stream.is_watched.value = stream.has_started = watched_at_first
    entry = log.begin(PLACE)
    stream.is_watched.value, stream.has_started, stream.reached = watched_at_last, True, 1
    log.end(entry)
    log.flush(is_last=True)
    assert (stream.sent(Kind.HOST_RANGE, "amount"), stream.stamps) == ([(flags,)], events)
    assert stream.sent(Kind.STREAM_RANGE, "start_ns") == [(entry.start_ns,)] * events
