"""`jax.named_scope` in Pallas kernels, through Mosaic GPU's real compiler to a probed twin.

XLA compiles ahead of time for a card that is only described. Its PTX is then assembled here, as
the cubin that it makes itself cannot be had.
"""

from types import SimpleNamespace

import pytest

pytest.importorskip("jax_plugins.xla_cuda13")

import jax
import jax.numpy as jnp
from jax.experimental import pallas, topologies
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas.ops.gpu import hopper_mixed_type_matmul_mgpu as matmul
from jax.interpreters import mlir

from examples import pallas_scopes
from kerntrace.compiler import tools
from kerntrace.config import Auto, ProbeConfig
from kerntrace.frontends import pallas as front_end
from kerntrace.protocol import MARKERS_VARIABLE
from tests.languages.checks import (
    Listener,
    arithmetic,
    kinds_and_names,
    ranges_named,
    sites_in,
    source_of,
    twin_of,
)
from tests.support.commands import cli, python, with_repository, write

H100 = """platform_name: "CUDA" gpu_device_info {
    cuda_compute_capability { major: 9 } core_count: 132 threads_per_warp: 32
    threads_per_block_limit: 1024 threads_per_core_limit: 2048 shared_memory_per_block: 49152
    shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472 fpus_per_core: 128
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 }"""
ROW = jax.ShapeDtypeStruct((128,), jnp.float32)
EXAMPLE_INPUT = jax.ShapeDtypeStruct(
    (pallas_scopes.BLOCKS, pallas_scopes.STEPS + 1, 128), "float32"
)


@pytest.fixture(scope="module")
def card():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
        jax.config.update("jax_platforms", "cpu")
        described = topologies.get_topology_desc(
            platform="cuda", target_config=H100, topology="1x1x1"
        )
    return jax.sharding.SingleDeviceSharding(described.devices[0])


@pytest.fixture
def listener(monkeypatch):
    monkeypatch.setattr(mosaic.LaunchContext, "named_region", mosaic.LaunchContext.named_region)
    front_end.install(listener := Listener())
    return listener


@pytest.fixture
def cubin_of(card, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def compile_it(function, *shapes):
        jax.clear_caches()
        placed = (jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=card) for each in shapes)
        jax.jit(function).lower(*placed).compile()
        (file,) = tmp_path.glob("*.ptx")
        ptx = file.read_text()
        file.unlink()
        return tools.find_ptxas().assemble(ptx, "sm_90a", ["-lineinfo"]).image

    return compile_it


def lowered(function, *shapes):
    jax.clear_caches()
    return jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()


def called(kernel, **parameters):
    def launch(x):
        with jax.named_scope("on the host"):
            options = plgpu.CompilerParams(**parameters)
            return pallas.pallas_call(kernel, ROW, compiler_params=options)(x)

    return launch


def nested(x, out):
    with jax.named_scope("all"):
        with jax.named_scope("load"):
            value = x[...]
        with jax.named_scope("tanh"):
            value = jnp.tanh(value)
        out[...] = value


def bare(x, out):
    out[...] = jnp.tanh(x[...])


def test_the_example_keeps_its_arithmetic(traced, cubin_of, listener):
    marked = cubin_of(pallas_scopes.launch, EXAMPLE_INPUT)
    assert kinds_and_names(sites_in(marked)) == ranges_named("loop", "step")
    assert traced == []
    listener.is_recording = False
    plain = cubin_of(pallas_scopes.launch, EXAMPLE_INPUT)
    assert sites_in(plain) == []
    assert set(arithmetic(marked)) == set(arithmetic(plain)) == {"fma"}


@pytest.mark.parametrize("semantics", plgpu.LoweringSemantics)
def test_a_scope_is_a_range_at_the_line_of_its_first_operation(traced, cubin_of, semantics):
    sites = sites_in(cubin_of(called(nested, lowering_semantics=semantics), ROW))
    assert [(site.kind.value, site.name, source_of(site)) for site in sites] == [
        ("begin", "all", "value = x[...]"),
        ("begin", "load", "value = x[...]"),
        ("end", "load", "value = x[...]"),
        ("begin", "tanh", "value = jnp.tanh(value)"),
        ("end", "tanh", "value = jnp.tanh(value)"),
        ("end", "all", "value = x[...]"),
    ]
    assert traced == []


def test_jaxs_own_warp_specialised_matmul_has_ranges_and_waits(
    traced, cubin_of, listener, monkeypatch
):
    device = SimpleNamespace(core_count=132)
    monkeypatch.setattr(matmul, "backend", SimpleNamespace(get_default_device=lambda: device))
    config = matmul.TuningConfig(tile_m=64, tile_n=128, tile_k=64, max_concurrent_steps=2)

    def product(a, b):
        return matmul.mixed_matmul_kernel(a, b, out_dtype=jnp.bfloat16, config=config)

    a, b = (jax.ShapeDtypeStruct((512, 512), each) for each in (jnp.int8, jnp.bfloat16))
    cubin = cubin_of(product, a, b)
    assert {site.name for site in sites_in(cubin)} == {
        "smem_load",
        "dequant",
        "wgmma",
        "wgmma_wait",
    }
    with_waits = twin_of(cubin, ProbeConfig(auto=Auto.WAITS))
    assert {"begin", "end", "wait"} <= {site.kind.value for site in with_waits.sites}
    # ptxas would serialise the wgmmas by adding waits.
    listener.is_recording = False
    marked, plain = (tools.disassemble(each) for each in (cubin, cubin_of(product, a, b)))
    assert marked.count("WARPGROUP.DEPBAR") == plain.count("WARPGROUP.DEPBAR") > 0


def test_a_named_region_of_mosaic_gpu_itself_is_a_range(traced, cubin_of):
    def kernel(launch, x, out, _):
        with launch.named_region("copy"):
            mosaic.FragmentedArray.load_strided(x).store_untiled(out)

    with mlir.make_ir_context(), mlir.ir.Location.unknown():
        function = mosaic.as_gpu_kernel(kernel, (1, 1, 1), (128, 1, 1), ROW, ROW, ())
    sites = sites_in(cubin_of(function, ROW))
    assert kinds_and_names(sites) == ranges_named("copy")
    assert set(map(source_of, sites)) == {'with launch.named_region("copy"):'}


def test_a_kernel_without_scopes_stays_as_it_is(traced):
    assert "kerntrace_" in lowered(called(nested), ROW)
    assert "kerntrace_" not in lowered(called(bare), ROW)
    assert traced == []


def test_mosaic_gpus_own_profiler_keeps_its_probes(traced, tmp_path, monkeypatch):
    monkeypatch.setattr(jax.debug, "callback", lambda *_: None)  # which would need the card
    text = lowered(called(nested, profile_space=16, profile_dir=str(tmp_path)), ROW)
    assert "%clock" in text
    assert "pmevent" in text


def test_a_bad_name_is_left_out_and_the_kernel_compiles(traced, cubin_of):
    def kernel(x, out):
        with jax.named_scope("kept"), jax.named_scope("x" * 256):
            out[...] = x[...]

    assert kinds_and_names(sites_in(cubin_of(called(kernel), ROW))) == ranges_named("kept")
    (warning,) = traced
    assert "1 to 255 bytes" in warning


def test_another_card_gets_no_markers(traced, monkeypatch):
    monkeypatch.setattr(mosaic.core, "_infer_arch", lambda: (10, 0))
    assert "pmevent" not in lowered(called(nested), ROW)
    assert set(traced) == {
        "a named scope in a kernel is not traced: markers need an sm_90 card, and the kernel is "
        "for sm_100"
    }


SCRIPT = """
import jax
from examples.pallas_scopes import launch
shape = jax.ShapeDtypeStruct((8, 17, 128), "float32")
print("pmevent" in launch.trace(shape).lower(lowering_platforms=("cuda",)).as_text())
"""


def test_only_a_run_that_can_record_them_gets_markers(tmp_path):
    def built(run, *command, **variables):
        variables = with_repository() | {"JAX_PLATFORMS": "cpu"} | variables
        done = run(*command, "s.py", cwd=tmp_path, env=variables)
        return done.stdout, done.stderr.count("is not traced")

    write(tmp_path / "s.py", SCRIPT)
    assert built(cli, "run", **{MARKERS_VARIABLE: "1"}) == ("True\n", 0)
    assert built(python) == ("False\n", 0)
    assert built(cli, "run", "--route=ptx") == ("False\n", 1)
