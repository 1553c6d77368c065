"""Hands one trace to Perfetto's UI, over loopback."""

from __future__ import annotations

import contextlib
import errno
import getpass
import json
import os
import secrets
import shutil
import socket
import sys
import threading
import webbrowser
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, urlencode, urlsplit

import click

from kerntrace.cli.options import PERFETTO_PORT
from kerntrace.errors import KerntraceError
from kerntrace.perfetto.view import View, read_view

_LOOPBACK = "127.0.0.1"


def show_in_browser(trace: Path, ui: str, port: int, *, launch: bool) -> None:
    """Return once the trace has been fetched."""
    has_browser = launch and port == PERFETTO_PORT and _has_browser()
    with _listen(trace, origin_of(ui), port, may_move=not has_browser) as server:
        url = f"http://{_LOOPBACK}:{PERFETTO_PORT}{server.secret_path}"
        link = link_to(ui, read_view(trace), url=url)
        if has_browser:
            threading.Thread(target=webbrowser.open_new_tab, args=(link,), daemon=True).start()
            click.echo("Opening it in your browser. If nothing happens, open this:", err=True)
        else:
            forward = f"{PERFETTO_PORT}:{_LOOPBACK}:{server.server_port}"
            click.echo(
                f"If your browser is on another machine, first run this there:\n"
                f"  ssh -N -L {forward} {_user()}{socket.gethostname()}\nThen open:",
                err=True,
            )
        click.echo(link, err=True)
        click.echo("Waiting for the UI to fetch the trace; Ctrl-C gives up.", err=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        with contextlib.suppress(KeyboardInterrupt):
            server.has_served.wait()
        server.shutdown()


def _has_browser() -> bool:
    """Whether a graphical browser can start. With no display, `webbrowser` takes a text one."""
    return sys.platform != "linux" or any(
        map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
    )


def _user() -> str:
    try:
        return f"{getpass.getuser()}@"
    except (KeyError, OSError):
        return ""


def origin_of(ui: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(ui)
        if parts.scheme in ("http", "https") and parts.netloc:
            return f"{parts.scheme}://{parts.netloc}"
    raise KerntraceError(
        f"{ui!r} is not the address of a UI; write one like https://ui.perfetto.dev"
    )


def link_to(ui: str, view: View | None, **query: object) -> str:
    groups = "^[CG]PU[^>]*$"
    if view:
        query |= {"visStart": view.start_ns, "visEnd": view.end_ns}
        groups += f"|SM ({'|'.join(map(str, view.sms))})$"
    commands = [{"id": "dev.perfetto.ExpandTracksByRegex", "args": [groups]}]
    query["startupCommands"] = json.dumps(commands, separators=(",", ":"))
    return f"{ui.rstrip('/')}/#!/?{urlencode(query, quote_via=quote, safe=':/')}"


class _Server(ThreadingHTTPServer):
    def __init__(self, trace: Path, origin: str, port: int) -> None:
        super().__init__((_LOOPBACK, port), _Handler)
        self.trace, self.origin, self.has_served = trace, origin, threading.Event()
        # Other users of the machine can reach loopback too.
        name = "".join(each if each.isascii() and each.isalnum() else "_" for each in trace.stem)
        self.secret_path = f"/{secrets.token_hex(12)}/{name}.pftrace"

    def handle_error(self, *_: object) -> None:
        """A browser that hangs up can try again."""


def _listen(trace: Path, origin: str, port: int, *, may_move: bool) -> _Server:
    try:
        return _Server(trace, origin, port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        if may_move:
            return _Server(trace, origin, 0)
        raise KerntraceError(
            f"port {port} is taken, and Perfetto's UI reads from no other; end what uses it, or "
            f"choose {trace} in the UI by hand"
        ) from None


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_OPTIONS(self) -> None:
        self._answer({"Access-Control-Allow-Private-Network": "true"})

    def do_GET(self) -> None:
        with self.server.trace.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if self._answer(
                {"Content-Length": str(size), "Content-Type": "application/octet-stream"}
            ):
                shutil.copyfileobj(file, self.wfile)
                self.server.has_served.set()

    def _answer(self, headers: dict[str, str]) -> bool:
        if not secrets.compare_digest(self.path.encode(), self.server.secret_path.encode()):
            self.send_error(HTTPStatus.NOT_FOUND)
            return False
        self.send_response(HTTPStatus.OK)
        headers |= {"Access-Control-Allow-Origin": self.server.origin, "Cache-Control": "no-store"}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        return True

    def log_message(self, *_: object, **__: object) -> None:
        pass
