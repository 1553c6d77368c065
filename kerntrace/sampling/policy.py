"""Which launch to sample next, and how much a run may have recorded by when.

Nothing here knows of a GPU or reads a clock, so a day's run can be simulated.
"""

from __future__ import annotations

import math
import random

import numpy as np

from kerntrace.common.arrays import Array
from kerntrace.ring_layout import NO_SMS, TURN_SMS

_SECOND_NS, _MINUTE_NS = 10**9, 60 * 10**9
LOOK_NS = 250_000_000  # between two looks at the counts, unless the host is busy
# Shares of the room. A run's length is not known, so each doubling of it gets the same.
_AT_ONCE, _IN_THE_FIRST_MINUTE, _FOR_EACH_DOUBLING = 0.05, 0.05, 0.05
# In place of no picks: a stratum with none comes before one with a hundred times its GPU time.
_NO_PICKS = 0.01
_LEAST_PATIENCE_NS, _MOST_PATIENCE_NS = _SECOND_NS, 30 * _SECOND_NS
_MOST_OVERFLOWS = 2
_PICKS_TO_PLAN_FOR = 8  # of each stratum, in the first minute
_RECORD_BYTES, _RECORDS_IN_A_NS = 2, 20  # as a recording holds them; in a launch yet to be picked
_MOST_SIFTED = 1 / 4  # of the rings' room, as a launch fills them unevenly
_SOON_NS = 10 * _MINUTE_NS
_HABITS = np.dtype(
    [
        ("passed_over", "i8"),
        ("last_ns", "i8"),  # when it was last seen to be launched
        ("patience_ns", "i8"),  # after which it is taken to be no longer in use
        ("burst", "i8"),  # the most launches between two looks, of late
        ("overflows", "i8"),  # on the fewest SMs that it can have
        ("has_overflowed", "?"),  # on any
        ("records", "i8"),  # of its last pick, had that been on every SM
    ]
)


def allowance(ns: int) -> float:
    """The share of their room that picks may have taken, this long after sampling began."""
    minutes = max(ns, 0) / _MINUTE_NS
    doublings = math.log2(max(minutes, 1))
    return _AT_ONCE + _IN_THE_FIRST_MINUTE * min(minutes, 1) + _FOR_EACH_DOUBLING * doublings


def is_on_course(recorded: int, ns: int, cap: int) -> bool:
    """Whether a run that has recorded so many bytes in this time is going to reach its cap."""
    return 2 * recorded >= cap or (8 * recorded >= cap and recorded * _SOON_NS >= cap * ns)


def turn_for(stride: int, number: int) -> int:
    """A turn for one SM in so many. As the number goes up, every SM has its own."""
    return NO_SMS - sum(1 << sm for sm in range(number % stride, TURN_SMS, stride))


def stride_of(turn: int) -> int:
    return TURN_SMS // max(TURN_SMS - (turn & NO_SMS).bit_count(), 1)


def rest_after(probed_ns: int, budget_percent: float) -> int:
    """How long to probe nothing, so that the budget holds even if probes took all that time."""
    return round(probed_ns * (100 / budget_percent - 1))


class Picker:
    """Chooses among one process's strata, which are its gate's rows."""

    def __init__(self, chance: random.Random) -> None:
        self._chance, self._habits = chance, np.zeros(0, _HABITS)
        self.looked_ns = -LOOK_NS

    def is_time_to_look(self, now: int) -> bool:
        return now - self.looked_ns >= LOOK_NS

    def look(self, now: int, passed_over: Array) -> None:
        """It takes in new rows at once, and their counts when it is time."""
        if fresh := len(passed_over) - len(self._habits):
            self._habits = np.append(self._habits, np.zeros(fresh, _HABITS))
        if not self.is_time_to_look(now):
            return
        habits = self._habits
        added = passed_over - habits["passed_over"]
        # A late look must not make gaps or bursts seem longer.
        gap_ns = self.looked_ns + LOOK_NS - habits["last_ns"]
        gap_ns[(added == 0) | (habits["passed_over"] == 0)] = 0
        burst = np.ceil(added * min(2 * LOOK_NS / max(now - self.looked_ns, 1), 1))
        patience_ns = np.maximum(habits["patience_ns"], 2 * gap_ns)
        habits["patience_ns"] = np.clip(patience_ns, _LEAST_PATIENCE_NS, _MOST_PATIENCE_NS)
        habits["burst"] = np.maximum(habits["burst"] - habits["burst"] // 4 * (added > 0), burst)
        habits["last_ns"][added > 0], habits["passed_over"] = now, passed_over
        self.looked_ns = now

    def choose(self, now: int, picks: Array, mean_ns: Array) -> tuple[int, int] | None:
        """Give a row, and how many more of its launches to pass over first.

        Picks are shared out like seats, in proportion to GPU time. A host may queue a whole step
        at once, so the launch is drawn from two such bursts, and not from the next moment.
        """
        habits = self._habits
        is_wanted = self._is_in_use(now) & (habits["overflows"] < _MOST_OVERFLOWS)
        if not is_wanted.any():
            return None
        claim = habits["passed_over"] * mean_ns / (picks + _NO_PICKS)
        row = int(np.argmax(np.where(is_wanted, claim, -1)))
        return row, self._chance.randrange(2 * int(habits["burst"][row]))

    def gives_up(self, now: int, row: int, waited_ns: int) -> bool:
        """Whether a ticket is not worth waiting for. If so, that row's next is due sooner."""
        habit = self._habits[row]
        if self._is_in_use(now)[row] and waited_ns < 4 * habit["patience_ns"]:
            return False
        habit["burst"] = max(habit["burst"] // 8, 1)
        return True

    def stride(self, now: int, row: int, mean_ns: float, room: float) -> int:
        """Every SM is kept if there is room for that, and otherwise as many as fit."""
        records = self._records(row, mean_ns)
        picks = _PICKS_TO_PLAN_FOR * max(int(self._is_in_use(now).sum()), 1)
        excess = records * _RECORD_BYTES * picks / max(room * allowance(_MINUTE_NS), 1)
        return min(1 << math.ceil(math.log2(max(excess, 1))), TURN_SMS)

    def fits_the_rings(self, row: int, mean_ns: float, room: int) -> bool:
        """Whether every SM can safely run its probes, even if only some are kept."""
        has_overflowed = self._habits["has_overflowed"][row]
        return not has_overflowed and self._records(row, mean_ns) <= _MOST_SIFTED * room

    def note_pick(self, row: int, records: int, *, overflowed: bool, can_thin: bool) -> None:
        """A launch that overflows empty rings would only do so each time."""
        self._habits["records"][row] = 1 << 60 if overflowed else records
        self._habits["overflows"][row] += overflowed and not can_thin
        self._habits["has_overflowed"][row] |= overflowed

    def _records(self, row: int, mean_ns: float) -> float:
        return float(self._habits["records"][row]) or mean_ns * _RECORDS_IN_A_NS

    def _is_in_use(self, now: int) -> Array:
        habits = self._habits
        is_recent: Array = now - habits["last_ns"] <= habits["patience_ns"]
        return is_recent & (habits["passed_over"] > 0)
