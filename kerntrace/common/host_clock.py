"""The clock that all of a run's processes share. client/helper/activity.c reads the same one."""

import time


def host_clock_ns() -> int:
    """It is never set, and runs on through a suspend."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)
