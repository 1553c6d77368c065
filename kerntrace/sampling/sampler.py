"""Leaves out whole launches and whole SMs, once a run would lose records or reach its size cap.

From then on each process has at most one pick under way, and gets its next ticket only when that
launch has been drained and written. So a pick starts on empty rings, and a slow disk or a busy
host means fewer picks. The program never waits for any of this.
"""

from __future__ import annotations

import random
import threading
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.config import DEFAULT_BUDGET_PERCENT, RunSettings
from kerntrace.device.drain import Pulse
from kerntrace.device.sieve import Sifted
from kerntrace.recording.launch_log import LaunchCount, LaunchLog, Onset, Pick, Stop, Stratum
from kerntrace.recording.writer import RecordingWriter
from kerntrace.ring_layout import TURN_SMS
from kerntrace.sampling.gate import SIFTED, Gate
from kerntrace.sampling.policy import (
    Picker,
    allowance,
    is_on_course,
    rest_after,
    stride_of,
    turn_for,
)

_CROWDED = "the rings were filling faster than they were drained"
_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.01, 0.05
_STILL_NS = 70_000_000  # by then, the drain has taken even a few records
_SILENCE_NS = 2 * 10**9  # after which a pick is taken to have left no warps
_SHARE_FOR_WHOLE_FIRSTS = 1 / 16  # of the cap, after which a new kernel starts on few SMs
_MOST_PICKS = 4096  # that fit the room, however small they are


@dataclass
class _Watched:
    """One process. Its pick goes from a `ticket`, to being `under_way`, to a rest."""

    gate: Gate
    picker: Picker
    picks: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # in the log, by row
    logged: list[Pick] = field(default_factory=list)
    announced: set[int] = field(default_factory=set)  # the rows that have had a ticket
    ticket: tuple[int, int] | None = None  # its row, and when it was issued
    under_way: tuple[int, int] | None = None  # its row, and when it was queued
    before: Pulse = field(default_factory=Pulse)
    expected_ns: int = 0  # the length of the launch that the last ticket was for
    can_thin: bool = True  # further than the last ticket asked for
    stride: int = 1  # that the last pick had
    rests_until_ns: int = 0


class Sampler:
    def __init__(
        self,
        writer: RecordingWriter,
        settings: RunSettings,
        pulse_of: Callable[[int], Pulse],
        mean_ns_of: Callable[[Array], Array],
        chance: random.Random | None = None,
        *,
        may_thin: bool = True,
        siftable: Container[int] = (),
    ) -> None:
        """`pulse_of` takes a pid, and `mean_ns_of` a gate's rows. `siftable` has kernels' ids."""
        self._writer, self._choice, self._cap = writer, settings.launches, settings.max_size
        self._needs_gates = self._choice.may_sample or bool(str(self._choice)) or settings.standby
        self._pulse_of, self._mean_ns_of, self._siftable = pulse_of, mean_ns_of, siftable
        self._may_thin = may_thin and not settings.config.cuts_launches
        self._chance = chance or random.Random()
        self._watched: tuple[_Watched, ...] = ()
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="kerntrace-sample", daemon=True)
        self._cause = "" if self._choice.budget_percent is None else "it was given a budget"
        self._onset: Onset | None = None
        self._stops, self._logged_stops, self._thins = deque[Stop](), list[Stop](), False
        self._room = self._spent = self._bytes_seen = 0
        if str(self._choice):
            writer.add_launch_log(LaunchLog(rule=str(self._choice)))

    @property
    def is_sampling(self) -> bool:
        return bool(self._cause)

    def open_gate(self, pid: int) -> Gate | None:
        """Give none if every launch is to be probed."""
        if not self._needs_gates:
            return None
        with self._lock:
            gate = Gate(pid, self._choice)
            self._watched += (_Watched(gate, Picker(self._chance)),)
            gate.head["is_sampling"] = self.is_sampling
        return gate

    def close_gate(self, gate: Gate) -> None:
        with self._lock:
            self._log_all([each for each in self._watched if each.gate is gate])
            self._watched = tuple(each for each in self._watched if each.gate is not gate)
        gate.close()

    def begin(self, cause: str) -> None:
        """The drain calls this, so it takes no lock and writes nothing."""
        has_launches = any(each.gate.head["used"][0] for each in self._watched)
        if self._choice.may_sample and has_launches and not self._cause:
            self._cause = cause
            for each in self._watched:
                each.gate.head["is_sampling"] = True

    def note_crowding(self, pid: int, has_stopped: bool) -> None:
        if has_stopped:
            self._stops.append(Stop(pid, self._writer.now()))
        self.begin(_CROWDED)

    def sifted_of(self, pid: int) -> Sifted:
        """The drain calls this too."""
        return next((each.gate.sifted for each in self._watched if each.gate.pid == pid), Sifted())

    def log_counts(self) -> None:
        with self._lock:
            self._log_all(list(self._watched))

    def log_of(self, gate: Gate) -> LaunchLog:
        """All that there is to say of one process so far, whether or not sampling has begun."""
        with self._lock:
            (own,) = (each for each in self._watched if each.gate is gate)
            onset, rows = self._log_onset(), gate.read()
            self._log_picks(own, rows)
            stops = [each for each in self._logged_stops if each.pid == gate.pid]
            counts, rule = _counts(gate, rows), str(self._choice)
            return LaunchLog(onset, counts, list(own.logged), rule, stops, self._thins)

    def start(self) -> None:
        if self._choice.may_sample:
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.ident is not None:
            self._thread.join()

    def step(self) -> None:
        writer = self._writer
        if writer.is_behind:
            self.begin("records were coming faster than they could be written")
        elif is_on_course(writer.record_bytes, writer.now(), self._cap):
            self.begin("the recording was on course to reach its size cap")
        with self._lock:
            if not (onset := self._log_onset()):
                return
            written = writer.record_bytes
            if any(each.under_way for each in self._watched):
                self._spent += written - self._bytes_seen
            self._bytes_seen, now = written, writer.now()
            is_tight = written >= self._cap * _SHARE_FOR_WHOLE_FIRSTS
            turn = self._turn(TURN_SMS if is_tight else 1, self._chance.randrange(TURN_SMS))
            for each in self._watched:
                each.gate.head["takes_new"] = 4 * written < 3 * self._cap
                each.gate.head["turn_of_new"] = turn
                self._advance(each, now, onset)

    def _turn(self, stride: int, number: int) -> int:
        if stride == 1 or not self._may_thin:
            return 0
        if not self._thins:
            self._thins = True
            self._writer.add_launch_log(LaunchLog(thins=True))
        return turn_for(stride, number)

    def _run(self) -> None:
        try:
            while not self._stopping.wait(_TICK_SECONDS if self._cause else _IDLE_TICK_SECONDS):
                self.step()
        except Exception as error:
            self._writer.add_note(f"sampling made no more picks after {error!r}; please report it")
            raise

    def _advance(self, own: _Watched, now: int, onset: Onset) -> None:
        if not (own.picker.is_time_to_look(now) or own.ticket or own.under_way):
            return
        rows = own.gate.read()
        own.picker.look(now, rows["passed_over"])
        self._log_picks(own, rows)
        if own.ticket and own.picker.gives_up(now, own.ticket[0], now - own.ticket[1]):
            own.gate.withdraw()
            own.ticket = None
        pulse = self._pulse_of(own.gate.pid)
        if not pulse.is_clear or now - pulse.moved_ns < _STILL_NS or not self._writer.is_idle:
            return
        if own.under_way:
            self._see_pick_out(own, now, pulse, onset)
        has_room = self._spent < self._room * allowance(now - onset.host_ns)
        is_free = not (own.ticket or own.under_way) and now >= own.rests_until_ns
        if is_free and has_room:
            self._issue_ticket(own, now, rows, pulse)

    def _see_pick_out(self, own: _Watched, now: int, pulse: Pulse, onset: Onset) -> None:
        assert own.under_way
        row, queued_ns = own.under_way
        if pulse.moved_ns >= queued_ns or now - queued_ns > _SILENCE_NS:
            # Ranks that wait for each other all pay for each one's pick.
            budget = onset.budget_percent / len(self._watched)
            # A long launch with few records keeps the rings moving for only part of its time.
            probed_ns = max(pulse.moving_ns - own.before.moving_ns, own.expected_ns)
            rest_ns = rest_after(probed_ns, budget)
            own.under_way, own.rests_until_ns = None, pulse.moved_ns + rest_ns
            own.picker.note_pick(
                row,
                (pulse.records - own.before.records) * own.stride,
                overflowed=pulse.overflows > own.before.overflows,
                can_thin=own.can_thin,
            )

    def _issue_ticket(self, own: _Watched, now: int, rows: Array, pulse: Pulse) -> None:
        mean_ns = self._mean_ns_of(rows)
        if choice := own.picker.choose(now, rows["picks"], mean_ns):
            row, more = choice
            own.expected_ns = int(mean_ns[row])
            if row not in own.announced:  # so that the scan keeps its launches apart
                own.announced.add(row)
                self._writer.add_launch_log(LaunchLog(counts=_counts_like(own.gate, rows, row)))
            own.ticket, own.before = (row, now), pulse
            room = self._room / len(self._watched)
            stride = own.picker.stride(now, row, own.expected_ns, room)
            # An odd step visits them all, and parts neighbours.
            turn = self._turn(stride, row + 5 * int(rows["picks"][row]))
            is_siftable = turn and int(rows["kernel"][row]) in self._siftable
            if is_siftable and own.picker.fits_the_rings(row, own.expected_ns, pulse.room):
                turn |= SIFTED
            own.can_thin = stride < TURN_SMS or bool(turn & SIFTED)
            own.gate.issue(row, int(rows["passed_over"][row]) + more, turn)

    def _log_onset(self) -> Onset | None:
        if self._cause and not self._onset:
            budget, written = self._choice.budget_percent, self._writer.record_bytes
            self._onset = Onset(self._writer.now(), self._cause, budget or DEFAULT_BUDGET_PERCENT)
            self._writer.add_launch_log(LaunchLog(self._onset))
            # A quarter of the cap is left for the timeline.
            self._room = max(self._cap * 3 // 4 - written, self._cap // 8)
        if stops := [self._stops.popleft() for _ in range(len(self._stops))]:
            self._writer.add_launch_log(LaunchLog(stops=stops))
            self._logged_stops += stops
        return self._onset

    def _log_picks(self, own: _Watched, rows: Array) -> None:
        logged = np.pad(own.picks, (0, len(rows) - len(own.picks)))
        own.picks = rows["picks"].copy()
        for number in np.flatnonzero(own.picks > logged).tolist():
            row = own.gate.table[number].copy()  # again, as its count is written last
            queued_ns = int(row["picked_ns"]) - self._writer.origin_ns
            turn, after = int(row["picked_turn"]), int(row["picked_after"])
            own.stride, is_sifted = stride_of(turn), int(bool(turn & SIFTED))
            pick = Pick(_stratum(own.gate, row), max(queued_ns, 0), after, own.stride, is_sifted)
            counts = _counts_like(own.gate, rows, number)
            self._writer.add_launch_log(LaunchLog(counts=counts, picks=[pick]))
            own.logged.append(pick)
            own.gate.withdraw()  # in case this pick took an earlier ticket, as that was given up
            own.ticket, own.under_way = None, (number, queued_ns)
            self._spent += self._room // _MOST_PICKS

    def _log_all(self, watched: list[_Watched]) -> None:
        if self._log_onset() or str(self._choice):
            for each in watched:
                self._log_picks(each, rows := each.gate.read())
                self._writer.add_launch_log(LaunchLog(counts=_counts(each.gate, rows)))


def _stratum(gate: Gate, row: Array) -> Stratum:
    return Stratum(gate.pid, int(row["kernel"]), int(row["size"]))


def _counts_like(gate: Gate, rows: Array, row: int) -> dict[Stratum, LaunchCount]:
    """The boundary and the helper may each have a row for one stratum."""
    is_alike = (rows["kernel"] == rows["kernel"][row]) & (rows["size"] == rows["size"][row])
    return _counts(gate, rows[is_alike])


def _counts(gate: Gate, rows: Array) -> dict[Stratum, LaunchCount]:
    counts: dict[Stratum, LaunchCount] = {}
    for row in rows:
        known = counts.get(stratum := _stratum(gate, row), (0, 0, 0))
        own = (int(row[name]) for name in LaunchCount._fields)
        counts[stratum] = LaunchCount(*map(sum, zip(known, own, strict=True)))
    return counts
