"""kerntrace.cute and `iket` annotations, from CuTe DSL's real compiler to a probed twin."""

import pytest

pytest.importorskip("cutlass.cute")

import kerntrace.cute as kt
from kerntrace.compiler.origin import Origin
from kerntrace.compiler.table import describe_module
from kerntrace.errors import InstrumentError
from kerntrace.frontends import cute as front_end
from kerntrace.protocol import MARKERS_VARIABLE
from kerntrace.recording.sites import Kind
from tests.languages import cute_kernels as kernels
from tests.languages import cute_program
from tests.languages.checks import (
    Listener,
    arithmetic,
    kinds_and_names,
    ranges_named,
    sites_in,
    source_of,
    twin_of,
)
from tests.languages.cute_kernels import cubin_of
from tests.support.commands import cli, python, with_repository, write
from tests.support.compiling import machine_code
from tests.support.kernels import AWKWARD_NAME


@pytest.fixture(scope="module")
def listener():
    """The DSL has no way to take a hook away, so this one stays, and idles."""
    listener = Listener()
    listener.is_recording = True
    front_end.install(listener)
    listener.is_recording = False
    return listener


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_markers_have_their_names_payloads_and_lines(traced):
    sites = sites_in(cubin_of(kernels.words, options=""))
    assert {site.name: site.payload for site in sites if site.kind is Kind.MARK} == {
        "bool": "bool",
        "long": "s64",
        "byte": "u32",
        "short": "s32",
        "half": "f32",
        "double": "f64",
        "constant": "s32",
        "large": "s64",
        "true": "bool",
        "raw": "s32",
        "high": "s32",
        AWKWARD_NAME: None,
    }
    ranges = [site for site in sites if site.kind is not Kind.MARK]
    assert kinds_and_names(ranges) == ranges_named("all", "step", "helper")
    assert all(f'"{site.name}"' in source_of(site) for site in sites if site.name != AWKWARD_NAME)
    assert traced == []


def test_a_pipelines_words_reach_the_machine_code(traced):
    sites = sites_in(cubin_of(kernels.pipeline_words))
    assert {site.kind.value: (site.name, site.payload) for site in sites} == {
        "role": ("producer", None),
        "async_begin": ("load", "s32"),
        "async_end": ("load", "s32"),
        "flow_out": ("free", "s32"),
        "flow_in": ("free", "s64"),
        "counter": ("queued", "f32"),
    }
    assert all(source_of(site).startswith(f"kt.{site.kind.value}(") for site in sites)
    assert traced == []


@pytest.mark.parametrize(
    ("word", "value", "message"),
    [(kt.flow_in, 1.5, "a key is"), (kt.async_end, None, "a key is"), (kt.counter, None, "number")],
)
def test_a_key_is_an_integer_and_a_counter_has_a_value(word, value, message):
    with pytest.raises(InstrumentError, match=message):
        word("name", value)


def test_a_token_may_cross_trips_of_a_loop(traced):
    cubin = kernels.example().__cubin__
    assert sorted((site.kind.value, source_of(site)) for site in sites_in(cubin)) == [
        ("begin", 'iket.range_push("loop")'),
        ("begin", 'token = iket.range_start("step", step)'),
        ("end", "iket.range_end(token)"),
        ("end", "iket.range_end(token)  # the step before this one"),
        ("end", "iket.range_pop()"),
        ("mark", 'kt.mark("stored", block)'),
    ]
    assert set(arithmetic(cubin)) == {"fma"}
    assert traced == []


def test_a_token_may_start_and_end_on_different_branches(traced):
    assert kinds_and_names(sites_in(cubin_of(kernels.alternate_trips))) == ranges_named("pair")
    assert traced == []


def test_each_pop_ends_its_own_push(traced):
    sites = sites_in(cubin_of(kernels.specialised))
    assert kinds_and_names(sites) == [*ranges_named("all", "load", "mma"), ("mark", "stored")]
    pops = {site.name: source_of(site) for site in sites if "range_pop" in source_of(site)}
    assert pops == {name: f"iket.range_pop()  # {name}" for name in ("all", "load")}
    assert {site.name: site.payload for site in sites if site.payload} == {
        "load": "s32",
        "stored": "u32",
    }
    assert traced == []


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (kernels.either_push, "which push each pop ends"),
        (kernels.pop_of_an_earlier_trip, "which push each pop ends"),
        (kernels.overlapping_trips, '"load" is left out, as it starts again'),
        (kernels.overlapping_in_line, '"load" is left out, as it starts again'),
        (kernels.unnamed, "1 to 255 bytes"),
    ],
)
def test_what_cannot_be_shown_truly_is_left_out_with_a_word(traced, body, reason):
    assert kinds_and_names(sites_in(cubin_of(body))) == [("mark", "kept")]
    (warning,) = traced
    assert reason in warning


def test_the_payload_of_an_end_is_left_out_with_a_word(traced):
    sites = sites_in(cubin_of(kernels.ends_with_a_payload))
    assert [(site.kind, site.payload) for site in sites] == [(Kind.BEGIN, "s32"), (Kind.END, None)]
    (warning,) = traced
    assert "only the payload of its start" in warning


def test_without_line_information_iket_is_traced_and_the_remedy_is_named(traced):
    sites = sites_in(cubin_of(kernels.specialised, options=""))
    assert (len(sites), {site.line for site in sites}) == (7, {0})
    (warning,) = traced
    assert "CUTE_DSL_LINEINFO=1" in warning


def test_a_marker_between_a_multiply_and_its_add_leaves_them_fused(traced):
    cubin = cubin_of(kernels.between_multiply_and_add)
    assert kinds_and_names(sites_in(cubin)) == [("mark", "between")]
    assert (arithmetic(cubin), traced) == ({"fma": 1}, [])


def test_a_marker_on_a_branch_that_changes_the_rounding_is_warned_of(traced, listener):
    marked = cubin_of(kernels.on_a_branch_between_multiply_and_add)
    listener.is_recording = False
    plain = cubin_of(kernels.on_a_branch_between_multiply_and_add)
    assert arithmetic(plain) == {"fma": 1} != arithmetic(marked)
    (warning,) = describe_module(twin_of(marked), Origin())["warnings"]
    assert 'not fused, across a branch and the marker "step"' in warning


def test_a_payload_that_changes_the_rounding_is_warned_of(traced, listener):
    marked = arithmetic(cubin_of(kernels.records_a_product))
    listener.is_recording = False
    assert arithmetic(cubin_of(kernels.records_a_product)) == {"fma": 1} != marked
    (warning,) = traced
    assert 'may differ in their last bits: if the payload of the marker "product"' in warning


def test_a_marker_in_host_code_is_left_out(traced):
    program = kernels.compiled(kernels.marked_on_the_host, kernels.floats(128), kernels.Int32(4))
    assert sites_in(program.__cubin__) == []
    (warning,) = traced
    assert "host code" in warning


def test_a_marker_outside_any_compilation_does_nothing(traced):
    kt.mark("plain Python", 1)
    assert traced == []


def test_another_card_gets_the_untraced_kernel_and_one_warning(traced):
    marked, bare = (cubin_of(body, arch="sm_80") for body in (kernels.words, kernels.bare))
    assert machine_code(marked) == machine_code(bare)
    (warning,) = traced
    assert "markers need an sm_90 card, and the kernel is for sm_80" in warning


def test_a_kernel_that_iket_records_is_the_same_as_without_kerntrace(traced, listener):
    under_kerntrace = cubin_of(kernels.specialised, options="iket")
    listener.is_recording = False
    assert machine_code(under_kerntrace) == machine_code(
        cubin_of(kernels.specialised, options="iket")
    )
    assert machine_code(under_kerntrace) != machine_code(cubin_of(kernels.specialised, options=""))
    (warning,) = traced
    assert "IKET is recording" in warning


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("",), "1 to 255"), ((7,), "string"), (("x", [1]), "one number"), (("x", 2**63), "64 bits")],
)
def test_misuse_fails_even_untraced(arguments, message):
    with pytest.raises(InstrumentError, match=message):
        kt.mark(*arguments)


SCRIPT = """
from tests.languages.cute_kernels import bare, cubin_of, words
for name, body in {"words": words, "bare": bare}.items():
    open(f"{name}.bin", "wb").write(cubin_of(body))
"""


def test_only_a_run_that_can_record_them_gets_markers(tmp_path, no_gpu):
    def built(run, *command, **variables):
        done = run(*command, "s.py", cwd=tmp_path, env=with_repository() | variables)
        marked, bare = ((tmp_path / f"{name}.bin").read_bytes() for name in ("words", "bare"))
        return machine_code(marked) != machine_code(bare), done.stderr.count(
            "without their markers"
        )

    write(tmp_path / "s.py", SCRIPT)
    assert built(cli, "run", **{MARKERS_VARIABLE: "1"}) == (True, 0)
    assert built(python) == (False, 0)
    assert built(cli, "run", "--route=ptx") == (False, 1)


def test_the_dsls_next_front_end_gives_the_users_lines_too(tmp_path, no_gpu):
    variables = with_repository() | {MARKERS_VARIABLE: "1", "CUTE_DSL_ENABLE_PYIR": "1"}
    cli("run", write(tmp_path / "s.py", SCRIPT), cwd=tmp_path, env=variables)
    sites = sites_in((tmp_path / "words.bin").read_bytes())
    assert {site.file for site in sites} == {kernels.__file__}


def test_a_capture_says_that_it_cannot_have_the_markers(tmp_path):
    code = "import cutlass.cute, kerntrace.cute, kerntrace.client.hooks as h; h.watch_imports()"
    done = python("-c", code, cwd=tmp_path)
    assert done.stderr.count("without their markers: markers need `kerntrace run`") == 1


def test_an_exported_program_carries_its_markers(tmp_path, no_gpu):
    cute_program.build(tmp_path)
    for name, sites in {"marked": 6, "plain": 0}.items():
        (cubin,) = (tmp_path / name).glob("*.cubin")
        assert len(sites_in(cubin.read_bytes())) == sites
        assert cubin.read_bytes() in (tmp_path / name / "decay").read_bytes()
