"""The decoder as a plain loop over records: the oracle for the one in C.

Times are left in ticks of the timer. Ranges whose length is a guess have no times.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import groupby

from kerntrace.recording.sites import Kind
from tests.support.reading import pieces_of

START, EXIT, PAYLOAD, PAYLOAD_HIGH, BLOCK_X, BLOCK_YZ, GRID = range(1, 8)


@dataclass(eq=False)
class Event:
    lane: int
    position: int
    number: int
    tick: int
    cycle: int
    lanes: int
    size: int
    bits: int
    identity: tuple = None
    site: object = None
    gap: int = 0
    stretch: int = 0
    gaps_before: int = 0


@dataclass
class Decoded:
    ranges: Counter = field(default_factory=Counter)
    marks: Counter = field(default_factory=Counter)
    warps: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    kept: int = 0
    lost: int = 0


def decode(recording):
    sites = {
        module.first_kernel_id + index: module.sites
        for module in recording.modules
        for index in range(len(module.kernels))
    }
    result = Decoded()
    for _, pieces in groupby(pieces_of(recording), lambda each: (each.source, each.ring // 32)):
        events, written = [], {}
        for piece in pieces:
            events += _read_piece(recording, piece)
            written[piece.ring] = piece.position + len(piece.words)
        if any(site.kind is Kind.WAIT for table in sites.values() for site in table):
            _borrow_cycles(events)
        events = _usable(events, sites)
        result.kept += sum(event.size for event in events)
        result.lost += sum(written.values()) - sum(event.size for event in events)
        for warp in (warps := _warps(events)):
            is_live = bool(recording.checkpoints) and warp is warps[-1]
            _decode_warp(warp, result, is_live and all(each.number != EXIT for each in warp))
    return result


def _read_piece(recording, piece):
    position, records = piece.position, []
    for index, word in enumerate(piece.words):
        high = ((word >> 32) - (position + index) * 8 * 0x55555400) % 2**32
        is_good = word and high >> 30 == 0
        records.append((high >> 18, high % 2**18, word % 2**32) if is_good else (0, 0, 0))
    latest = recording.sources[piece.source].timer_origin_ns + piece.drained_ns
    latest = (latest + 30 * 10**9) // 32
    events, fragment, bad_in_a_row = [], [], 0

    def close(identity):
        for event in fragment:
            event.identity = identity if event.lane == 0 else None
        fragment.clear()

    identity = None
    for index, (number, rest, low) in enumerate(records):
        following = [record[0] for record in records[index + 1 : index + 4]]
        bad_in_a_row = bad_in_a_row + 1 if number == 0 else 0
        if number == START or bad_in_a_row == 5:
            close(None)
        earlier = zip(
            records[max(index - 3, 0) : index][::-1], (BLOCK_YZ, BLOCK_X, EXIT), strict=False
        )
        if number == 0 and any(record[0] == tag for record, tag in earlier):
            number = GRID
        if number == BLOCK_X and following[:2] == [BLOCK_YZ, GRID]:
            (_, kernel, yz), (_, _, grid) = records[index + 1 : index + 3]
            identity = (low, yz, grid, kernel >> 1 << 5 | rest >> 1 & 31)
        elif number == GRID and (identity or index + 1 < len(records)):
            close(identity)
            identity = None
        elif number in (START, EXIT) or number >= 16:
            size, bits = 1, 0
            if number >= 16 and following[:1] == [PAYLOAD]:
                size, bits = 2, records[index + 1][2]
                if following[1:2] == [PAYLOAD_HIGH]:
                    size, bits = 3, bits | records[index + 2][2] << 32
            if number == EXIT and following == [BLOCK_X, BLOCK_YZ, GRID]:
                size = 4
            tick = latest - (latest - low) % 2**32
            lane, lanes = piece.ring % 32, (rest >> 13) + 1
            event = Event(lane, position + index, number, tick, rest % 2**13, lanes, size, bits)
            events.append(event)
            fragment.append(event)
    close(piece.identity)
    return events


def _mark_gaps(events):
    expected, stretch = defaultdict(int), defaultdict(int)
    for event in sorted(events, key=lambda event: (event.lane, event.position)):
        event.gap = event.position - expected[event.lane]
        stretch[event.lane] += event.gap > 0
        event.stretch, expected[event.lane] = stretch[event.lane], event.position + event.size


def _borrow_cycles(events):
    for _, group in groupby(events, lambda event: (event.lane, event.tick)):
        group = list(group)
        timed = [event for event in group if event.cycle or event.number < 16]
        cycle = timed[0].cycle if timed else None
        for event in group:
            event.cycle = cycle = event.cycle if event in timed else cycle


def _in_time_order(events):
    first_cycle = {}
    for event in events:
        if event.cycle is not None:
            first_cycle.setdefault(event.tick, event.cycle)

    def within(event):
        return (
            8192 if event.cycle is None else (event.cycle - first_cycle[event.tick] + 4096) % 8192
        )

    return sorted(events, key=lambda event: (event.tick, within(event)))


def _usable(events, sites):
    main = [event for event in events if event.identity and event.identity[3] >> 5 in sites]
    _mark_gaps(main)
    ordered = _in_time_order(main + [event for event in events if event.lane])
    upcoming, before, usable = main[::-1], None, []
    for event in ordered:
        if event.lane == 0:
            before = upcoming.pop()
        else:
            after = upcoming[-1] if upcoming else None
            if before is None or (after and after.gap and _is_new_warp(before, after)):
                continue
            event.identity = before.identity
        table = sites[event.identity[3] >> 5]
        if event.number - 16 < len(table):
            event.site = table[event.number - 16] if event.number >= 16 else None
            usable.append(event)
    _mark_gaps(usable)
    return usable


def _is_new_warp(before, after):
    return after.number == START or before.number == EXIT or before.identity != after.identity


def _warps(events):
    warps, before, gaps = [], None, 0
    for event in events:
        gaps += event.gap > 0
        event.gaps_before = gaps
        if not warps or (event.lane == 0 and (before is None or _is_new_warp(before, event))):
            warps.append([])
        before = event if event.lane == 0 else before
        warps[-1].append(event)
    return warps


def _payload(event):
    payload = event.site.payload
    return event.bits if payload and event.size == 1 + payload.records else None


def _decode_warp(events, result, is_live):
    x, yz, _, who = events[0].identity
    warp = (x, yz & 0xFFFF, yz >> 16, who & 31)
    result.warps[(*warp, events[0].tick, None if is_live else events[-1].tick)] += 1
    by_name = defaultdict(list)
    for event in events:
        if event.site and event.site.kind is Kind.MARK:
            result.marks[(*warp, event.site.name, event.tick, event.lanes, _payload(event))] += 1
        elif event.site and event.site.kind in (Kind.BEGIN, Kind.END):
            by_name[event.site.name].append(event)
        elif event.site and event.site.kind is Kind.WAIT:
            later = (each for each in events[events.index(event) + 1 :] if each.lane == event.lane)
            end = next(later, None)
            ticks = (event.tick, end.tick) if end and not end.gap else None
            result.waits[(*warp, event.site.name, ticks, event.lanes)] += 1
    for name, markers in by_name.items():
        for status, marker, end in _pair(markers):
            ticks = (marker.tick, end.tick) if end else (None, None)
            result.ranges[(*warp, name, status, *ticks, marker.lanes, _payload(marker))] += 1


def _pair(markers):
    stacks, paired, open_lanes = defaultdict(list), set(), 0
    for event in markers:
        if open_lanes == 0:
            stacks.clear()
        stack = stacks[event.lane, event.stretch]
        if event.site.kind is Kind.BEGIN:
            stack.append(event)
            open_lanes += event.lanes
            continue
        open_lanes = max(open_lanes - event.lanes, 0)
        if stack and (begin := stack.pop()).lanes == event.lanes:
            paired |= {begin, event}
            yield "complete", begin, event

    rest = [event for event in markers if event not in paired]
    lanes, last_end, used = defaultdict(list), {}, set()
    for event in rest:
        stack = lanes[event.gaps_before]
        if event.site.kind is Kind.BEGIN:
            stack += [event] * event.lanes
            continue
        for _ in range(min(event.lanes, len(stack))):
            last_end[stack.pop()] = event
            used.add(event)
    for previous, event in zip([None, *rest], rest, strict=False):
        if event in last_end:
            if last_end.get(previous) is not last_end[event] or previous.lane == event.lane:
                yield "split", event, last_end[event]
        elif event not in used:
            yield "end missing" if event.site.kind is Kind.BEGIN else "begin missing", event, None
