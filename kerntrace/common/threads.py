"""A second thread for one piece of work, in a process that may be the user's.

A ThreadPoolExecutor cannot be used there. Once the main thread has ended, it can be neither
imported nor given work, though the program's other threads may go on for hours.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


@contextlib.contextmanager
def meanwhile(work: Callable[[], Result]) -> Iterator[Future[Result]]:
    """The work has ended when the block has. If no thread can be started, it is done first."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="kerntrace-meanwhile").start()
    except RuntimeError:
        run()
    try:
        yield future
    finally:
        future.exception()
