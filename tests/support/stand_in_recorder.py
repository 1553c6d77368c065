"""What a front end needs of a run, with no supervisor behind it. A warning fails the test."""

import pytest

from kerntrace.config import Auto, ProbeConfig


class StandInRecorder:
    is_recording = takes_built_modules = True

    def __init__(self, kernels=()):
        self.config, self.own_work = ProbeConfig(kernels, auto=Auto.WAITS), []

    def attach(self, device):
        return 1 << 40 | device << 32, 64

    def add_module(self, table):
        return 1

    def leave_out(self, kernels):
        pass

    def show_own_work(self, work, began_ns):
        self.own_work.append(work)

    def warn(self, text):
        pytest.fail(text)
