"""Brings ending.py to each of its ends, and says what its recording must then hold."""

import os
import re
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

from tests.support.commands import ROOT, with_repository
from tests.support.rows import count

FAULTS = {"bad_address": "ILLEGAL_ADDRESS", "trap": "LAUNCH_FAILED|ILLEGAL", "assertion": "ASSERT"}
STATUSES = {
    **dict.fromkeys(FAULTS, 1),
    "segfault": -signal.SIGSEGV,
    "os_exit": 3,
    "ctrl_c": -signal.SIGINT,
    "sigterm": -signal.SIGTERM,
    "sigkill": -signal.SIGKILL,
    "timeout": 124,
}

# For each block and warp: the comment on its wait's line, and what it awaits.
STUCK = {
    "pipeline": {
        (5, 0): ("for room", "1 of 0x428, which lacks 1 of 4 arrivals"),
        **{(5, at): ("for data", "0 of 0x410, which lacks 1 of 1 arrival") for at in range(1, 5)},
    },
    "states": {
        (0, 0): ("", "0 of 0x400, which lacks 70,000 bytes"),
        (0, 1): ("", "1 of 0x408, which lacks 2 of 3 arrivals and 48 bytes"),
        (0, 2): ("", "0 of 0x410, which lacks 600 of 1,000 arrivals"),
        (0, 3): ("", "0 of 0x418, which lacks 6 of 7 arrivals"),
    },
}


def start(how, trace, *options):
    """Return once the kernel is under way, with the script's pid."""
    command = [sys.executable, "-m", "kerntrace", "run", "--auto", "--kernel=doomed", "-o", trace]
    run = subprocess.Popen(
        [*map(str, [*command, *options]), "tests/support/ending.py", how],
        cwd=ROOT,
        env=with_repository(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    line = run.stdout.readline()
    assert line, run.stderr.read()
    return run, int(line)


def end(how, trace, *options):
    run, script = start(how, trace, *options, *(["--timeout=12"] if how == "timeout" else []))
    began = time.monotonic()
    if how == "ctrl_c":
        time.sleep(0.3)
        os.killpg(run.pid, signal.SIGINT)
    elif how == "sigterm":
        run.terminate()
    elif how == "sigkill":
        os.kill(script, signal.SIGKILL)
    output, errors = run.communicate(timeout=40)
    assert (run.returncode, output) == (STATUSES[how], ""), errors
    return SimpleNamespace(stderr=errors, seconds=time.monotonic() - began)


def check_trace(trace, *, sees_loads=False):
    assert trace.lost == 0
    assert count(trace.marks, "name", "role") == {("last word", "helper"): 4}
    assert count(trace.ranges, "name", "role", "status") == {
        ("step", "producer", "complete"): 4 * 3,
        ("step", "consumer", "complete"): 4 * 2 * 3,
        ("stuck", "producer", "no_end"): 4,
        ("meet", "consumer", "no_end"): 4 * 2,
    }
    waits = count(trace.waits, "kind", "status")
    assert bool(waits.pop(("load", "complete"), 0)) == sees_loads
    assert waits == {("barrier", "no_end"): 4 * 2}
    assert count(trace.warps, "unfinished") == {True: 12, False: 4}


def check_report(text, how, *, sees_loads=False):
    is_fault = how in FAULTS
    ending = f"faulted with CUDA_ERROR_({FAULTS[how]})\\w*" if is_fault else "had not finished"
    time, unsure = ("", " or just past") if is_fault else (r", for [\d.]+ m?s", "")
    place = r"\(ending\.py:\d+\)"
    waiting = f"in{unsure} barrier wait {place}"
    after = f"after load wait {place}, " if sees_loads else ""
    stuck = f"{after}in `stuck` {place}"
    expected = [
        rf"Launch 0 \(doomed\) {ending}, with 12 warps left:",
        rf"  block 2, warp 1 \(producer\): {stuck}, payload 16{time}",
        rf"  blocks 0, 1 and 3, warp 1 \(producer\): {stuck}, payload 17{time}",
        r"  4 blocks, warp 0 \(helper\): exited",
        rf"  4 blocks, warps 2-3 \(consumer\): {waiting}, in `meet` {place}{time}",
    ]
    assert re.search("\n".join(expected) + "\n", text), text


def check_mbarriers(text, kernel):
    """`text` has a report on stuck.cu."""
    source, found = (ROOT / "tests/support/stuck.cu").read_text().splitlines(), {}
    line = r"block (\d), warps? (\d)(?:-(\d))?: in mbarrier wait \((.*?)\).*; awaits parity (.*)"
    for block, first, last, place, phase in re.findall(line, text):
        caller = source[int(place.rpartition(":")[2]) - 1].partition("// ")[2]
        for warp in range(int(first), int(last or first) + 1):
            found[int(block), warp] = caller, phase.replace("the mbarrier at ", "")
    assert found == STUCK[kernel], text
