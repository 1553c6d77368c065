"""Assembles probes from the sequences in instrument/probes.ptx."""

from __future__ import annotations

import struct
from collections.abc import Callable

from kerntrace import ring_layout
from kerntrace.compiler.ptx.markers import Operand
from kerntrace.compiler.sequences import read_sequences
from kerntrace.config import ProbeConfig
from kerntrace.recording.sites import PayloadType
from kerntrace.ring_layout import RECORD_BYTES, Tag

_CONSTANTS = {
    "CONTROL_ENTRY_BYTES": ring_layout.CONTROL_ENTRY_BYTES,
    "CYCLE_MASK": (1 << ring_layout.CYCLE_BITS) - 1,
    "FIRST_CURSOR": ring_layout.CONTROL_BYTES + ring_layout.IDENTITY_BYTES,
    "FIRST_GRID": ring_layout.CONTROL_BYTES + ring_layout.GRID_AT,
    "FIRST_MARK": ring_layout.CONTROL_BYTES + ring_layout.MARK_AT,
    "IDENTITY_BYTES": ring_layout.IDENTITY_BYTES,
    "LANES": ring_layout.LANES,
    "LAP_FACTOR": hex(ring_layout.LAP_FACTOR),
    "LAST_TURN_SM": ring_layout.TURN_SMS - 1,
    "ONE_LANE": 1 << ring_layout.LANES_SHIFT,
    "ROW_BYTES": ring_layout.ROW_BYTES,
    "STOPPED": hex(ring_layout.STOPPED),
    "TICK_SHIFT": ring_layout.TICK_SHIFT,
    "TRAILER_BYTES": ring_layout.TRAILER_RECORDS * RECORD_BYTES,
    "TURN_AT": ring_layout.TURN_AT,
    "WARP_BITS": ring_layout.WARP_BITS,
    "WARP_MASK": (1 << ring_layout.WARP_BITS) - 1,
}


def sequence(name: str, **parameters: object) -> str:
    return read_sequences("probes.ptx")[name].substitute(_CONSTANTS, **parameters)


def fenced(code: str) -> str:
    """Set added code apart, for whoever reads the instrumented PTX."""
    return f"\n\t// kerntrace {{\n{code}\t// kerntrace }}\n"


def declare_link() -> str:
    words = struct.unpack("<4I", ring_layout.LINK_SIGNATURE)
    return sequence("link", signature=", ".join(map(hex, words)))


def attach(config: ProbeConfig) -> str:
    code = sequence("read_link")
    for number, spans in (("number_block", config.blocks), ("number_sm", config.sms)):
        if spans:
            tests = (sequence("within", first=first, more=last - first) for first, last in spans)
            code += sequence(number) + "".join(tests) + sequence("unless_chosen")
    return code + sequence("take_turn") * config.takes_turns + sequence("attach")


def by_lane_zero(name: str) -> str:
    return sequence("lane_zero", among="%kt_on") + sequence(name)


def use_operand(operand: Operand) -> str:
    wide = operand.type.records == 2
    if operand.is_payload:
        return sequence("hold64" if wide else "hold32", value=operand.register)
    return sequence(
        "keep",
        value=operand.register,
        bits=64 if wide else 32,
        words="{%kt_r0, %kt_r1}" if wide else "%kt_r0",
        last_word="%kt_r1" if wide else "%kt_r0",
    )


def read_time(*, with_cycles: bool) -> str:
    return sequence("clock") if with_cycles else sequence("timer", tick="%kt_tick")


# From the fields of a run's first record, the code that chooses its leader and adds its lanes.
Lead = Callable[[int], str]


def lead_lowest(guard: str) -> Lead:
    narrow, among = (sequence("narrow", guard=guard), "%kt_p") if guard else ("", "%kt_on")
    return lambda fields: sequence("active") + narrow + sequence("lead", among=among, fields=fields)


def lead_lane_zero(fields: int) -> str:
    return _lead_alone("%kt_lane_zero", "", fields, ring_layout.LANES)


def lead_waiting_lane(guard: str) -> Lead:
    return lambda fields: _lead_alone("%kt_waiting", guard, fields, 1)


def _lead_alone(leader: str, guard: str, fields: int, lanes: int) -> str:
    fields = (fields + (lanes << ring_layout.LANES_SHIFT)) & 0xFFFFFFFF
    return sequence("lead_alone", leader=leader, guard=guard or leader, fields=fields)


class ProbeRun:
    """The records that one lane writes in a straight line, between two updates of its cursor."""

    def __init__(self, lead: Lead) -> None:
        self.records = 0
        self._lead = lead
        self._first_fields = 0
        self._has_trailer = False

    def timer_event(self, site: int, tick: str) -> str:
        return self._event("timer_event", site, tick=tick)

    def event(self, site: int, payload: PayloadType | None = None) -> str:
        """Record an event, at the time of the last clock read."""
        code = self._event("event", site)
        if payload:
            code += self._data(Tag.PAYLOAD, "%kt_payload_low")
            if payload.records == 2:
                code += self._data(Tag.PAYLOAD_HIGH, "%kt_payload_high")
        return code

    def trailer(self) -> str:
        """Record the warp's identity. Nothing but `publish` may follow."""
        self._has_trailer = True
        return (
            sequence("lane_zero", among="%kt_leader")
            + sequence("trailer")
            + self._data(Tag.BLOCK_X, "%kt_x", extra="%kt_r3", writer="%kt_p")
            + self._data(Tag.BLOCK_YZ, "%kt_yz", extra="%kt_who", writer="%kt_p")
            + self._data(Tag.GRID, "%kt_grid", writer="%kt_p")
            + sequence("skip_trailer")
        )

    def publish(self, *, lane_zero_can_wait: bool) -> str:
        records = self.records - (ring_layout.TRAILER_RECORDS if self._has_trailer else 0)
        name = "publish_side" if lane_zero_can_wait and not self._has_trailer else "publish"
        return sequence(name, size=records * RECORD_BYTES)

    def _event(self, name: str, site: int, **parameters: str) -> str:
        code = ""
        # The lead adds the number of lanes, and the record holds one less.
        fields = self._fields(site, -1 << ring_layout.LANES_SHIFT)
        if not self.records:
            self._first_fields, code = fields, self._lead(fields)
        code += sequence(name, difference=(fields - self._first_fields) & 0xFFFFFFFF, **parameters)
        return code + self._store("%kt_leader")

    def _data(self, tag: Tag, value: str, extra: str = "0", writer: str = "%kt_leader") -> str:
        code = sequence("data", value=value, extra=extra, fields=self._fields(tag, 1))
        return code + self._store(writer)

    def _fields(self, site: int, low_bits: int) -> int:
        lap = self.records * RECORD_BYTES * ring_layout.LAP_FACTOR
        return ((site << ring_layout.SITE_SHIFT) + low_bits + lap) & 0xFFFFFFFF

    def _store(self, writer: str) -> str:
        self.records += 1
        return sequence("store", offset=(self.records - 1) * RECORD_BYTES, writer=writer)
