"""What nvcc builds, and several processes, on a GPU."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kerntrace
from tests.support import expected, kernels, scene_checks
from tests.support.built import build_cmake_example, stand_in
from tests.support.commands import ROOT, cli, python, with_repository, write
from tests.support.rows import count

pytestmark = [
    pytest.mark.requires_gpu,
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
]


def output_of(program):
    done = subprocess.run([program], capture_output=True, text=True, check=True)
    assert not done.stderr
    return done.stdout


@pytest.mark.parametrize("auto", [False, True])
def test_a_program_built_by_cmake(tmp_path, auto):
    with ThreadPoolExecutor() as pool:
        flags = f"-I{kerntrace.get_include()}"
        plain = pool.submit(build_cmake_example, tmp_path / "plain", shutil.which("nvcc"), flags)
        program = build_cmake_example(
            tmp_path / "traced", stand_in(tmp_path), "--auto" if auto else ""
        )
    name = "smooth.v2" if auto else "smooth"
    done = cli("run", "-o", f"{name}.pftrace", "--", program, cwd=tmp_path)
    print(done.stderr)
    assert "digest" in done.stdout
    assert done.stdout == output_of(program) == output_of(plain.result())
    scene_checks.check_smooth(kerntrace.load(tmp_path / f"{name}.ktrace"), auto=auto)


@pytest.mark.parametrize(
    "flags",
    [["-arch=sm_90a", "--default-stream=per-thread"], ["-gencode=arch=compute_80,code=compute_80"]],
    ids=["per-thread streams", "from PTX"],
)
def test_other_ways_of_building_and_launching(tmp_path, flags):
    main = """
    int main() {
        int* out; cudaMalloc(&out, 512); cudaMemset(out, 0, 512);
        int n = 116; void* arguments[] = {&out, &n};
        cudaLaunchCooperativeKernel((void*)divergent, 2, 64, arguments);
        return cudaDeviceSynchronize();
    }"""
    write(tmp_path / "k.cu", kernels.DIVERGENT + main)
    cli("nvcc", *flags, "k.cu", "-o", "k", cwd=tmp_path)
    cli("run", "--no-cupti", "./k", cwd=tmp_path)
    expected.check_divergent(kerntrace.load(tmp_path / "k.ktrace"))
    assert "record what they were built to" in cli("run", "--blocks=1", "./k", cwd=tmp_path).stderr


def test_a_pytorch_extension(tmp_path):
    script, cache = ROOT / "tests" / "support" / "extension.py", tmp_path / "extensions"

    def run(*command):
        untouched = cache if command else tmp_path / "plain"
        environment = {**with_repository(), "TORCH_EXTENSIONS_DIR": str(untouched)}
        return python(*command, script, cwd=tmp_path, env=environment)

    ways = [(), ("-m", "kerntrace", "run"), ("-m", "kerntrace", "run", "--auto", "-o", "a.pftrace")]
    with ThreadPoolExecutor() as pool:
        plain, marked, auto = pool.map(lambda way: run(*way), ways)
    assert "digest" in plain.stdout
    assert plain.stdout == marked.stdout == auto.stdout
    for name, waits in (("extension", 0), ("a", 32)):
        trace = kerntrace.load(tmp_path / f"{name}.ktrace")
        assert count(trace.ranges, "name", "kernel") == {("mirror", "mirror"): 32}, marked.stderr
        assert count(trace.waits, "kernel")["mirror"] == waits
    assert not cache.exists()


def test_cupys_nvcc_backend_shares_rings_with_a_built_library(run, tmp_path):
    launcher = 'extern "C" void launch() { ticks<<<1, 32>>>(5, 0); }'
    write(tmp_path / "k.cu", kernels.TICKS + launcher)
    cli("nvcc", "-arch=native", "--shared", "-Xcompiler=-fPIC", "k.cu", "-o", "k.so", cwd=tmp_path)
    done, trace = run(
        """
        import ctypes
        out = cupy.zeros(128, "i4")
        cupy.RawKernel(DIVERGENT, "divergent", backend="nvcc")((2,), (64,), (out, np.int32(116)))
        library = ctypes.CDLL("./k.so")
        library.launch(); kerntrace.pause(); library.launch(); kerntrace.resume(); library.launch()
        cupy.cuda.Device().synchronize()
        """,
        "--auto",
        DIVERGENT=kernels.DIVERGENT,
    )
    assert "warning" not in done.stderr
    expected.check_divergent(trace)
    assert count(trace.marks, "kernel")["ticks"] == 10
    assert count(trace.waits, "kernel")["divergent"] == 4


@pytest.mark.parametrize("how", ["whole", "kill"])
def test_two_ranks_under_torchrun(tmp_path, how):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    if shutil.which("torchrun"):
        torchrun[:3] = ["torchrun"]
    done = cli(
        *("run", "-o", f"ranks_{how}.v2.pftrace", "--", *torchrun),
        *(ROOT / "tests" / "support" / "ranks.py", tmp_path, how),
        cwd=tmp_path,
        env=with_repository(),
        status=int(how == "kill"),
    )
    print(done.stderr[-1500:])
    scene_checks.check_ranks(kerntrace.load(tmp_path / f"ranks_{how}.v2.ktrace"))


def test_ranks_with_a_kerntrace_each_and_one_output_option(tmp_path):
    def run(rank):
        environment = {**with_repository(), "RANK": str(rank), "WORLD_SIZE": "2"}
        script = ROOT / "tests" / "support" / "ranks.py"
        cli("run", "-o", "apart.pftrace", script, tmp_path, cwd=tmp_path, env=environment)

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, range(2)))
    from kerntrace.recording.merge import read_recordings

    merged = read_recordings([tmp_path / f"apart.rank{rank}.ktrace" for rank in range(2)])
    scene_checks.check_ranks(kerntrace.Trace(merged))
