"""`--operators` with the real PyTorch, on the CPU, over a stand-in for CUPTI."""

import importlib.util
import textwrap

import pytest

from tests.support.commands import python
from tests.support.rows import count, rows
from tests.support.scene_checks import where

pytestmark = [
    pytest.mark.front_ends,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch"),
]

STEP = """
    import torch
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
    optimiser = torch.optim.AdamW(layer.parameters())
    def scripted(x):
        with torch.autograd.profiler.record_function("scripted"):
            return x.cos()
    scripted, compiled = torch.jit.script(scripted), torch.compile(layer, backend="aot_eager")
    with torch.profiler.record_function("step"):
        y = layer(x)
        y = y.tanh()
        y = compiled(y)
        torch.cuda.nvtx.range_push("by hand"); torch.cuda.nvtx.range_pop()
        scripted(y).sum().backward()
        optimiser.step()
    print(layer.weight.view(torch.int32).tolist(), torch.cuda.is_initialized())
"""


@pytest.fixture
def run_torch(run, start_cupti):
    """The text's first line is the script's second."""
    return lambda text, *options: run(start_cupti + textwrap.dedent(text).lstrip("\n"), *options)


def test_operators_have_their_lines_forward_and_backward(run_torch, tmp_path):
    done, trace = run_torch(STEP, "--operators")
    (tmp_path / "plain.py").write_text(textwrap.dedent(STEP))
    assert done.stdout == python("plain.py", cwd=tmp_path).stdout
    operators = set(rows(where(trace.activity, kind="operator"), "name", "file", "line"))
    assert operators >= {
        (name, "script.py", line)
        for line, names in {
            11: ["aten::linear", "AddmmBackward0", "aten::mm"],
            12: ["aten::tanh", "TanhBackward0", "aten::tanh_backward"],
            13: ["CompiledFunction", "aten::addmm", "CompiledFunctionBackward", "aten::mm"],
            16: ["aten::addcdiv_"],
        }.items()
        for name in names
    }
    assert ("aten::addmm", "script.py", 11) not in operators
    ranges = set(rows(where(trace.activity, kind="nvtx_range"), "name", "line"))
    assert ranges >= {("step", 10), ("by hand", None), ("Optimizer.step#AdamW.step", 16)}
    assert set(count(trace.activity, "status")) == {"complete"}


def test_without_the_option_there_are_only_nvtx_ranges(run_torch):
    done, trace = run_torch("""
        import torch
        with torch.cuda.nvtx.range("by hand"): torch.ones(3).sum()
        print(torch.autograd._profiler_enabled())
    """)
    assert (done.stdout, rows(trace.activity, "name")) == ("False\n", [("by hand",)])


@pytest.mark.parametrize("profiler", ["profiler.profile", "autograd.profiler_legacy.profile"])
def test_the_scripts_own_profiler_still_works(run_torch, profiler):
    done, trace = run_torch(
        f"""
        import torch, torch.autograd.profiler_legacy
        torch.ones(3).cos()
        with torch.{profiler}() as profile:
            torch.ones(3).sin()
        print(any(each.key == "aten::sin" for each in profile.key_averages()))
        """,
        "--operators",
    )
    assert done.stdout == "True\n"
    assert set(count(trace.activity, "name")) == {"aten::ones", "aten::cos"}
    assert "--operators ends where the script starts a profiler" in done.stderr


def test_threads_workers_and_ctrl_c_behave_as_without_it(run_torch):
    done, _ = run_torch(
        """
        import signal, threading, torch
        batches = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=2)
        print([int(each.sum()) for each in batches])
        def spin():
            while True:
                with torch.cuda.nvtx.range("spin"): stop.wait(0.001)
        stop = threading.Event(); threading.Thread(target=spin, daemon=True).start()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x = torch.ones(3)
        for _ in range(50):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                while True: x.add_(1)
            except KeyboardInterrupt:
                print(end=".")
        """,
        "--operators",
    )
    assert done.stdout == "[6, 22]\n" + "." * 50
