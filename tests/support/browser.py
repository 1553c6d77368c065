"""Perfetto's real UI and our page in Chromium, which can reach nothing but our own servers."""

import contextlib
import functools
import http.server
import itertools
import re
import shutil
import subprocess
import sys
import threading

from playwright.sync_api import sync_playwright

from tests.support.trace_processor import ui_folder

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
VIEW = """() => {
    const {start, end} = app.trace.timeline.visibleWindow.toTimeSpan();
    const open = app.trace.workspace.flatTracks.filter(each => each.expanded && each.hasChildren);
    return [Number(start), Number(end), open.map(each => each.name)];
}"""


class _Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_ui():
    handler = functools.partial(_Handler, directory=ui_folder())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def chromium(*rules):
    """It finds no host but those that the rules map."""
    rules = ", ".join([*rules, "MAP * ~NOTFOUND"])
    with sync_playwright() as playwright:
        arguments = [*_QUIET, f"--host-resolver-rules={rules}"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=arguments)
        yield browser
        browser.close()


def rule_for(ui):
    own = ui.removeprefix("http://")
    return f"MAP {own} {own}"


@contextlib.contextmanager
def open_report(browser, path, width=1280, height=800):
    """Any error of the page's, breach of its policy or request of its own fails the test."""
    viewport, problems = {"width": width, "height": height}, []
    with browser.new_context(viewport=viewport, service_workers="block") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda each: each.url == path.as_uri() or problems.append(each.url))
        page.goto(path.as_uri())
        assert not problems, problems
        yield page
    assert not problems, problems


@contextlib.contextmanager
def open_page(ui, link, trace_port, width=1400, height=2400):
    """The UI asks for port 9001, which is forwarded to `trace_port` as ssh would."""
    with chromium(f"MAP 127.0.0.1:9001 127.0.0.1:{trace_port}", rule_for(ui)) as browser:
        page = browser.new_page(
            viewport={"width": width, "height": height}, service_workers="block"
        )
        page.add_init_script("localStorage.cookieAck = 'true'")
        page.goto(link)
        page.get_by_text(re.compile(r"slot \d")).first.wait_for(timeout=90_000)
        yield page


def settle(page):
    for _ in range(3):  # each answer from the trace processor leads to more questions
        page.wait_for_timeout(500)
        page.evaluate("waitForPerfettoIdle()")


@contextlib.contextmanager
def kerntrace_serving(*arguments, **options):
    """Run a command that ends by serving a trace. Give it, its link and its port."""
    command = [sys.executable, "-m", "kerntrace", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            said = "".join(itertools.takewhile(lambda line: "Waiting" not in line, process.stderr))
            port = re.search(r"ssh -N -L 9001:127\.0\.0\.1:(\d+) \S", said)
            assert port, said
            yield process, re.search(r"^http.*", said, re.MULTILINE)[0], int(port[1])
        finally:
            process.kill()
