"""Saves what `multiprocessing`'s workers have recorded, since they do not exit in the usual way.

A worker may import its GPU library only within a task, so both hooks also work from there.
"""

from __future__ import annotations

import functools
import multiprocessing
import sys
from typing import Any

from kerntrace.client import cupti


def finish_at_exit(util: Any) -> None:
    """A forked worker runs only multiprocessing's own exit handlers, and inherits none of them."""

    def register(_: object) -> None:
        util.Finalize(None, _finish, exitpriority=-1)

    register(None)
    util.register_after_fork(util, register)


def _finish() -> None:
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        if recorders := sys.modules.get("kerntrace.client.recorders"):
            recorders.at_exit()
        cupti.finish()


def flush_before_results(connection: Any) -> None:
    """A pool may kill its workers as soon as it has their results."""
    send = connection.Connection.send_bytes

    @functools.wraps(send)
    def flush_and_send(*arguments: Any, **keywords: Any) -> None:
        if "PoolWorker" in multiprocessing.current_process().name:
            if recorders := sys.modules.get("kerntrace.client.recorders"):
                recorders.host_log.flush()
            cupti.flush()
        send(*arguments, **keywords)

    connection.Connection.send_bytes = flush_and_send
