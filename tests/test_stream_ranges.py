"""Host ranges' slices on streams, worked out from CUPTI's rows."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

from kerntrace.api.results import Trace
from kerntrace.decode.activity import settle
from kerntrace.decode.stream_ranges import NO_GAPS, ActivityGaps
from kerntrace.recording.contents import STORED_ACTIVITY
from kerntrace.recording.format import QUEUES_WORK, Cut, Process, RangeFlag
from kerntrace.recording.format import ActivityKind as Kind
from kerntrace.recording.reader import read_recording
from tests.support import scene_checks
from tests.support.commands import ROOT

NEVER = 1 << 62
# For each real recording, the slices that only its events give, and those that only CUPTI does.
REAL = {
    "half_a_minute.v1": ([], []),
    "workers.v1": ([], []),
    "paused.v1": ([], []),
    "relay.v1": (["that took 301532599"], []),  # it queued nothing
    "streams.v1": (["around the capture"], []),  # nor did this
    "steps.v1": ([], ["step"] * 4),  # on the second stream too
    "variety.v1": (["work"] * 3, ["work"] * 3),  # these began on one stream, and used another
    "variety.v3": (["work"] * 3, ["work"] * 3),
}


def read_real(name):
    return read_recording(ROOT / "tests" / "data" / f"{name}.ktrace")


def without_events(recording):
    """The same run, as it would be recorded with no events."""
    rows = recording.activity[recording.activity["kind"] != Kind.STREAM_RANGE]
    for row in rows:
        name = recording.names[int(row["name"])]
        if row["kind"] == Kind.HOST_RANGE and name.line and not row["is_open"]:
            row["amount"] = RangeFlag.DERIVED
        elif row["kind"] == Kind.CALL and "Synchronize" not in name.text:
            row["amount"] = QUEUES_WORK
    return dataclasses.replace(recording, activity=rows)


def both_ways(recording):
    """Its slices by events and by CUPTI, each by process, range and stream."""
    return [
        {
            (row["pid"], row["correlation"], row["track"]): row
            for row in settle(each.activity)
            if row["kind"] == Kind.STREAM_RANGE
        }
        for each in (recording, without_events(recording))
    ]


@pytest.mark.parametrize("name", REAL)
def test_against_the_events_of_real_recordings(name):
    recording = read_real(name)
    timed, derived = both_ways(recording)
    assert REAL[name] == tuple(
        [recording.names[int(one[key]["name"])].text for key in one if key not in other]
        for one, other in ((timed, derived), (derived, timed))
    )
    work = recording.activity[recording.activity["kind"] <= Kind.MEMSET]
    for key in timed.keys() & derived.keys():
        event, ours = timed[key], derived[key]
        assert not ours["is_open"]
        # An event is queued after the host's time is taken, so it can only come later.
        assert all(ours[end] <= event[end] + event["amount"] for end in ("start_ns", "end_ns"))
        own = work[(work["pid"] == key[0]) & (work["track"] == key[2])]
        held, surely_held, maybe_held = (
            (row["start_ns"] - slack <= own["start_ns"]) & (own["end_ns"] <= row["end_ns"] + slack)
            for row, slack in ((ours, 0), (event, -event["amount"]), (event, event["amount"]))
        )
        assert held.any()
        assert (surely_held <= held).all()
        assert (held <= maybe_held).all()


def test_how_much_later_the_real_events_were():
    lateness = [
        [timed[key][end] - derived[key][end] for end in ("start_ns", "end_ns")]
        for timed, derived in map(both_ways, map(read_real, REAL))
        for key in timed.keys() & derived.keys()
    ]
    assert len(lateness) == 62
    assert (np.median(np.abs(lateness), axis=0) // 1000).tolist() == [175, 43]


def test_on_a_busy_real_stream_the_two_agree_within_their_errors():
    """There, the GPU decides an event's time, and not how long the host took to queue it."""
    timed, derived = both_ways(read_real("streams.v1"))
    for key in list(derived)[-2:]:
        assert 0 < timed[key]["end_ns"] - derived[key]["end_ns"] < 2000
    # These waited for the default stream, which no row shows.
    timed, derived = both_ways(read_real("steps.v1"))
    held_up = [key for key in timed if derived[key]["amount"]]
    assert len(held_up) == 3
    for key in held_up:
        latest_ns = derived[key]["start_ns"] + derived[key]["amount"]
        assert abs(timed[key]["start_ns"] - latest_ns) < timed[key]["amount"]


@pytest.mark.parametrize("name", REAL)
def test_the_scenes_pass_their_checks_with_no_events(name):
    trace = Trace(without_events(read_real(name)))
    assert scene_checks.has_derived_slices(trace)
    getattr(scene_checks, f"check_{name.partition('.')[0]}")(trace)


def test_gaps_come_from_the_recording():
    recording = read_real("workers.v1")
    first, second = sorted(recording.pids)
    assert ActivityGaps.of(recording) == NO_GAPS
    recording.processes[first] = Process(first, "", None, has_lost_activity=True)
    assert ActivityGaps.of(recording) == ActivityGaps(last_of=frozenset([first]))
    recording.cut, recording.lacks_activity = Cut(activities=5, activity_until_ns=77), True
    assert ActivityGaps.of(recording) == ActivityGaps(77, frozenset([first, second]))
    recording.files[0].damage[100] = 8
    assert ActivityGaps.of(recording).until_ns == NEVER


class Timeline:
    """Made-up rows."""

    def __init__(self):
        self.rows, self.numbers = [], itertools.count(1)

    def add(self, kind, start, end, track, number=None, **fields):
        row = dict.fromkeys(("pid", "device", "amount", "graph", "is_open"), 0) | fields
        number = number or next(self.numbers)
        row.update(kind=kind, start_ns=start, end_ns=end, track=track, correlation=number)
        self.rows.append(row)
        return number

    def range(self, start, end, flags=RangeFlag.DERIVED, thread=1, **fields):
        return self.add(Kind.HOST_RANGE, start, end, thread, amount=flags, **fields)

    def launch(self, at, *work, thread=1, **fields):
        """Each piece of work is a stream, a start and an end."""
        number = self.add(Kind.CALL, at, at + 2, thread, amount=QUEUES_WORK)
        for stream, start, end in work:
            self.add(Kind.KERNEL, start, end, stream, number, **fields)

    def settled(self, gaps=NO_GAPS):
        table = np.zeros(len(self.rows), STORED_ACTIVITY)
        for name in self.rows[0]:
            table[name] = [row[name] for row in self.rows]
        rows = settle(table, gaps)
        return rows[rows["kind"] == Kind.STREAM_RANGE]

    def slices(self, gaps=NO_GAPS):
        return self.settled(gaps)[["track", "start_ns", "end_ns", "amount", "is_open"]].tolist()


@pytest.fixture
def timeline():
    return Timeline()


def test_a_slice_waits_for_earlier_work_and_the_outer_comes_first(timeline):
    timeline.launch(0, (7, 5, 100))
    inner, outer = timeline.range(11, 19), timeline.range(10, 20)
    timeline.launch(12, (7, 101, 200))
    timeline.range(30, 40)  # empty
    timeline.range(9, 50, is_open=1)
    assert timeline.slices() == [(7, 100, 200, 0, 0)] * 2
    assert timeline.settled()["correlation"].tolist() == [outer, inner]


def test_another_threads_work_counts_on_the_stream_that_this_one_last_used(timeline):
    timeline.launch(0, (7, 3, 5))
    timeline.range(10, 20)
    timeline.launch(12, (7, 15, 200), thread=2)
    timeline.launch(15, (8, 18, 90), thread=2)
    assert timeline.slices() == [(7, 10, 200, 0, 0)]


def test_a_graph_ends_with_its_last_branch(timeline):
    timeline.range(10, 20)
    timeline.launch(12, (7, 15, 30), (9, 15, 80), graph=1)
    assert timeline.slices() == [(7, 10, 80, 0, 0), (9, 10, 80, 0, 0)]


def test_work_that_never_ended_leaves_the_slice_open(timeline):
    timeline.range(10, 20)
    timeline.launch(12, (7, 15, 30))
    timeline.launch(16)
    assert timeline.slices() == [(7, 10, 30, 0, 1)]
    timeline.launch(40, (7, 45, 50))  # so it had ended by then, if it was on this stream
    assert timeline.slices() == [(7, 10, 30, 15, 0)]


def test_gaps_widen_the_error_or_leave_the_slice_open(timeline):
    timeline.range(10, 20)
    timeline.launch(12, (7, 60, 70))
    assert timeline.slices(ActivityGaps(until_ns=40)) == [(7, 10, 70, 30, 0)]
    assert timeline.slices(ActivityGaps(last_of=frozenset([0]))) == [(7, 10, 70, 0, 1)]


def test_a_range_that_began_before_a_window_may_have_waited_until_its_first_work(timeline):
    number = timeline.range(10, 20, RangeFlag.DERIVED | RangeFlag.SENT_OPEN)
    timeline.launch(12, (7, 60, 70))
    assert timeline.slices() == [(7, 10, 70, 50, 0)]
    timeline.rows.insert(0, timeline.rows[0] | {"end_ns": 11, "amount": 0, "is_open": 1})
    assert timeline.slices() == [(7, 10, 70, 0, 0)]
    assert timeline.settled()["correlation"].tolist() == [number]


@pytest.mark.parametrize(("stream", "start", "error"), [(7, 100, 3), (1, 10, 90)])
def test_a_slice_that_an_event_ended_gets_its_beginning(timeline, stream, start, error):
    """Once CUPTI has gone, the event's stream may have another number."""
    timeline.launch(0, (7, 5, 100))
    number = timeline.range(10, 200, RangeFlag.DERIVED_BEGIN)
    timeline.add(Kind.STREAM_RANGE, 10, 300, stream, number, amount=3)
    assert timeline.slices() == [(stream, start, 300, error, 0)]


def plain_slices(rows, gaps):
    """The plain loop, for one process."""
    calls = {row["correlation"]: row for row in rows if row["kind"] == Kind.CALL}
    work = [dict(row) for row in rows if row["kind"] <= Kind.MEMSET]
    for each in work:
        number, start = each["correlation"], each["start_ns"]
        each["stream"] = each["device"], each["track"]
        if call := calls.get(number):
            each.update(thread=call["track"], earliest=call["start_ns"], latest=call["end_ns"])
            each["queued"] = (call["start_ns"] + call["end_ns"]) // 2
        else:
            before = [call["start_ns"] for key, call in calls.items() if key < number]
            earliest = min(max(before, default=-NEVER), start)
            each.update(thread=None, earliest=earliest, latest=start, queued=start)
        if each["graph"]:
            each["end_ns"] = max(node["end_ns"] for node in work if node["correlation"] == number)
    unanswered = [
        call["start_ns"]
        for number, call in calls.items()
        if call["amount"] and all(each["correlation"] != number for each in work)
    ]

    def reach(stream, ns, lacks_past):
        own = [each for each in work if each["stream"] == stream]
        reached = max([ns] + [each["end_ns"] for each in own if each["queued"] <= ns])
        soonest = max([ns] + [each["end_ns"] for each in own if each["latest"] <= ns])
        latest = min([NEVER] + [each["start_ns"] for each in own if each["earliest"] > ns])
        answered = max([-NEVER] + [each["earliest"] for each in own if each["latest"] <= ns])
        lacks_last = latest == NEVER and rows[0]["pid"] in gaps.last_of
        if not (lacks_past or lacks_last or any(answered < at <= ns for at in unanswered)):
            ends = [each["end_ns"] for each in work if each["earliest"] <= ns]
            latest = min(latest, max([gaps.until_ns, *ends]))
        return reached, soonest, max(reached, latest)

    for row in rows:
        if row["kind"] != Kind.HOST_RANGE or not row["amount"]:
            continue
        inside = [each for each in work if row["start_ns"] < each["queued"] <= row["end_ns"]]
        streams = {each["stream"] for each in inside if each["thread"] == row["track"]}
        own = [each for each in work if each["thread"] == row["track"]]
        earlier = [each for each in own if each["queued"] <= row["start_ns"]]
        if earlier and not streams:
            earlier.sort(key=lambda each: (each["queued"], each["start_ns"]))
            streams = {earlier[-1]["stream"]} & {each["stream"] for each in inside}
        for stream in streams:
            start, low, high = reach(stream, row["start_ns"], row["amount"] & RangeFlag.SENT_OPEN)
            end, end_low, end_high = reach(stream, row["end_ns"], False)
            bounds = (min(high, end_high), start), (end_high, end)
            error = max(start - low, end - end_low, *(a - b for a, b in bounds if a < NEVER))
            yield row["pid"], row["correlation"], *stream, start, end, error, end_high == NEVER


def simulate(timeline, pid, dice, loss):
    """Run threads against streams that wait for each other. Return what events would have read."""
    streams = [(0, 7), (0, 8), (1, 7)]
    free_at, truth, now = dict.fromkeys(streams, 0), {}, 0
    opened, last_start = {thread: [] for thread in (1, 2, 3)}, 0
    for _ in range(120):
        now += dice.randint(1, 30)
        thread, action = dice.choice(list(opened)), dice.random()
        reached = {stream: max(now, ns) for stream, ns in free_at.items()}
        if action < 0.2:
            opened[thread].append((now, reached))
        elif action < 0.45 and opened[thread]:
            start, begun = opened[thread].pop()
            flags = dice.choice(
                [0, *[RangeFlag.DERIVED] * 5, RangeFlag.DERIVED | RangeFlag.SENT_OPEN]
            )
            number = timeline.range(start, now, flags, thread, pid=pid)
            truth |= {(pid, number, *each): (begun[each], reached[each]) for each in streams}
        elif action < 0.5:
            waiter, other = dice.sample(streams, 2)
            free_at[waiter] = max(free_at[waiter], free_at[other])
        elif action < 0.55:
            timeline.add(Kind.CALL, now, now + 50, thread, pid=pid)  # it synchronises
        else:
            span = now - dice.randint(0, 1), now + dice.randint(1, 40)
            number = timeline.add(Kind.CALL, *span, thread, amount=QUEUES_WORK, pid=pid)
            if dice.random() < loss:
                timeline.rows.pop()
            used = dice.sample(streams, dice.choice([1, 1, 1, 2]))
            start = max(reached[each] for each in used)
            for device, track in used:
                start = last_start = max(start, last_start) + dice.randint(1, 5)
                end, kind = start + dice.randint(1, 90), dice.choice(list(Kind)[:3])
                fields = {"pid": pid, "device": device, "graph": len(used) - 1}
                if dice.random() >= loss:
                    timeline.add(kind, start, end, track, number, **fields)
                free_at |= {each: max(free_at[each], end) for each in used}
            # Otherwise, a range may begin or end during the call.
            now += dice.choice([0, 40])
    return truth


COLUMNS = ["pid", "correlation", "device", "track", "start_ns", "end_ns", "amount", "is_open"]


@pytest.mark.parametrize("seed", range(40))
def test_random_timelines_against_the_plain_loop(timeline, seed):
    dice = random.Random(seed)
    for pid in (5, 5 + (1 << 22)):  # as a merge numbers them
        timeline.numbers = itertools.count(1)
        simulate(timeline, pid, dice, loss=dice.choice([0, 0.2]))
    gaps = dice.choice([NO_GAPS, ActivityGaps(900, frozenset([5])), ActivityGaps(NEVER)])
    dice.shuffle(timeline.rows)
    expected = [
        each
        for pid in (5, 5 + (1 << 22))
        for each in plain_slices([row for row in timeline.rows if row["pid"] == pid], gaps)
    ]
    assert expected
    assert sorted(timeline.settled(gaps)[COLUMNS].tolist()) == sorted(expected)


@pytest.mark.parametrize("seed", range(40))
def test_a_slices_error_covers_the_truth_and_slices_nest(timeline, seed):
    truth = simulate(timeline, 5, random.Random(seed), loss=0)
    slices = timeline.settled()[COLUMNS].tolist()
    assert slices
    for *key, start, end, error, is_open in slices:
        true_start, true_end = truth[tuple(key)]
        assert max(abs(start - true_start), abs(end - true_end)) <= error
        assert not is_open
    threads = {
        row["correlation"]: row["track"] for row in timeline.rows if row["kind"] == Kind.HOST_RANGE
    }
    for first, second in itertools.combinations(slices, 2):
        if (threads[first[1]], *first[2:4]) == (threads[second[1]], *second[2:4]):
            assert second[5] <= first[5] or first[5] <= second[4]
