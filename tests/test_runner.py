"""`kerntrace run` stays out of the script's way. No GPU is needed."""

import os
import re
import signal
import stat
import subprocess
import sys

import pytest

import kerntrace
from kerntrace.supervisor.processes import Life, life_of
from tests.support.commands import cli, python, write

pytestmark = pytest.mark.usefixtures("no_gpu")


def heed_the_keyboard():
    """A shell starts a background job with these ignored, and kerntrace would leave them so."""
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


def start(tmp_path, text, *options, stdin=None):
    """Start a script, and wait for its first line."""
    write(tmp_path / "s.py", text)
    run = subprocess.Popen(
        [sys.executable, "-m", "kerntrace", "run", *options, "s.py"],
        cwd=tmp_path,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=heed_the_keyboard,
    )
    return run, run.stdout.readline()


@pytest.mark.parametrize("target", [["app/main.py"], ["-m", "app.main"], ["-mapp"], ["app"]])
def test_scripts_and_modules_behave_as_under_python(tmp_path, monkeypatch, target):
    write(tmp_path / "site" / "sitecustomize.py", "WHOSE = 'mine'")
    path = f"{tmp_path / 'site'}:{os.environ.get('PYTHONPATH', '')}"
    monkeypatch.setenv("PYTHONPATH", path.strip(":"))
    text = """
        import multiprocessing, pickle, sitecustomize, sys
        class Own:
            def __init__(self, value): self.value = value
        if __name__ == "__main__":
            print(sys.argv, sys.path, __file__, input(), sitecustomize.WHOSE, pickle.dumps(Own(1)))
            print([name for name in sys.modules if "kerntrace" in name])
            # A spawned worker cannot import a package's __main__.
            for method in ("fork", "spawn")[: 1 if "__main__" in __file__ else 2]:
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(Own, (method,)).value)
            raise ValueError("the script's own")
        """
    for name in ("main.py", "__main__.py"):
        write(tmp_path / "app" / name, text)
    command, options = (*target, "-o", "x", "--help", "-m", "--"), {"status": 1, "input": "typed"}
    ours, theirs = (
        run(*command, cwd=tmp_path, **options)
        for run in (lambda *a, **k: cli("run", *a, **k), python)
    )
    assert "fork" in ours.stdout
    assert ours.stdout == theirs.stdout
    assert re.fullmatch(
        re.escape(theirs.stderr) + "kerntrace: no trace .* no GPU .*\n", ours.stderr
    )


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("import sys; sys.exit(7)", 7),
        ("import os; os._exit(3)", 3),
        ("import ctypes; ctypes.string_at(0)", -signal.SIGSEGV),
        ("import os; os.kill(os.getpid(), 9)", -signal.SIGKILL),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_it_exits_as_the_script_did_and_keeps_what_was_recorded(tmp_path, text, status):
    before = "import kerntrace, time\nwith kerntrace.range('before'): pass\ntime.sleep(0.3)"
    write(tmp_path / "s.py", f"{before}\n{text}")
    assert "1 host range" in cli("run", "s.py", cwd=tmp_path, status=status).stderr
    assert (tmp_path / "s.pftrace").exists()


@pytest.mark.parametrize(
    ("words", "name", "output"),
    [
        (["--", "sh", "-c", '"$0" s.py; echo $1', sys.executable, "--auto"], "sh", "ran\n--auto\n"),
        (["--", "s.py"], "s", "ran\n"),
        (["--", "./tool"], "tool", "ran\n"),
        (["-m", "s"], "s", "ran\n"),
    ],
)
def test_any_command(tmp_path, words, name, output):
    write(tmp_path / "s.py", "import kerntrace\nwith kerntrace.range('x'): print('ran')")
    write(tmp_path / "tool", f"#!/bin/sh\n'{sys.executable}' s.py").chmod(0o755)
    assert cli("run", *words, cwd=tmp_path).stdout == output
    assert (tmp_path / f"{name}.pftrace").exists()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "name a SCRIPT"),
        (["-m"], 2, "name a SCRIPT"),
        (["sh"], 2, "write: kerntrace run -- sh"),
        (["--", "no-such-command"], 2, "does not exist"),
        (["--timeout", "nan", "s.py"], 2, "number of seconds"),
        (["--hang-after=0", "s.py"], 2, "number of seconds"),
        (["--budget", "nan", "s.py"], 2, "percentage from 0.001 to 100"),
        (["--budget=0", "s.py"], 2, "percentage from 0.001 to 100"),
        (["--count=0", "s.py"], 2, "not in the range"),
        (["--budget=2%", "--timeout=5", "s.py"], 2, "--timeout needs each one probed"),
        (["--all", "--skip=1", "s.py"], 2, "leave it out to use --skip"),
        (["--range=", "s.py"], 2, "takes a range's name"),
        (["--standby", "--route=ptx", "s.py"], 2, "--standby works with neither"),
        (["--auto=all", "s.py"], 2, "'waits', 'warps'"),
        (["s.py", "s.ktrace"], 1, "also the input"),
        (["s.py", "--read=s.ktrace"], 1, "also the input"),
        (["-o", "{rank}.pftrace", "s.py"], 1, "use {host} or {pid}"),
    ],
)
def test_bad_input(tmp_path, words, status, message):
    write(tmp_path / "s.py", "print('ran')")
    write(tmp_path / "s.ktrace", "precious")
    done = cli("run", *words, cwd=tmp_path, status=status)
    assert (message in done.stderr, done.stdout) == (True, "")
    assert (tmp_path / "s.ktrace").read_text() == "precious"


@pytest.mark.parametrize(
    ("variables", "asked", "written"),
    [
        ({"SLURM_PROCID": "3"}, "{rank}-{x}", "3-{x}"),
        ({"NODE_RANK": "1"}, "{rank}", "1"),
        ({"RANK": "2", "SLURM_PROCID": "0", "WORLD_SIZE": "4"}, "t", "t.rank2"),
        ({"RANK": "0", "WORLD_SIZE": "1"}, "t", "t"),
        ({}, "{host}.{pid}", "HOST.PID"),
    ],
)
def test_output_names(tmp_path, variables, asked, written):
    write(tmp_path / "s.py", "import kerntrace, os\nwith kerntrace.range('x'): print(os.getppid())")
    done = cli("run", "-o", f"{asked}.pftrace", "s.py", cwd=tmp_path, env=os.environ | variables)
    written = written.replace("HOST", os.uname().nodename).replace("PID", done.stdout.strip())
    assert [path.stem for path in tmp_path.glob("*trace")] == [written] * 2


def test_two_runs_at_once_do_not_share_an_output(tmp_path):
    text = "import kerntrace, os, time\nwith kerntrace.range('x'): print(flush=True)\n"
    text += "while not os.path.exists('go'): time.sleep(0.01)"
    (first, _), (second, _) = start(tmp_path, text), start(tmp_path, text)
    (tmp_path / "go").touch()
    assert "another run" not in first.communicate()[1]
    assert "another run is writing s.pftrace" in second.communicate()[1]
    assert {path.name for path in tmp_path.glob("*.ktrace")} == {
        "s.ktrace",
        f"s.{second.pid}.ktrace",
    }


def test_timeout_ends_even_workers_that_ignore_sigterm(tmp_path):
    text = """
        import kerntrace, os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if worker := os.fork():
            print(worker, flush=True)
        with kerntrace.range("forever"):
            time.sleep(60)
        """
    run, worker = start(tmp_path, text, "--timeout=1.5")
    errors = run.communicate(timeout=30)[1]
    assert (run.returncode, life_of(int(worker))) == (124, Life.GONE)
    assert "reached its --timeout of 1.5 s" in errors
    assert (tmp_path / "s.pftrace").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR2])
def test_a_script_may_take_its_time_over_a_signal(tmp_path, number):
    text = f"""
        import signal, time
        signal.signal({int(number)}, lambda *_: (time.sleep(2.3), print("saved"), exit(5)))
        time.sleep(0.2); print(flush=True); time.sleep(60)
        """
    run, _ = start(tmp_path, text, "--timeout=50", "--hang-after=0.1")
    run.send_signal(number)
    assert (run.communicate(timeout=30)[0], run.returncode) == ("saved\n", 5)


def test_on_standby_sigusr2_switches_recording_and_does_not_reach_the_script(tmp_path):
    text = """
        import kerntrace
        print(flush=True)
        while name := input():
            with kerntrace.range(name): pass
            print(flush=True)
        """
    run, _ = start(tmp_path, text, "--standby", stdin=subprocess.PIPE)
    assert f"kill -USR2 {run.pid}" in run.stderr.readline()
    for name, answer in zip("abcd", ["records", "stands by"] * 2, strict=True):
        print(name, file=run.stdin, flush=True)
        run.stdout.readline()
        run.send_signal(signal.SIGUSR2)
        assert answer in run.stderr.readline()
    run.communicate("\n", timeout=60)
    assert run.returncode == 0
    assert kerntrace.load(tmp_path / "s.ktrace").activity["name"].to_pylist() == ["b", "d"]


def test_sigusr1_writes_a_snapshot_and_the_script_goes_on(tmp_path):
    text = """
        import kerntrace, os, time
        with kerntrace.range("x"): pass
        time.sleep(1); print(flush=True)
        while not os.path.exists("s.pftrace"): time.sleep(0.01)
        print("saw it")
        """
    run, _ = start(tmp_path, text)
    run.send_signal(signal.SIGUSR1)
    output, errors = run.communicate(timeout=30)
    assert (output, run.returncode) == ("saw it\n", 0)
    assert (errors.count("Wrote s.pftrace"), errors.count("this is a snapshot")) == (2, 1)


def test_if_kerntrace_is_killed_the_script_goes_on_and_the_recording_opens(tmp_path):
    text = """
        import kerntrace, os, time
        with kerntrace.range("before"): parent = os.getppid()
        while not os.path.exists("s.ktrace"): time.sleep(0.01)
        time.sleep(0.2); print(os.path.dirname(os.environ["KERNTRACE_SOCKET"]), flush=True)
        while os.getppid() == parent: time.sleep(0.01)
        with kerntrace.range("after"): kerntrace.pause(); kerntrace.resume()
        print("finished")
        """
    run, _ = start(tmp_path, text)
    run.kill()
    assert run.communicate(timeout=30) == ("finished\n", "")
    assert re.search(
        "1 host range.*cut short", cli("export", "s.ktrace", cwd=tmp_path).stderr, re.S
    )


def test_only_its_user_can_reach_the_supervisor_and_nonsense_does_no_harm(tmp_path):
    text = """
        import kerntrace, os, socket
        address = os.environ["KERNTRACE_SOCKET"]
        print(os.stat(os.path.dirname(address)).st_mode, flush=True)
        for nonsense in (b"hello", b"[]", b'{"do": "dance", "pid": 1}'):
            with socket.socket(socket.AF_UNIX) as link:
                link.connect(address); link.sendall(nonsense + b"\\n"); assert not link.recv(1)
        with kerntrace.range("x"): pass
        """
    run, mode = start(tmp_path, text)
    errors = run.communicate(timeout=30)[1]
    assert (stat.S_IMODE(int(mode)), run.returncode) == (0o700, 0)
    assert ("1 host range" in errors, "Traceback" in errors) == (True, False)


def test_a_script_with_a_bom_and_crlf_in_an_awkward_folder(tmp_path):
    script = tmp_path / "dé jà" / "my script.py"
    script.parent.mkdir()
    text = "import kerntrace\nwith kerntrace.range('é'): print('é')\n"
    script.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert cli("run", script, cwd=script.parent).stdout == "é\n"
    assert script.with_suffix(".pftrace").exists()


def test_a_run_within_a_run_does_not_inherit_cupti(tmp_path):
    write(tmp_path / "s.py", "import os; print('CUDA_INJECTION64_PATH' in os.environ)")
    inner = sys.executable, "-m", "kerntrace", "run"
    assert cli("run", "--", *inner, "--no-cupti", "s.py", cwd=tmp_path).stdout == "False\n"
    assert cli("run", "--", *inner, "s.py", cwd=tmp_path).stdout == "True\n"
