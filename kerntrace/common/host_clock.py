"""The clock that all of a run's processes share. client/helper/protocol.c reads the same one."""

import time


def host_clock_ns() -> int:
    """Read the time since boot, which no time service steps and no suspend stops."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)
