"""`kerntrace open`, in a real browser and against a local copy of Perfetto's UI."""

import http.client
import os
import re
import socket
import urllib.parse
from pathlib import Path

import pytest

import kerntrace
from kerntrace.cli import serving
from kerntrace.errors import KerntraceError
from tests.support import browser
from tests.support.commands import DATA, cli, write
from tests.support.rows import rows


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    connection.request("GET", path)
    return connection.getresponse()


def path_in(link):
    query = urllib.parse.parse_qs(link.partition("#!/?")[2])
    return query["url"][0].removeprefix("http://127.0.0.1:9001")


@pytest.mark.skipif(not browser.CHROMIUM, reason="needs Chromium")
@pytest.mark.parametrize("name", ["steps.v1", "deadlock.v2"])
def test_the_ui_shows_the_last_launch_with_a_few_sms_open(name):
    trace = kerntrace.load(DATA / f"{name}.ktrace")
    first, length = rows(trace.launches, "start_ns", "duration_ns")[-1]
    stuck = {f"SM {sm}" for sm, is_live in rows(trace.warps, "sm", "unfinished") if is_live}
    with browser.serve_ui() as ui:
        command = "open", DATA / f"{name}.ktrace", "--ui", ui, "--port=0"
        with browser.kerntrace_serving(*command) as (process, link, port):
            with browser.open_page(ui, link, port, width=900, height=1200) as page:
                browser.settle(page)
                start, end, expanded = page.evaluate(browser.VIEW)
            assert process.wait(10) == 0
    assert first - length / 10 < start <= first
    assert first + length <= end < first + 1.1 * length
    assert {each for each in expanded if each.startswith("SM")} == (stuck or {"SM 0", "SM 1"})


def test_it_serves_that_one_file_once_and_only_on_loopback(tmp_path):
    cli("export", DATA / "steps.v1.ktrace", "-o", "my é.pftrace", cwd=tmp_path)
    write(tmp_path / "other.pftrace", "private")
    with browser.kerntrace_serving("open", "my é.pftrace", "--port=0", cwd=tmp_path) as served:
        process, link, port = served
        assert link.startswith("https://ui.perfetto.dev/#!/?url=")
        listening = re.findall(rf"(\w+):{port:04X} \S+ 0A", Path("/proc/net/tcp").read_text())
        assert listening == ["0100007F"]
        folder = os.path.dirname(path_in(link))
        for path in ("/", "/my__.pftrace", f"{folder}/other.pftrace", f"{folder}/../other.pftrace"):
            assert get(port, path).status == 404
        answer = get(port, path_in(link))
        assert answer.getheader("Access-Control-Allow-Origin") == "https://ui.perfetto.dev"
        assert answer.read() == (tmp_path / "my é.pftrace").read_bytes()
        assert process.wait(10) == 0


def test_run_opens_its_trace_and_keeps_the_scripts_status(tmp_path):
    write(tmp_path / "s.py", "import kerntrace\nwith kerntrace.range('x'): pass\nexit(7)")
    environment = {
        name: value for name, value in os.environ.items() if not re.search("DISPLAY|BROWSER", name)
    }
    with browser.kerntrace_serving(
        "run", "--open", "s.py", cwd=tmp_path, env=environment
    ) as served:
        process, link, port = served
        assert get(port, path_in(link)).read() == (tmp_path / "s.pftrace").read_bytes()
        assert process.wait(10) == 7


def test_with_a_browser_it_opens_the_link_or_says_that_the_port_is_taken(tmp_path, monkeypatch):
    trace, fetched = write(tmp_path / "t.pftrace", "trace"), []
    monkeypatch.setenv("DISPLAY", ":0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(serving, "PERFETTO_PORT", port := taken.getsockname()[1])
        with pytest.raises(KerntraceError, match=f"port {port} is taken"):
            serving.show_in_browser(trace, "https://ui.perfetto.dev", port, launch=True)

    def open_new_tab(link):
        fetched.append(link)
        get(port, re.search(rf":{port}(/[^&]*)", link)[1]).read()

    monkeypatch.setattr(serving.webbrowser, "open_new_tab", open_new_tab)
    serving.show_in_browser(trace, "https://ui.perfetto.dev", port, launch=True)
    assert len(fetched) == 1
