"""Owns the rings of every process under `kerntrace run`, and writes the recording."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections import Counter

from kerntrace import protocol
from kerntrace.errors import KerntraceError
from kerntrace.supervisor.activity_feed import read_feed
from kerntrace.supervisor.follower import Follower
from kerntrace.supervisor.run_state import RunState
from kerntrace.supervisor.traced_process import TracedProcess


class Supervisor:
    def __init__(self, listener: socket.socket, run: RunState) -> None:
        self.run, self._listener = run, listener
        self._links: list[tuple[socket.socket, threading.Thread]] = []
        # A process has one link from Python, and one from what nvcc built.
        self._processes: dict[int, TracedProcess] = {}
        self._link_counts: Counter[int] = Counter()
        self._lock = threading.Lock()
        self.follower = Follower(
            run.writer, lambda: run.writer.is_behind or run.collector.is_pressed
        )
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        run.sampler.start()

    def stop(self, exit_status: int) -> None:
        """Drain the last records and end the recording, once the script has exited."""
        self.run.is_stopping = True
        with socket.socket(socket.AF_UNIX) as wake_up:
            wake_up.connect(self._listener.getsockname())
            self._acceptor.join()
        for link, _ in self._links:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        for _, thread in self._links:
            thread.join()
        self.run.sampler.stop()
        self.run.collector.stop()
        self.follower.stop()
        self.run.writer.close(exit_status)

    def snapshot(self) -> int:
        """Bring the recording up to date, and return its size."""
        self.run.collector.snapshot()
        self.run.sampler.log_counts()
        for process in list(self._processes.values()):
            process.note_alive(self.run.writer.now())
        return self.run.writer.flush()

    def _accept(self) -> None:
        while not self.run.is_stopping:
            link, _ = self._listener.accept()
            if self.run.is_stopping or protocol.peer_uid(link) not in (0, os.geteuid()):
                link.close()
                continue
            thread = threading.Thread(target=self._serve, args=(link,), daemon=True)
            self._links.append((link, thread))
            thread.start()

    def _serve(self, link: socket.socket) -> None:
        process = None
        try:
            with link, contextlib.suppress(OSError):
                request, received = protocol.receive_request(link)
                introduced = self.run.introduce(request["pid"], request.get("rank"))
                if request["do"] == "activity":
                    read_feed(link, introduced, self.run)
                    return
                process = self._join(introduced.pid)
                reply = protocol.send_grant if request.get("native") else protocol.send
                while True:
                    lent: list[int] = []
                    try:
                        reply(link, process.answer(request, received, lent), lent)
                    except KerntraceError as error:
                        reply(link, {"error": str(error)})
                    finally:
                        for descriptor in (*received, *lent):
                            os.close(descriptor)
                    request, received = protocol.receive_request(link)
        except protocol.ProtocolError:
            self.run.warn("a process sent what this kerntrace does not understand, and was cut off")
        finally:
            if process and self._leave(process.pid):
                process.release()
                if not self._processes:
                    self.follower.look_ahead()

    def _join(self, pid: int) -> TracedProcess:
        with self._lock:
            self._link_counts[pid] += 1
            return self._processes.setdefault(pid, TracedProcess(pid, self.run))

    def _leave(self, pid: int) -> bool:
        """Return whether that was its last link."""
        with self._lock:
            self._link_counts[pid] -= 1
            return not self._link_counts[pid] and bool(self._processes.pop(pid))
