"""The supervisor's answers to one process, and what it keeps for it."""

from __future__ import annotations

import base64
import threading
import time
from typing import Any

import numpy as np
from isal import isal_zlib

from kerntrace.common.host_clock import host_clock_ns
from kerntrace.common.symbols import demangle, matches
from kerntrace.common.units import shortened
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.sass.closed import label_of
from kerntrace.compiler.table import describe_module
from kerntrace.config import ProbeConfig
from kerntrace.device import driver
from kerntrace.device.rings import Rings
from kerntrace.errors import DeviceError, KerntraceError, explain
from kerntrace.protocol import NEEDS_COMPILING, ProtocolError
from kerntrace.recording import format
from kerntrace.recording.format import Anchor, Checkpoint, Name, OwnWork, SourceInfo
from kerntrace.recording.launch_log import LaunchLog
from kerntrace.ring_layout import LAYOUT_VERSION
from kerntrace.sampling.gate import GATE_BYTES, Gate
from kerntrace.supervisor import processes
from kerntrace.supervisor.processes import Life
from kerntrace.supervisor.run_state import RunState
from kerntrace.supervisor.twins import COPIES_CONSTANTS, TwinMaker, file_of

Message = dict[str, Any]

_EXIT_WAIT_SECONDS = 2
_TEARDOWN_WAIT_SECONDS = 30  # a hung kernel takes the driver a while to stop


def _symbol_in(request: Message) -> str:
    return bytes.fromhex(request["symbol"]).decode(errors="replace")


class TracedProcess:
    def __init__(self, pid: int, run: RunState) -> None:
        self.pid, self._run, self._writer = pid, run, run.writer
        self._rings: dict[int, Rings] = {}  # by the number that the process gives the device
        self._relayed: dict[int, int] = {}  # the device of each source that it drains by itself
        self._faults: dict[int, str] = {}  # for each device that it has reported on
        self._is_paused = run.settings.paused
        self._lock = threading.Lock()
        self._received: list[int] = []
        self._lent: list[int] = []
        self._twins = TwinMaker(run.settings.config.taking_turns(run.settings.launches.may_sample))
        self._gate: Gate | None = None
        self._captures = 0

    def answer(self, request: Message, received: list[int], lent: list[int]) -> Message:
        """The file descriptors that are to go with the answer are added to `lent`."""
        if not (handle := getattr(self, f"_on_{request['do']}", None)):
            raise ProtocolError
        with self._lock:
            self._received, self._lent = received, lent
            reply = handle(request) or {}
            if self._gate:
                self._gate.head["stands_open"] = self._is_paused or self._captures > 0
            return reply

    def note_alive(self, ns: int) -> None:
        for source, device in list(self._relayed.items()):
            self._writer.add_checkpoint(Checkpoint(source, ns, self._faults.get(device, "")))

    def release(self) -> None:
        ended_ns = self._writer.now()
        self._twins.close()
        if self._gate:
            if self._run.switch:
                self._run.switch.leave(self._gate)
            self._run.sampler.close_gate(self._gate)
        for source, device in self._relayed.items():
            last = Checkpoint.at_exit(source, ended_ns, self._faults.get(device))
            self._writer.add_checkpoint(last)
        has_exited = bool(self._rings) and self._await_exit()
        for device, rings in self._rings.items():
            self._run.collector.close(rings, ended_ns, self._faults.get(device))
            if has_exited:
                self._run.spare_rings[rings.device].append(rings)

    def _await_exit(self) -> bool:
        """A process's kernels can run on for a moment after its socket has closed."""
        began = time.monotonic()
        while (life := processes.life_of(self.pid)) is not Life.GONE:
            patience = 0 if self._run.is_stopping else _EXIT_WAIT_SECONDS
            patience = _TEARDOWN_WAIT_SECONDS if life is Life.EXITING else patience
            if time.monotonic() - began >= patience:
                self._run.warn(
                    f"process {self.pid} is still running; what it does from now on is not traced"
                )
                return False
            time.sleep(0.002)
        return True

    def _on_attach(self, request: Message) -> Message:
        device = request["device"]
        self._is_paused = request.get("paused", self._is_paused)
        if device not in self._rings:
            try:
                rings = self._run.make_rings(request["uuid"])
            except DeviceError as error:
                return {"cannot_share": str(error)}
            try:
                self._run.collector.open(rings, self.pid, device, on=self._is_on)
            except KerntraceError:
                self._run.spare_rings[rings.device].append(rings)
                raise
            self._rings[device] = rings
            self._set_marks()
        rings = self._rings[device]
        with driver.on_device(rings.device):
            self._lent += [mapping.share() for mapping in rings.mappings]
        return {"sizes": [each.size for each in rings.mappings], "slots": rings.geometry.slots}

    def _on_add_module(self, request: Message) -> Message:
        return {"first_id": self._run.modules.add(request, self._writer)}

    def _on_link_built(self, request: Message) -> Message:
        """Register the table that `kerntrace nvcc` put in a module, as attach.c sends it."""
        table, config = request["table"], self._run.settings.config
        if table.get("layout") != LAYOUT_VERSION:
            self._run.warn(
                "a module runs untraced: a later kerntrace has built it; upgrade this one"
            )
            return {}
        for text in table["warnings"]:
            self._run.warn(text)
        self._run.left_out.update(table["left_out"])
        names = [kernel["name"] for kernel in table["kernels"]]
        if not any(matches(config.kernels, name) for name in names):
            self._run.left_out.update(names)
            return {}
        try:
            reply = self._on_attach(request)
            if "cannot_share" in reply:
                raise KerntraceError(
                    f"it needs rings that it can share, and {reply['cannot_share']}"
                )
            reply |= self._on_add_module(table)
        except KerntraceError as error:
            self._run.warn(f"{names[0]} runs untraced: {error}")
            return {}
        built = ProbeConfig.from_fields(table["only"])
        is_whole = all(matches(config.kernels, name) for name in names)
        # Only those SMs have rings.
        within = ", up to the last SM of --sms" if config.sms else ""
        if not is_whole or (built.blocks, built.sms) != (config.blocks, config.sms):
            self._run.warn(
                f"{names[0]} and its module record what they were built to "
                f"({str(built) or 'every warp'}), whatever this run's filter says{within}"
            )
        return reply

    def _on_twin(self, request: Message) -> Message:
        """Answer the driver's boundary, which sends the image that a kernel was loaded from."""
        run, symbol = self._run, _symbol_in(request)
        if not matches(run.settings.config.kernels, symbol):
            run.left_out.add(demangle(symbol))
            return {}
        try:
            if not self._received:
                raise KerntraceError("kerntrace has run out of file descriptors; raise ulimit -n")
            twin = self._twins.make(self._received[0], symbol)
            if twin is None:
                return {"sizes": [0, 0], "slots": 0, "first_id": NEEDS_COMPILING}
            for name, reason in twin.declined.items():
                run.leave_untouched(name, reason)
            if not twin.kernels:
                return {}
            reply = self._on_attach(request)
            if "cannot_share" in reply:
                raise KerntraceError(
                    f"it needs rings that it can share, and {reply['cannot_share']}"
                )
            reply |= self._on_add_module(describe_module(twin, Origin(absolute=True)))
            self._lent.append(file_of(twin, reply["slots"], reply["first_id"]))
        except (KerntraceError, OSError) as error:
            run.leave_untouched(demangle(symbol), explain(error))
            return {}
        if twin.constants[0]:
            run.note(COPIES_CONSTANTS)
        return reply

    def _on_gate(self, request: Message) -> None:
        if request["bytes"] != GATE_BYTES:
            raise ProtocolError
        try:
            if not self._gate:
                self._gate = self._run.sampler.open_gate(self.pid)
                self._set_marks()
                if self._gate and self._run.switch:
                    self._run.switch.join(self._gate)
                    self._switch_rings()
            self._lent += [self._gate.share()] if self._gate else []
        except OSError as error:
            self._run.warn(f"every launch of process {self.pid} is probed: {explain(error)}")

    def _on_switched_off(self, _: Message) -> None:
        self._run.note(
            "some launches that were left out could only have their probes switched off, as in an "
            "updated graph. What those still cost is in their times, and not in their slowdowns"
        )

    def _on_capture(self, request: Message) -> None:
        self._captures += 1 if request["begins"] else -1
        self._set_marks()

    def _on_launch_log(self, _: Message) -> Message:
        log = self._run.sampler.log_of(self._gate) if self._gate else LaunchLog()
        return log.as_fields()

    def _set_marks(self) -> None:
        if self._gate and self._run.settings.launches.may_sample:
            self._gate.head["lasting_turn"] = 0
            for rings in self._rings.values():
                self._run.collector.set_marks(rings, on=not self._captures)

    def _on_declined(self, request: Message) -> None:
        self._leave_untouched(request, request["reason"])

    def _on_closed(self, request: Message) -> None:
        self._leave_untouched(request, label_of(request["reason"]))

    def _on_compiled(self, _: Message) -> None:
        self._run.warn(
            "some kernels came only as PTX, which the driver has compiled again to be probed. That "
            "code may differ a little from the program's own; build it with -arch=sm_90"
        )

    def _on_missed(self, request: Message) -> None:
        name = shortened(demangle(_symbol_in(request)))
        self._run.note(f"some launches of {name} ran without probes: {request['reason']}")

    def _leave_untouched(self, request: Message, reason: str) -> None:
        if matches(self._run.settings.config.kernels, symbol := _symbol_in(request)):
            self._run.leave_untouched(demangle(symbol), reason)

    def _on_announce(self, request: Message) -> None:
        """Note the kernels of a file that `kerntrace nvcc` built, as the file is loaded."""
        run, about = self._run, request["about"]
        run.has_built_files = True
        for text in about["warnings"]:
            run.warn(text)
        names = {name for name in about["kernels"] if matches(run.settings.config.kernels, name)}
        run.left_out.update(set(about["kernels"]) - names)
        if new := sorted(names - run.expected_kernels):
            run.expected_kernels.update(new)
            self._writer.add_expected_kernels(new)

    def _on_set_up(self, request: Message) -> None:
        self._add_own_work(OwnWork.SET_UP, request)

    def _on_tuning(self, request: Message) -> None:
        self._add_own_work(OwnWork.TUNING, request)

    def _add_own_work(self, work: OwnWork, request: Message) -> None:
        if self._is_paused:
            return
        name = Name(work.name_id, work.value)
        row = format.host_range_row(name, request["thread"], request["start_ns"], host_clock_ns())
        self._writer.add_names([name])
        self._run.add_activity(self.pid, row)

    def _on_flush(self, request: Message) -> Message:
        self._writer.start()
        for rings in self._rings.values() if request["is_idle"] else ():
            self._run.collector.compare_clocks(rings)
        return {"path": str(self._writer.path.absolute()), "size": self._run.collector.flush()}

    def _on_add_activity(self, request: Message) -> None:
        data = isal_zlib.decompress(base64.b64decode(request["rows"]))
        rows = np.frombuffer(data, format.ACTIVITY)
        if request["names"]:
            self._writer.add_names([Name(*name) for name in request["names"]])
        self._run.add_activity(self.pid, rows, request["dropped"])

    def _on_set_paused(self, request: Message) -> None:
        self._is_paused = request["paused"]
        self._run.has_paused = True
        self._run.has_resumed |= not self._is_paused
        self._switch_rings()

    def _on_follow_switch(self, _: Message) -> None:
        if self._run.switch and self._gate:
            self._run.switch.follow(self._gate, self._switch_rings)

    def _switch_rings(self) -> None:
        for rings in self._rings.values():
            self._run.collector.switch(rings, on=self._is_on)
        if self._gate:  # that has given every SM its turn
            self._gate.head["lasting_turn"] = 0

    @property
    def _is_on(self) -> bool:
        switch = self._run.switch
        return not self._is_paused and (switch is None or switch.is_on(self.pid))

    def _on_leave_out(self, request: Message) -> None:
        self._run.left_out.update(request["kernels"])

    def _on_faults(self, request: Message) -> None:
        for device, fault in request["faults"]:
            self._faults[device] = self._faults.get(device) or fault

    def _on_warn(self, request: Message) -> None:
        self._run.warn(request["text"])

    # The rest come from client/relay.py.

    def _on_describe(self, _: Message) -> Message:
        return {"origin_ns": self._writer.origin_ns, "ring_size": self._run.settings.ring_size}

    def _on_new_source_id(self, _: Message) -> Message:
        return {"id": self._writer.new_source_id()}

    def _on_add_source(self, request: Message) -> None:
        self._writer.add_source(source := SourceInfo(**request["fields"]))
        self._relayed[source.id] = source.device
        if self._run.switch:
            self._run.warn(f"--standby cannot switch off the rings that process {self.pid} drains")

    def _on_add_anchor(self, request: Message) -> None:
        self._writer.add_anchor(Anchor(**request["fields"]))

    def _on_add_records(self, request: Message) -> None:
        with open(self._received[0], "rb", closefd=False) as file:
            file.seek(0)
            table = file.read(request["pieces"] * format.PIECE.itemsize)
            pieces, records = np.frombuffer(table, format.PIECE), np.frombuffer(file.read(), "<u8")
        self._writer.add_records(request["source"], request["since_ns"], pieces, records)

    def _on_note(self, request: Message) -> None:
        self._run.note(request["text"])
