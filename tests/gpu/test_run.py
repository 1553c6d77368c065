"""`kerntrace run` on a GPU."""

import pyarrow.compute as pc
import pytest

import kerntrace
from tests.support import expected, kernels, scene_checks
from tests.support.commands import ROOT, cli, python, write
from tests.support.rows import count, rows

pytestmark = pytest.mark.requires_gpu


def run_example(name, tmp_path, *arguments):
    script = ROOT / "examples" / f"{name}.py"
    done = cli("run", script, *arguments, cwd=tmp_path)
    assert "digest" in done.stdout
    assert done.stdout == python(script, cwd=tmp_path).stdout
    assert "warning" not in done.stderr
    assert (tmp_path / f"{name}.pftrace").exists()
    trace = kerntrace.load(tmp_path / f"{name}.ktrace")
    assert trace.lost == 0
    assert set(count(trace.warps, "status")) == {"complete"}
    return trace


def test_tiled_gemm(tmp_path):
    trace = run_example("tiled_gemm", tmp_path)
    warps = 16 * 16 * 8
    assert count(trace.ranges, "name") == dict.fromkeys(["load", "multiply", "wait"], warps * 64)
    loads = trace.ranges.filter(pc.field("name") == "load")
    assert count(loads, "payload_int") == dict.fromkeys(range(0, 1024, 16), warps)
    assert count(trace.marks, "name") == {"stored": warps}
    ((file, line),) = count(loads, "file", "line")
    assert 'KT_RANGE("load", k)' in (tmp_path / file).read_text().splitlines()[line - 1]


def test_reduction(tmp_path):
    expected.check_reduction(run_example("reduction", tmp_path))


def test_saxpy(tmp_path):
    trace = run_example("saxpy", tmp_path)
    assert set(count(trace.ranges, "block_x", "warp").values()) == {1}
    assert len(trace.ranges) == 1954 * 8


def test_hopper_gemm(tmp_path, cupy):
    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("needs a Hopper GPU")
    assert count(run_example("hopper_gemm", tmp_path).ranges, "name", "lanes") == {
        ("wait for a free stage", 1): 128 * 32,
        ("multiply", 32): 128 * 8 * 32,
        ("store", 32): 128 * 8,
    }


def test_hopper_gemm_with_its_pipeline(tmp_path, cupy):
    if cupy.cuda.Device().compute_capability != "90":
        pytest.skip("needs a Hopper GPU")
    scene_checks.check_pipeline(run_example("hopper_gemm", tmp_path, "--pipeline"), blocks=128)


def test_steps(tmp_path):
    scene_checks.check_steps(run_example("steps", tmp_path))


def test_demo(tmp_path):
    done = cli("demo", cwd=tmp_path)
    assert "matches NumPy" in done.stdout
    assert "bundled" not in done.stderr
    assert set(count(kerntrace.load(tmp_path / "demo.ktrace").ranges, "file")) == {
        str(kerntrace_folder(tmp_path) / "demo" / "attention.cu")
    }


def kerntrace_folder(cwd):
    code = "import kerntrace; print(kerntrace.__path__[0])"
    return type(cwd)(python("-c", code, cwd=cwd).stdout.strip())


def test_caches_never_serve_a_stale_or_traced_cubin(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cupy"))
    write(
        tmp_path / "script.py",
        """
        import cupy, kerntrace
        source = '#include "body.h"\\nextern "C" __global__ void k(int* out) { *out = body(); }'
        out = cupy.empty(1, "i4")
        options = ("-Iheaders", "-I" + kerntrace.get_include())
        cupy.RawKernel(source, "k", options)((1,), (1,), (out,))
        print(out.get()[0])
        """,
    )

    def edit(value):
        body = f'__device__ int body() {{ KT_MARK("v{value}"); return {value}; }}'
        write(tmp_path / "headers" / "body.h", f"#include <kerntrace.cuh>\n{body}")

    def traced():
        output = cli("run", "script.py", cwd=tmp_path).stdout
        return output, rows(
            kerntrace.load(tmp_path / "script.ktrace").marks, "name", "file", "line"
        )

    edit(1)
    assert python("script.py", cwd=tmp_path).stdout == "1\n"
    assert traced() == ("1\n", [("v1", "headers/body.h", 2)])
    assert python("script.py", cwd=tmp_path).stdout == "1\n"
    edit(2)
    assert traced() == ("2\n", [("v2", "headers/body.h", 2)])
    cubins = list((tmp_path / "cupy").glob("*.cubin"))
    assert cubins
    assert not any(b"kerntrace_link" in cubin.read_bytes() for cubin in cubins)


def test_a_compile_error_has_the_scripts_own_line(run):
    done, _ = run(
        '''
        source = """
        #include <kerntrace.cuh>
        extern "C" __global__ void k() {
            KT_MARK("fine");
            undefined_name();
        }"""
        cupy.RawKernel(source, "k")((1,), (1,), ())
        ''',
        status=1,
    )
    assert "CompileException" in done.stderr
    assert "script.py(6) [line 5 of the kernel's source]: error" in done.stderr


def test_what_cannot_be_traced_runs_untraced_with_one_warning(run):
    done, trace = run(
        """
        import warnings; warnings.simplefilter("error")
        out = cupy.zeros(1, "i4")
        for source in (BAD_NAME, BAD_NAME + " ", COMPILED_OUT, GOOD):
            cupy.RawKernel(source, "k")((1,), (1,), (out,))
        print(out.get()[0])
        """,
        **{
            name: f'{kernels.HEAD}extern "C" __global__ void k(int* n) {{ {marker} ++*n; }}'
            for name, marker in {
                "BAD_NAME": r'KT_MARK("a\nb");',
                "COMPILED_OUT": 'if (false) KT_MARK("never");',
                "GOOD": 'KT_MARK("good");',
            }.items()
        },
    )
    assert done.stdout == "4\n"
    assert done.stderr.count("needs a printable name") == 1
    assert done.stderr.count("no marker is left") == 1
    _, _, unseen = trace.notes
    assert "3 of 4 of k" in unseen
    assert count(trace.marks, "name") == {"good": 1}


def test_graphs_streams_and_globals(run):
    source = f"""{kernels.HEAD} __constant__ int scale;
    extern "C" __global__ void scaled(int* out) {{
        KT_MARK("scale", scale); out[blockIdx.x] += scale;
    }}
    extern "C" __global__ void slow() {{ KT_RANGE("slow"); spin(300000000); }}"""
    done, trace = run(
        """
        out, stream = cupy.zeros(4, "i4"), cupy.cuda.Stream(non_blocking=True)
        cupy.cuda.Device().synchronize()
        with stream:
            stream.begin_capture()
            module = cupy.RawModule(code=SOURCE)  # first compiled, and attached, in the capture
            module.get_function("scaled")((4,), (32,), (out,))
            graph = stream.end_capture()
            cupy.ndarray(1, "i4", module.get_global("scale")).fill(3)
            for _ in range(100):
                graph.launch()
            print(out.get())
            module.get_function("slow")((1,), (1,), ())
            module.get_function("scaled")((4,), (32,), (out,))
            print(stream.done)
            stream.synchronize()
        """,
        SOURCE=source,
    )
    assert done.stdout == "[300 300 300 300]\nFalse\n"
    assert count(trace.launches, "kernel", "warps") == {("scaled", 4): 101, ("slow", 1): 1}
    assert count(trace.marks, "payload_int") == {3: 404}


def test_spawned_workers_and_captures_join_the_run(run):
    done, trace = run(
        """
        import multiprocessing

        def launch(marks):
            cupy.RawKernel(TICKS, "ticks")((1,), (32,), (np.int32(marks), np.int32(0)))
            cupy.cuda.Device().synchronize()

        if __name__ == "__main__":
            launch(1)
            with kerntrace.capture() as capture:
                for _ in range(2):  # the second takes over the table of the first
                    worker = multiprocessing.get_context("spawn").Process(target=launch, args=(10,))
                    worker.start()
                    launch(150)
                    worker.join()
            launch(4000)
            print(len(capture.trace.marks), capture.trace.lost, capture.trace.notes)
        """,
        TICKS=kernels.TICKS,
    )
    assert done.stdout == "300 0 []\n"
    assert (len(trace.marks), trace.notes) == (4321, [])
    assert sorted(count(trace.launches, "pid").values()) == [1, 1, 4]


def test_a_ring_size_that_is_too_small_says_what_would_do(run):
    done, trace = run(
        'cupy.RawKernel(TICKS, "ticks")((1,), (32,), (np.int32(1), np.int32(0)))',
        "--ring-size=1M",
        TICKS=kernels.TICKS,
    )
    assert len(trace.warps) == 0
    assert "ticks runs untraced: this GPU's rings need at least" in done.stderr
