"""Samples a capture's launches from inside the process, where there is no `kerntrace run`."""

from __future__ import annotations

import os

from kerntrace.config import LaunchChoice, RunSettings
from kerntrace.device.collector import Collector
from kerntrace.frontends import gate
from kerntrace.recording.launch_log import LaunchLog
from kerntrace.recording.writer import RecordingWriter
from kerntrace.sampling.kernel_times import guess_ns
from kerntrace.sampling.sampler import Sampler


class OwnSampler:
    """A capture's builds take no turns, so each pick has every SM."""

    def __init__(self, writer: RecordingWriter, collector: Collector, budget: float) -> None:
        settings = RunSettings(launches=LaunchChoice(budget_percent=budget))
        self._sampler = Sampler(writer, settings, collector.pulse_of, guess_ns, may_thin=False)
        opened = self._sampler.open_gate(os.getpid())
        assert opened
        self._gate = opened
        gate.use_table(opened.share())
        self._sampler.start()

    def stand_open(self, *, is_open: bool) -> None:
        self._gate.head["stands_open"] = is_open

    def log(self) -> LaunchLog:
        return self._sampler.log_of(self._gate)

    def close(self) -> None:
        gate.drop_table()
        self._sampler.stop()
        self._sampler.close_gate(self._gate)
