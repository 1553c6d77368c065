"""The real TileLang and its compilers, with no GPU. Twins are built and probed, never launched."""

import contextlib
import inspect
import os
import pickle
import re
import struct
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

tilelang = pytest.importorskip("tilelang")

import tilelang.language as T  # noqa: E402
from tilelang.autotuner import AutoTuner  # noqa: E402
from tilelang.tools.cuda import iket  # noqa: E402

import kerntrace.tilelang as kt  # noqa: E402
from kerntrace import protocol  # noqa: E402
from kerntrace.compiler.sass.cubin import CubinFile  # noqa: E402
from kerntrace.compiler.sass.fatbin import FATBIN_MAGIC  # noqa: E402
from kerntrace.compiler.sass.twin import make_twin  # noqa: E402
from kerntrace.compiler.tools import toolkit_includes  # noqa: E402
from kerntrace.config import Auto, ProbeConfig  # noqa: E402
from kerntrace.errors import InstrumentError, KerntraceError  # noqa: E402
from kerntrace.frontends import tilelang as front_end  # noqa: E402
from kerntrace.frontends import tilelang_checks, tilelang_markers  # noqa: E402
from kerntrace.frontends.tilelang_lowering import TileLowering  # noqa: E402
from kerntrace.recording.sites import PipelineSide  # noqa: E402
from kerntrace.testing import assert_resources, measure_overhead  # noqa: E402
from tests.support import tilelang_kernels as kernels  # noqa: E402
from tests.support.commands import ROOT, cli_in_process, python, write  # noqa: E402
from tests.support.manual import samples  # noqa: E402
from tests.support.tilelang_kernels import HOPPER, STYLES  # noqa: E402

ANNOUNCED = b"_ZZN16kerntrace_detail8announceEvE7markers"  # what the boundary looks for
CUBIN = re.compile(rb"\x7fELF.{14}\xbe\x00", re.DOTALL)


class Notes:
    """In place of `kerntrace run`'s recorder. This front end only tells it things."""

    def __init__(self):
        self.config, self.is_recording = ProbeConfig(), True
        self.warnings, self.left_out = [], []
        self.warn, self.leave_out = self.warnings.append, self.left_out.extend

    def show_own_work(self, *_):
        pass


@pytest.fixture(scope="module", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILELANG_CACHE_DIR", str(tmp_path_factory.mktemp("tilelang-cache")))
        patch.setenv("TILELANG_DEFAULT_TARGET", "auto")  # `kerntrace compile` sets it
        yield


def forget_kernels():
    """As in a new process, only the caches on disk are left."""
    AutoTuner._memory_cache.clear()
    for cache in tilelang.cache._dispatch_map.values():
        cache._memory_cache.clear()


@pytest.fixture
def run(monkeypatch):
    """The front end is hooked in, as under `kerntrace run`."""
    hooked = (tilelang.JITKernel, "_set_adapter"), (tilelang.JITKernel, "__call__")
    for owner, name in (*hooked, (AutoTuner, "_benchmark_target")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setenv(protocol.BOUNDARY_VARIABLE, os.devnull)
    forget_kernels()
    front_end.install(notes := Notes())
    return notes


@pytest.fixture
def auto(run, monkeypatch):
    monkeypatch.setenv(protocol.PROBES_ALL_VARIABLE, "1")
    run.config = ProbeConfig(auto=Auto.WAITS)


def compiled(function, **options):
    return tilelang.compile(function, **{"target": HOPPER, **options})


def twin_of(kernel):
    return kernel.adapter.func._twins.current()


def cubin_of(adapter, folder):
    """What the adapter would hand to the driver."""
    library = getattr(adapter, "libpath", None)
    if not library:
        adapter.get_exportable_executable().export_library(library := str(folder / "k.so"))
    data = Path(library).read_bytes()
    return data[CUBIN.search(data).start() :]


def sites_in(image, symbol, auto=Auto.OFF):
    """As the supervisor finds them for the boundary."""
    probed = make_twin(image, symbol, ProbeConfig(auto=auto))
    assert (len(probed.kernels), probed.declined) == (1, {})
    return probed.sites[1:]


def text_at(site):
    return Path(site.file).read_text().splitlines()[site.line - 1].strip()


def own_cuda(function):
    target = tilelang.tvm.target.Target(HOPPER)
    with tilelang.tvm.transform.PassContext(opt_level=3), target:
        return tilelang.lower(function, target=target).kernel_source


def outline(function):
    """The markers, waits, copies and products in the twin's CUDA, in order."""
    kernel = tilelang_checks.as_kernel(function, "sm_90a")
    code = TileLowering(kernel, tilelang_markers.switched_on(function)).cuda()
    found = re.findall(
        r'KT_(\w+)\("(\w+)|\.(wait)\(|tl::(tma_load|cp_async_gs|wgmma)\w*[(<]|\} (else) \{', code
    )
    signs = {"BEGIN": "[", "END": "]", "MARK": "!", "": ""}
    return " ".join(signs[kind] + "".join(rest) for kind, *rest in found)


def pipeline(step, **options):
    """A GEMM with this macro for its loop's body."""
    options = options or {"num_stages": 3}

    @T.prim_func
    def main(
        a: T.Tensor((128, 1024), T.float16),
        b: T.Tensor((1024, 128), T.float16),
        order: T.Tensor((16,), T.int32),
        c: T.Tensor((4, 128, 128), T.float16),
    ):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
            total = T.alloc_fragment((128, 128), "float32")
            for tile in T.serial(4):
                with kt.range("tile", tile):
                    T.clear(total)
                    for k in T.Pipelined(16, **options):
                        step(a, b, order, left, right, total, k)
                    T.copy(total, c[tile, :, :])

    return main


@T.macro
def nested(a, b, order, left, right, total, k):
    with kt.range("step", k):
        index = order[k]
        with kt.range("a"):
            T.copy(a[0, index * 64], left)
        with kt.range("b"):
            T.copy(b[k * 64, 0], right)
        T.gemm(left, right, total)


@T.macro
def loaded_payload(a, b, order, left, right, total, k):
    index = order[k]
    with kt.range("load", index):
        T.copy(a[0, index * 64], left)
        T.copy(b[k * 64, 0], right)
    T.gemm(left, right, total)


@T.macro
def round_the_guard(a, b, order, left, right, total, k):
    with kt.range("step"):
        if order[k] > 0:
            T.copy(a[0, k * 64], left)
            T.copy(b[k * 64, 0], right)
            T.gemm(left, right, total)


@T.macro
def one_mark(a, b, order, left, right, total, k):
    kt.mark("step")
    T.copy(a[0, k * 64], left)
    T.copy(b[k * 64, 0], right)
    T.gemm(left, right, total)


@T.macro
def between_indices(a, b, order, left, right, total, k):
    first = order[k]
    T.copy(a[0, first * 64], left)
    kt.mark("between")
    second = order[first]
    T.copy(b[second * 64, 0], right)
    T.gemm(left, right, total)


def one_block(body):
    @T.prim_func
    def main(x: T.Tensor((128,), T.float32), h: T.Tensor((128,), T.float16)):
        with T.Kernel(2, threads=128) as block:
            body(x, h, block)

    return main


@T.macro
def every_word(x, h, block):
    kt.role("worker")
    count = T.alloc_var("int32", init=block)
    kt.begin("plain")
    with kt.range('"é\\%s"', block == 1):
        x[T.get_thread_binding()] += 1
    kt.end("plain")
    kt.async_begin("job", block)
    kt.async_end("job", T.int64(x[0]))
    kt.flow_out("free", T.uint8(3))
    kt.flow_in("free", 3)
    kt.counter("count", count)
    kt.mark("half", h[block])
    kt.mark("double", T.float64(x[1]))
    kt.mark("chosen", T.if_then_else(block > 0, x[0], x[2]))


@T.macro
def product_as_payload(x, h, block):
    at = T.get_thread_binding()
    product = x[at] * x[(at + 1) % 128]
    kt.mark("product", product)
    x[at] = product + 3


@pytest.mark.parametrize("make", [kernels.gemm, kernels.attention, kernels.double])
def test_markers_compile_to_nothing(make):
    assert own_cuda(make("markers")) == own_cuda(make("plain"))


def test_every_word_reaches_the_machine_code(run, tmp_path):
    image = cubin_of(twin_of(compiled(one_block(every_word))), tmp_path)
    sites = sites_in(image, "main_kernel")
    assert [
        (each.kind.value, each.name, each.payload and each.payload.value) for each in sites
    ] == [
        ("role", "worker", None),
        ("begin", "plain", None),
        ("begin", '"é\\%s"', "bool"),
        ("end", '"é\\%s"', None),
        ("end", "plain", None),
        ("async_begin", "job", "s32"),
        ("async_end", "job", "s64"),
        ("flow_out", "free", "u32"),
        ("flow_in", "free", "s32"),
        ("counter", "count", "s32"),
        ("mark", "half", "f32"),
        ("mark", "double", "f64"),
        ("mark", "chosen", "f32"),
    ]
    for each in sites:
        word = "range" if "é" in each.name else each.kind.value
        assert f"kt.{word}(" in text_at(each)
    assert ANNOUNCED in image
    assert not run.warnings


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        (lambda x: kt.mark(""), "a marker's name is"),
        (lambda x: kt.mark("m", x), "a payload is one number"),
        (lambda x: kt.mark("m", "text"), "a payload is one number"),
        (lambda x: kt.counter("m", None), "a payload is one number"),
        (lambda x: kt.mark("m", T.atomic_add(x[0], 1, return_prev=True)), "a side effect"),
        (lambda x: kt.flow_in("m", x[0]), "a key is one integer"),
    ],
)
def test_misuse_is_an_error_even_untraced(marker, message):
    with pytest.raises(InstrumentError, match=message):
        one_block(lambda x, *_: marker(x))


def test_a_marker_outside_a_kernel():
    with pytest.raises(InstrumentError, match=r"inside `with T\.Kernel"):
        kt.mark("early")


@pytest.mark.parametrize("style", ["markers", "iket"])
def test_ranges_follow_their_work_into_the_producer(style):
    assert outline(kernels.gemm(style)) == (
        "[loop [load wait tma_load tma_load ]load ]loop "
        "else [clear ]clear [mma wait wgmma ]mma ]loop !stored"
    )
    assert outline(kernels.attention(style)) == (
        "tma_load [scores wait tma_load ]scores [values wait tma_load ]values "
        "else [scores wait wait wgmma ]scores [softmax ]softmax [values wait wgmma ]values"
    )


def test_they_do_so_in_a_function_that_the_autotuner_has_pickled():
    function = kernels.gemm("markers")
    assert outline(pickle.loads(pickle.dumps(function))) == outline(function)


def test_nested_ranges_in_a_persistent_kernel():
    assert outline(pipeline(nested)) == (
        "[tile [step [a wait tma_load ]a [b tma_load ]b ]step ]tile "
        "else [step wait wgmma ]step ]tile"
    )
    assert_resources(pipeline(nested))


def test_a_range_that_cannot_follow_its_work_is_named(run):
    assert twin_of(compiled(pipeline(loaded_payload)))
    (warning,) = run.warnings
    assert re.match(r'main: the range "load" \(.*test_tilelang.py:\d+\) is empty', warning)


def without_a_producer(function):
    return function.with_attr("tilelang_pass_configs", {"tl.disable_warp_specialized": True})


def test_ranges_follow_their_work_into_a_software_pipelines_stages():
    load, mma = "[load cp_async_gs cp_async_gs ]load", "[mma wgmma ]mma"
    function = without_a_producer(kernels.gemm("markers"))
    assert outline(function) == (
        f"[clear ]clear [loop {load} {load} {load} {mma} {mma} {mma} ]loop !stored"
    )
    assert_resources(function)


@pytest.mark.parametrize(
    "make",
    [
        lambda: without_a_producer(kernels.attention("markers")),
        lambda: without_a_producer(pipeline(nested)),
        lambda: without_a_producer(pipeline(round_the_guard)),
        lambda: pipeline(one_mark, order=[0, 1, 2], stage=[0, 0, 2]),
    ],
)
def test_markers_do_not_change_a_pipelines_plan(make):
    kernel = tilelang_checks.as_kernel(make(), "sm_90a")
    plain, marked, _ = tilelang_checks.both_sources(kernel)
    assert ("KT_" in plain, "KT_" in marked) == (False, True)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: pipeline(round_the_guard), r"would generate other code for .*\.py:\d+; move"),
        (lambda: pipeline(between_indices), "builds it only without its markers: .*second"),
        (lambda: one_block(product_as_payload), "would change its rounding; move its markers"),
    ],
)
def test_markers_that_would_change_the_kernel_are_left_out(run, make, reason):
    kernel = compiled(make())
    assert twin_of(kernel) is twin_of(kernel) is None
    (warning,) = run.warnings
    assert re.match(f"main runs untraced: .*{reason}", warning)
    with pytest.raises(AssertionError, match=f"it would run untraced: .*{reason}"):
        assert_resources(kernel)


@pytest.mark.usefixtures("auto")
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("name", ["gemm", "attention"])
def test_the_kernels_of_the_gpu_tests(run, name, style, tmp_path):
    with iket.session() if style == "iket" else contextlib.nullcontext():
        kernel = compiled(getattr(kernels, name)(style))
    # As if TileLang were on PYTHONPATH. The line table is all that names its folder.
    image = cubin_of(twin_of(kernel), tmp_path)
    sites = sites_in(
        image.replace(b"site-packages", b"unpacked_here"), f"{name}_kernel", Auto.WAITS
    )
    assert not run.warnings
    assert b"__iket" not in image
    assert "threadIdx.x) < 32)" in kernel.kernel_source  # the GPU tests count on one producer
    assert f"__launch_bounds__(256, 1) {name}_kernel" in kernel.kernel_source
    assert {each.file for each in sites} == {kernels.__file__}
    waits = [each for each in sites if each.name in ("mbarrier", "wgmma")]
    # ptxas moves each spin loop to the end and unrolls the producer, and muddles their lines.
    loads = Counter(text_at(each) for each in waits if each.side is PipelineSide.PRODUCER)
    assert {text[:6] for text in loads} == {"T.copy"}
    assert name == "gemm" or list(loads.values()) == [loads.total() // 2] * 2  # keys and values
    others = (each for each in waits if each.side is not PipelineSide.PRODUCER)
    assert {(each.name, text_at(each)[:6]) for each in others} == {
        ("mbarrier", "T.gemm"),
        ("wgmma", "T.gemm"),
    }
    markers = [each for each in sites if each.kind.value != "wait"]
    assert all(f'("{each.name}"' in text_at(each) for each in markers)
    names = {"gemm": "clear load loop mma stored", "attention": "scores softmax values"}[name]
    assert {each.name for each in markers} == set(() if style == "plain" else names.split())
    if style == "plain":
        (own,), (twin,) = (
            CubinFile(each).functions for each in (cubin_of(kernel.adapter, tmp_path), image)
        )
        assert own.code == twin.code


def test_a_call_goes_to_the_twin_only_while_recording(run):
    kernel = compiled(kernels.double("markers"))
    twin_of(kernel).func = lambda *arguments: ("twin", *arguments)
    assert kernel(1) == kernel.adapter(1) == kernel.torch_function(1) == ("twin", 1)
    run.is_recording = False
    with pytest.raises(ValueError, match="expected 1 inputs"):
        kernel()


def test_a_kernel_with_nothing_to_add_has_no_twin(run):
    assert twin_of(compiled(kernels.double("plain"))) is None
    run.config = ProbeConfig(kernels=("other",))
    assert twin_of(compiled(kernels.double("markers"))) is None
    assert (run.warnings, run.left_out) == ([], ["double_kernel"])


def test_a_capture_by_itself_says_what_it_needs(request, monkeypatch):
    forget_kernels()
    kernel = compiled(kernels.double("markers"))  # before any hook, as a capture may find it
    run = request.getfixturevalue("run")
    monkeypatch.delenv(protocol.BOUNDARY_VARIABLE)
    for _ in range(2):
        with pytest.raises(ValueError, match="expected 1 inputs"):
            kernel()
    (warning,) = run.warnings
    assert warning.startswith("double runs untraced: TileLang's markers need `kerntrace run`")


def test_another_card(run):
    assert not twin_of(compiled(kernels.double("markers"), target={**HOPPER, "arch": "sm_80"}))
    (warning,) = run.warnings
    assert warning.endswith("only on sm_90, and this one is for sm_80")


def test_code_that_a_callback_edited_is_not_replaced(run):
    name = "tilelang_callback_cuda_postproc"
    tilelang.tvm.register_global_func(name, lambda code, _: code.replace("0x1p+1f", "3.0f"))
    try:
        kernel = compiled(kernels.double("markers", threads=32))
    finally:
        tilelang.tvm.ffi.remove_global_func(name)
    assert "3.0f" in kernel.get_kernel_source()
    assert twin_of(kernel) is None
    assert "now generates other code" in run.warnings[0]


class WouldLoadError(Exception):
    pass


@pytest.mark.parametrize("backend", ["nvrtc", "cython"])
def test_other_backends(run, backend, monkeypatch, tmp_path):
    """They load what they have built at once, which needs a driver. So the test stops there."""
    from tilelang.jit.adapter.libgen import LibraryGenerator
    from tilelang.jit.adapter.nvrtc.libgen import NVRTCLibraryGenerator

    def stop(generator):
        raise WouldLoadError(generator.libpath)

    for each in (LibraryGenerator, NVRTCLibraryGenerator):
        monkeypatch.setattr(each, "load_lib", stop)
    monkeypatch.chdir(tmp_path)
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", "libcuda.so"], check=True)
    monkeypatch.setenv("LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(tilelang.JITKernel, "out_idx", [])
    kernel = tilelang.JITKernel(
        kernels.gemm("markers"),
        execution_backend=backend,
        target=HOPPER,
        compile_flags=toolkit_includes() if backend == "nvrtc" else None,
        from_database=True,
    )
    with pytest.raises(WouldLoadError) as stopped:
        front_end.make_twin(run, kernel, run.config)
    image = Path(*stopped.value.args).read_bytes()
    if backend == "cython":
        from elftools.elf.elffile import ELFFile

        with open(*stopped.value.args, "rb") as file:
            data = ELFFile(file).get_section_by_name(".nv_fatbin").data()
        image = data[data.rindex(FATBIN_MAGIC) :]
        image = image[: sum(struct.unpack_from("<6xHQ", image))]
    sites = sites_in(image, "gemm_kernel")
    assert {each.name for each in sites} == {"clear", "load", "loop", "mma", "stored"}
    assert all(each.name in text_at(each) for each in sites)
    assert not run.warnings


@pytest.mark.parametrize("order", [(True, False, True), (False, True, False)])
def test_no_cache_mixes_the_builds(run, order, monkeypatch, tmp_path):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    for turn, run.is_recording in enumerate(order):
        forget_kernels()
        kernel = compiled(kernels.double("markers"))
        assert (kernel.artifact is None) == (turn > 0)  # so that it did come from the disk
        assert ANNOUNCED not in cubin_of(kernel.adapter, tmp_path)
        twin = twin_of(kernel)
        assert bool(twin) == run.is_recording
        assert not twin or len(sites_in(cubin_of(twin, tmp_path), "double_kernel")) == 2


@pytest.mark.parametrize("is_tuned_traced", [True, False])
def test_the_autotuner_times_and_keeps_untraced_builds(run, is_tuned_traced, monkeypatch, tmp_path):
    """With no GPU to time them on, a kernel's latency here is its number of threads."""
    timed = []

    def nothing(**_):
        return []

    def profiler(kernel, **_):
        def do_bench(**_):
            timed.append(twin_of(kernel))
            return int(re.search(r"__launch_bounds__\((\d+)", kernel.kernel_source)[1])

        return SimpleNamespace(_get_params=nothing, _get_inputs=nothing, do_bench=do_bench)

    def tunable(threads=None):
        return kernels.double("markers", threads)

    monkeypatch.setattr(tilelang.JITKernel, "get_profiler", profiler)
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    for run.is_recording in (is_tuned_traced, not is_tuned_traced):
        forget_kernels()
        tuner = AutoTuner.from_kernel(tunable, [{"threads": 128}, {"threads": 64}])
        result = tuner.set_compile_args(target=HOPPER).run()
        assert (timed, result.config) == ([None, None], {"threads": 64})
        assert ANNOUNCED not in cubin_of(result.kernel.adapter, tmp_path)
        twin = twin_of(result.kernel)
        assert bool(twin) == run.is_recording
        if twin:
            sites = sites_in(cubin_of(twin, tmp_path), "double_kernel")
            assert ['range("double"' in text_at(each) for each in sites] == [True, True]


def test_it_is_loaded_only_with_tilelang_and_says_when_that_is_unknown(tmp_path):
    write(tmp_path / "tilelang" / "__init__.py", "__version__, tvm = '0.0.1', None")
    script = """if True:
        import sys
        from kerntrace.client.hooks import watch_imports
        watch_imports()
        assert not [name for name in sys.modules if "tilelang" in name]
        import tilelang, kerntrace.tilelang as kt
        with kt.range("step", 1):
            kt.mark("here")"""
    said = python("-c", script, cwd=tmp_path).stderr
    assert said.count("kerntrace does not understand TileLang 0.0.1") == 1
    assert "--auto works" in said


def test_importing_it_hooks_it(tmp_path):
    script = """if True:
        from kerntrace.client.hooks import watch_imports
        watch_imports()
        import kerntrace.tilelang, tilelang
        print(tilelang.JITKernel.__call__.__code__.co_filename)"""
    assert python("-c", script, cwd=tmp_path).stdout.endswith(f"{inspect.getfile(front_end)}\n")


def test_compile_lists_the_example():
    text = cli_in_process("compile", "--auto", "examples/tilelang_gemm.py", cwd=ROOT).output
    assert re.search(r"load +begin +s32 +examples/tilelang_gemm.py:\d+", text)
    assert re.search(r"wgmma +wait +examples/tilelang_gemm.py:\d+", text)
    assert re.search(r"gemm_kernel +(\d+) -> \1 +0 -> 0", text)
    assert "warning" not in text


def test_compile_takes_the_manuals_kernel_from_any_folder(tmp_path):
    write(tmp_path / "größe" / "k.py", samples("docs/tilelang.md", "python")[0])
    text = cli_in_process("compile", "größe/k.py", cwd=tmp_path).output
    assert re.search(r"scale +begin +s32 +gr..e/k.py:\d+", text)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("print(1)", [], "only TileLang's kernels"),
        ("import tilelang", [], "has no kernel to report on"),
        ("import tilelang\n@tilelang.jit\ndef f(n): ...", [], "f is left out, as it needs"),
        ("import tilelang\n1 / 0", [], "k.py:2: ZeroDivisionError"),
        ("import tilelang", ["-o", "k.cubin"], "leave out -o"),
        (
            "from tests.support.tilelang_kernels import double\nk = double('markers')",
            ["--arch", "sm_80"],
            "k would run untraced: TileLang kernels can be traced only on sm_90",
        ),
    ],
)
def test_compile_explains(text, options, message, tmp_path):
    write(tmp_path / "k.py", text)
    assert message in cli_in_process("compile", "k.py", *options, cwd=tmp_path, status=1).output


def test_assert_resources():
    assert_resources(kernels.attention("markers"), max_extra_registers=0)
    with pytest.raises(AssertionError, match="and the limit is -1"):
        assert_resources(kernels.attention("markers"), max_extra_registers=-1)
    with pytest.raises(InstrumentError, match="nothing to check"):
        assert_resources(kernels.double("plain"))
    with pytest.raises(TypeError, match="a compiled TileLang kernel or a PrimFunc"):
        assert_resources(kernels.double)


def test_overhead_is_refused_where_it_would_mean_nothing(monkeypatch):
    monkeypatch.setattr("kerntrace.testing.launches.watch_imports", lambda: None)
    with pytest.raises(KerntraceError, match="only `kerntrace run` probes a TileLang kernel"):
        measure_overhead(compiled(kernels.double("markers")), args=())
    with pytest.raises(TypeError, match="takes its outputs as arguments"):
        measure_overhead(compiled(kernels.double("markers"), out_idx=[0]), args=())
