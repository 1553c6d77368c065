"""What the driver's boundary launches. No GPU takes part, and no kernel runs.

The boundary, the supervisor and the twins are real. The driver and the rings are stand-ins.
"""

import shutil
import struct
from dataclasses import replace

import pytest

from kerntrace import protocol
from kerntrace.compiler.sass.build import probe_cubin
from kerntrace.compiler.sass.cubin import CubinFile
from kerntrace.config import Auto, ProbeConfig
from kerntrace.device import boundary
from kerntrace.errors import DeviceError, InstrumentError
from kerntrace.supervisor.run_state import RunState
from kerntrace.supervisor.traced_process import TracedProcess
from kerntrace.supervisor.twins import COPIES_CONSTANTS, TwinMaker
from tests.boundary.conftest import AUTO, CONTROL, SLOTS

pytestmark = [
    pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc"),
    pytest.mark.usefixtures("remembered_tools"),
]


def untouched(reason, name="twice"):
    return [f"1 kernel ran untouched, as {reason}: {name}"]


def missed(reason, name="twice"):
    return f"some launches of {name} ran without probes: {reason}"


# Loading

EVERY_WAY = """
    image = read(path)
    for module in (
        load("cuModuleLoad", path.encode()),
        load("cuModuleLoadData", image),
        load("cuModuleLoadDataEx", image, 1, words(12), words()),  # which only asks for a log
        load("cuModuleLoadFatBinary", image),
    ):
        say(launch(get("cuModuleGetFunction", module, b"twice")))
    say(launch(get("cuModuleEnumerateFunctions", 4, load("cuModuleLoadData", image))))
    for find in (
        lambda of: get("cuLibraryGetKernel", of, b"twice"),
        lambda of: get("cuLibraryEnumerateKernels", 4, of),
        lambda of: get("cuKernelGetFunction", get("cuLibraryGetKernel", of, b"twice")),
        lambda of: get("cuModuleGetFunction", get("cuLibraryGetModule", of), b"twice"),
    ):
        say(launch(find(load("cuLibraryLoadData", image, *NO_OPTIONS))))
        say(launch(find(load("cuLibraryLoadFromFile", path.encode(), *NO_OPTIONS))))
"""


@pytest.mark.parametrize("file", ["k.cubin", "k.fatbin", "k.ptx", "ptx.fatbin"])
def test_every_way_of_loading_leads_to_a_twin(run, file):
    said, notes = run(f"\n    path = {file!r}{EVERY_WAY}")
    assert said == ["twin"] * 13
    assert ["came only as PTX" in each for each in notes] == ([True] if "ptx" in file else [])


def test_every_way_of_launching_takes_the_one_twin(run, asked):
    said, notes = run("""
        function = function_in()
        for suffix in ("", "_ptsz"):
            for stream in (0, 77):
                say(launch(function, stream, "cuLaunchKernel" + suffix))
                say(launch(function, stream, "cuLaunchCooperativeKernel" + suffix))
                variable("launched").value = function
                call("cuLaunchKernelEx" + suffix, words(0, 0, 0, 0, stream), function, 0, 0)
                say(whose())
        say(calls.count("cuModuleLoadData"), calls.count("cuLaunchKernel_ptsz"))
    """)
    assert (said, notes, len(asked)) == (["twin"] * 12 + [2, 2], [], 1)


@pytest.mark.parametrize("function", ["cuGetProcAddress", "cuGetProcAddress_v2"])
def test_a_function_that_is_asked_for_by_name_is_the_boundarys_if_it_has_one(run, function):
    said, _ = run(f"""
        def whose_function(name, version, flags, exported):
            call("{function}", name, out := words(), version, flags, 0)
            places = {{"boundary": cuda, "driver": stand_in}}
            return [
                place for place, library in places.items()
                if ctypes.cast(library[exported], ctypes.c_void_p).value == out[0]
            ]
        say(whose_function(b"cuLaunchKernel", 12000, 0, "cuLaunchKernel"))
        say(whose_function(b"cuLaunchKernel", 12000, 2, "cuLaunchKernel_ptsz"))
        say(whose_function(b"cuGraphAddKernelNode", 11000, 0, "cuGraphAddKernelNode"))
        say(whose_function(b"cuGraphAddKernelNode", 12000, 0, "cuGraphAddKernelNode_v2"))
        say(whose_function(b"cuGetProcAddress", 12000, 0, "cuGetProcAddress_v2"))
        say(whose_function(b"cuMemMap", 12000, 0, "cuMemMap"))
        say(status_of("{function}", b"cuNoSuchThing", words(), 12000, 0, 0))
    """)
    assert said == [*[["boundary"]] * 5, ["boundary", "driver"], 500]


def test_the_twin_is_tied_to_the_rings_and_to_the_originals_variables(run, folder):
    (_, image, bias), _ = run("""
        launch(function_in(name=b"scaled"))
        say(launch(function := function_in()), image_of(launched()))
        say(get("cuModuleGetGlobal_v2", 0, module_of(function), b"bias"))
    """)
    twin = CubinFile(image)
    whole = probe_cubin(
        (folder / "k.cubin").read_bytes(), replace(AUTO, kernels=("twice",), takes_turns=True)
    )
    whole = whole.linked(CONTROL, SLOTS, {"twice": 2})
    (expected,) = (each for each in CubinFile(whole).functions if each.symbol == "twice")
    assert [(each.symbol, each.code) for each in twin.functions] == [("twice", expected.code)]
    assert struct.pack("<Q", bias) in twin.elf.data(twin.sections[".nv.constant4"])


def test_an_image_may_be_freed_once_it_is_loaded(run, asked, folder):
    said, _ = run("""
        for file in ("k.cubin", "k.fatbin"):
            image = ctypes.create_string_buffer(read(file))
            wrapper = words(1 << 32 | 0x466243B1, ctypes.addressof(image))  # as nvcc makes them
            module = load("cuModuleLoadData", wrapper if "fat" in file else image)
            ctypes.memset(image, 0, len(image))
            say(launch(get("cuModuleGetFunction", module, b"twice")))
    """)
    assert said == ["twin"] * 2
    assert asked == [(folder / name).read_bytes() for name in ("k.cubin", "k.fatbin")]


def test_nothing_is_read_past_an_images_end(run):
    """An unlinked cubin's sections claim room for variables that are not in the file."""
    said, notes = run("""
        import mmap
        pages, libc = mmap.mmap(-1, 2 << 16), ctypes.CDLL(None)
        end = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + (1 << 16)
        call(libc.mprotect, end, 1 << 16, 0)
        for image in (read("k.cubin"), read("k.ptx") + b"\\0", read("unlinked.cubin")):
            ctypes.memmove(end - len(image), image, len(image))
            module = load("cuModuleLoadData", end - len(image))
            say(launch(get("cuModuleGetFunction", module, b"twice")))
    """)
    assert said == ["twin", "twin", "own"]
    assert notes[1:] == untouched("it is not linked yet; link it with `nvcc -dlink -cubin`")


def test_a_load_that_fails_is_the_programs_to_see(run):
    said, notes = run("""
        fail("cuModuleLoadData", 200)
        say(status_of("cuModuleLoadData", words(), 8))  # not an address that can be read
        say(status_of("cuModuleLoad", words(), b"absent.cubin"), try_launch(0), try_launch(8))
    """)
    assert (said, notes) == ([200, 500, 400, 400], [])


# Which kernels


def test_without_auto_only_a_kernel_with_markers_has_a_twin(run, asked):
    text = """
        say(launch(function_in()))
        say(*(launch(function_in("marked.cubin", name)) for name in (b"plain", b"marked")))
    """
    assert run(text, ProbeConfig()) == (["own", "own", "twin"], [])
    assert not any(b"twice" in each for each in asked)


def test_a_kernel_that_the_filter_leaves_out_is_not_remarked_on(run):
    text = "say(*(launch(function_in(name=each)) for each in (b'scaled', b'nothing', b'twice')))"
    config = ProbeConfig(("tw*",), auto=Auto.WARPS)
    said, notes = run(text, config)
    assert said == ["own", "own", "twin"]
    assert notes == ["only the warps that fit --kernel 'tw*' were recorded"]


def test_a_front_end_keeps_its_own_launches_and_modules_from_the_boundary(run):
    said, notes = run("""
        import threading
        from kerntrace.frontends import boundary
        with boundary.hands_off(boundary.MODULES):
            kept = function_in()
        function = function_in()
        with boundary.hands_off(boundary.LAUNCHES):
            say(launch(function))
            (other := threading.Thread(target=lambda: say(launch(function)))).start()
            other.join()
        say(launch(function), launch(kept))
    """)
    assert (said, notes) == (["own", "twin", "twin", "own"], [])


@pytest.mark.parametrize(
    "loading",
    [
        "load('cuModuleLoadData', holder.image)",
        "load(lambda *more: holder.load_for(cuda.cuModuleLoadData, *more), read('k.cubin'))",
        "load(lambda *more: holder.load_for(cuda.cuModuleLoad, *more), b'k.cubin')",
    ],
    ids=["held", "loaded", "loaded from a file"],
)
def test_what_a_file_with_a_closed_librarys_name_loads_is_never_read(run, asked, loading):
    said, notes = run(f"""
        for name in ("./libcublas_named_ours.so", "./libours.so"):
            holder = ctypes.CDLL(name)
            say(launch(get("cuModuleGetFunction", {loading}, b"twice")))
    """)
    assert (said, len(asked)) == (["own", "twin"], 1)
    assert notes == [
        "1 kernel of cuBLAS could only be timed, as NVIDIA's licence forbids more: twice"
    ]


def test_nor_is_what_it_holds_behind_a_wrapper_that_lies_elsewhere(run, asked):
    said, notes = run("""
        image = ctypes.cast(ctypes.CDLL("./libcublas_named_ours.so").image, ctypes.c_void_p)
        module = load("cuModuleLoadData", words(1 << 32 | 0x466243B1, image.value))
        say(launch(get("cuModuleGetFunction", module, b"twice")))
    """)
    assert (said, asked) == (["own"], [])
    assert "1 kernel of cuBLAS could only be timed" in notes[0]


# Attributes, graphs and pauses


def test_attributes_are_copied_whenever_they_are_set(run):
    said, notes = run("""
        def show():
            values = thing_of(launched()).values
            say([whose(), values[DYNAMIC_SHARED], values[CACHE_CONFIG]])
        function, kernel = function_in(), kernel_in()
        for size, config in ((100_000, 1), (200_000, 0)):
            call("cuFuncSetAttribute", function, DYNAMIC_SHARED, size)
            launch(function), show()
            call("cuFuncSetCacheConfig", function, config)
            launch(function), show()
        launch(kernel)
        call("cuKernelSetAttribute", DYNAMIC_SHARED, 70_000, kernel, 0)
        launch(kernel), show()
        call("cuKernelSetCacheConfig", kernel, 2, 0)
        launch(get("cuKernelGetFunction", kernel)), show()
    """)
    settings = [(100_000, 0), (100_000, 1), (200_000, 1), (200_000, 0), (70_000, 0), (70_000, 2)]
    assert (said, notes) == ([["twin", *each] for each in settings], [])


def test_an_attribute_that_another_thread_sets_meanwhile_is_not_lost(run):
    said, _ = run("""
        import threading
        launch(function := function_in())
        call("cuFuncSetCacheConfig", function, 1)
        change = "cuFuncSetAttribute", function, DYNAMIC_SHARED, 100_000
        other = threading.Thread(target=call, args=change)
        def interrupt():  # as the last of the settings is copied
            del hooks["cuFuncSetCacheConfig"]
            other.start(), other.join(0.1)
        hooks["cuFuncSetCacheConfig"] = interrupt
        launch(function), other.join()
        say(launch(function), thing_of(launched()).values[DYNAMIC_SHARED])
    """)
    assert said == ["twin", 100_000]


def test_a_graphs_node_holds_the_twin_and_shows_the_original(run):
    said, notes = run("""
        function = function_in()
        setters = {"AddKernelNode": 4, "KernelNodeSetParams": 1, "ExecKernelNodeSetParams": 2}
        setters |= {f"{name}_v2": before for name, before in setters.items()}
        setters |= {"AddNode": 4, "AddNode_v2": 5, "NodeSetParams": 1, "ExecNodeSetParams": 2}
        for name, before in setters.items():
            call(stand_in.cuGraphKernelNodeSetParams_v2, 0, words())
            given = words(function, 5) if "Kernel" in name else words(0, 0, function, 5)
            kept = list(given)
            call(f"cuGraph{name}", *[0] * before, given)
            say([replay(), list(given) == kept])
        getters = {"KernelNodeGetParams": 0, "KernelNodeGetParams_v2": 0, "NodeGetParams": 2}
        for name, at in getters.items():
            call(f"cuGraph{name}", 0, out := words())
            say(out[at : at + 2] == [function, 5])
    """)
    assert (said, notes) == ([["twin", True]] * 10 + [True] * 3, [])


def test_so_does_one_that_was_given_a_librarys_kernel(run):
    said, _ = run("""
        kernel = kernel_in()
        call("cuGraphKernelNodeSetParams_v2", 0, words(*[0] * 7, kernel))
        call("cuGraphKernelNodeGetParams_v2", 0, out := words())
        say(replay(), launch(out[0]))
        say([out[0], out[7]] == [get("cuKernelGetFunction", kernel), kernel])
        call("cuGraphKernelNodeSetParams_v2", 0, words(*[0] * 7, kernel, 99))  # in another context
        say(replay())
    """)
    assert said == ["twin", "twin", True, "own"]


def test_a_pause_launches_originals_but_graphs_still_get_twins(run):
    text = """
        from kerntrace.frontends import boundary
        say(launch(function := function_in()), calls.count("cuModuleLoadData"))
        boundary.set_paused(False)
        say(launch(function))
        boundary.set_paused(True)
        say(launch(function))
        variable("capturing").value = 77
        say(launch(function, 77))
        call("cuGraphKernelNodeSetParams", 0, words(function))
        say(replay())
    """
    said, notes = run(text, **{protocol.PAUSED_VARIABLE: "1"})
    assert (said, notes) == (["own", 1, "twin", "own", "twin", "twin"], [])


# The end of a module, a context or a process


def test_a_twin_goes_with_its_original_whose_handle_may_be_reused(run):
    said, notes = run("""
        for unload, owner, find in (
            ("cuModuleUnload", module_of, function_in),
            ("cuLibraryUnload", lambda kernel: module_of(kernel) + 8, kernel_in),
        ):
            launch(first := find())
            twin = launched()
            call(unload, owner(first))
            say([module_of(first), module_of(twin), try_launch(first)])
            second = find("marked.cubin", b"marked")
            say([second == first, launch(second)])
            call(unload, owner(second))
    """)
    assert (said, notes) == ([[None, None, 400], [True, "twin"]] * 2, [])


def test_a_librarys_module_that_the_driver_will_not_unload_keeps_its_twins(run):
    said, _ = run("""
        library = load("cuLibraryLoadData", read("k.cubin"), *NO_OPTIONS)
        launch(kernel := get("cuLibraryGetKernel", library, b"twice"))
        say(status_of("cuModuleUnload", get("cuLibraryGetModule", library)), launch(kernel))
    """)
    assert said == [400, "twin"]


def test_after_a_reset_the_new_context_gets_its_own_twins_and_rings(run):
    said, notes = run("""
        kernel, old = kernel_in(), function_in()
        launch(kernel), launch(old)
        stand_in.reset_device()
        new = function_in("marked.cubin", b"marked")
        say(new == old, launch(new), launch(kernel), calls.count("cuMemAddressReserve"))
    """)
    assert (said, notes) == ([True, "twin", "twin", 2], [])


def test_threads_that_launch_at_once_share_one_twin(run, asked):
    said, notes = run("""
        import threading
        function, together = function_in(), threading.Barrier(4)
        def work():
            together.wait()
            statuses.extend(try_launch(function) for _ in range(20))
        statuses, threads = [], [threading.Thread(target=work) for _ in range(4)]
        [each.start() for each in threads], [each.join() for each in threads]
        say(statuses == [0] * 80, launch(function), calls.count("cuModuleLoadData"))
    """)
    assert (said, notes, len(asked)) == ([True, "twin", 2], [], 1)


def test_a_child_that_is_forked_while_a_twin_is_being_made_asks_for_itself(run):
    text = """
        import os, threading
        inside, forked = threading.Event(), threading.Event()
        launch(function_in())
        def hold():  # with both of the boundary's locks taken
            del hooks["cuStreamQuery"]
            inside.set(), forked.wait()
        hooks["cuStreamQuery"] = hold
        (other := threading.Thread(target=launch, args=[function_in()])).start()
        inside.wait()
        if not (child := os.fork()):
            say(launch(function_in()))
            os._exit(0)
        say(os.waitpid(child, 0)[1])
        forked.set(), other.join()
        say(whose())
    """
    assert run(text, PYTHONWARNINGS="ignore") == (["twin", 0, "twin"], [])


# Constants


def test_each_stream_has_a_twin_whose_constants_are_copied_before_every_launch(run):
    said, notes = run("""
        def factors(function):
            address = get("cuModuleGetGlobal_v2", 0, module_of(function), b"factors")
            return (ctypes.c_int * 5).from_address(address)
        function, twins = function_in(name=b"scaled"), []
        for value, stream in enumerate((77, 78, 77), 1):
            factors(function)[:] = [value] * 5
            launch(function, stream), twins.append(launched())
            say([variable("copied_on").value, *factors(launched())])
        say(twins[0] == twins[2] != twins[1], factors(twins[1])[0])
    """)
    assert said == [[77, 1, 1, 1, 1, 0], [78, 2, 2, 2, 2, 0], [77, 3, 3, 3, 3, 0], True, 2]
    assert notes == [COPIES_CONSTANTS]


@pytest.mark.parametrize("before", ["", "launch(function)"], ids=["at first", "later"])
def test_a_graph_gets_the_original_of_a_kernel_that_reads_constants(run, before):
    said, notes = run(f"""
        function = function_in(name=b"scaled")
        {before}
        calls.clear()
        variable("capturing").value = 77
        call("cuGraphKernelNodeSetParams", 0, words(function))
        say(replay(), launch(function, 77), "cuMemcpyDtoDAsync_v2" in calls, launch(function, 78))
    """)
    assert said == ["own", "own", False, "twin"]
    reason = "it reads __constant__ variables, which cannot be kept in step in a graph"
    assert missed(reason, "scaled") in notes


def test_such_a_kernel_has_twins_on_only_so_many_streams(run):
    said, notes = run("""
        function = function_in(name=b"scaled")
        say(*(launch(function, stream) for stream in (*range(100, 165), 100)))
    """)
    assert said == ["twin"] * 64 + ["own", "twin"]
    assert missed("it reads __constant__ variables, on over 64 streams", "scaled") in notes


# A busy GPU


def test_a_twin_is_loaded_only_once_the_gpu_is_idle(run):
    said, notes = run("""
        call("cuGraphKernelNodeSetParams", 0, words(function_in()))
        replay(77)
        function, answers = function_in(), [NOT_READY] * 3
        hooks["cuStreamQuery"] = lambda: answers and answers.pop()
        hooks["cuModuleLoadData"] = lambda: say(len(answers))
        say(launch(function))
    """)
    assert (said, notes) == ([0, "twin"], [])


@pytest.mark.parametrize(
    "work",
    [
        "launch(running, 77); call('cuStreamDestroy_v2', 77)",
        "(other := Thread(target=launch, args=(running, 0, 'cuLaunchKernel_ptsz'))).start(); "
        "other.join()",
    ],
    ids=["destroyed", "another thread's"],
)
def test_work_on_a_stream_that_cannot_be_asked_is_waited_for_too(run, work):
    said, notes = run(f"""
        from threading import Thread
        running, function, answers = function_in(), function_in(), [NOT_READY] * 3
        {work}
        hooks["cuEventQuery"] = lambda: answers and answers.pop()
        hooks["cuModuleLoadData"] = lambda: say(len(answers))
        say(launch(function), calls.count("cuEventDestroy_v2"))
    """)
    assert (said, notes) == ([0, "twin", 1], [])


def test_a_librarys_module_may_be_found_from_one_of_its_functions(run):
    said, _ = run("""
        module = get("cuFuncGetModule", get("cuKernelGetFunction", kernel_in()))
        say(launch(get("cuModuleGetFunction", module, b"twice")))
    """)
    assert said == ["twin"]


def test_a_descriptor_that_the_program_has_taken_over_is_left_alone(run):
    said, _ = run("""
        import os, socket
        launch(function_in())
        os.closerange(3, 64)
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        pairs = [socket.socketpair(type=kind) for _ in range(8)]
        say(launch(function_in()))
        import select
        say(select.select([each for pair in pairs for each in pair], [], [], 0)[0])
    """)
    assert said == ["twin", []]


def test_a_gpu_that_is_never_idle_is_waited_for_once_and_tried_again_later(run):
    text = """
        launch(running := function_in(), 77)
        function = function_in()
        fail("cuStreamQuery", NOT_READY)
        say(launch(function), launch(running, 77))
        calls.clear()
        say(launch(function), calls.count("cuStreamQuery"))
        hooks.clear()
        ctypes.c_long.in_dll(ctypes.CDLL(None), "naps").value = 0
        say(launch(function))
    """
    said, notes = run(text, LD_PRELOAD="./libhasty.so")
    assert said == ["own", "twin", "own", 2, "twin"]  # which asks once about each stream
    assert notes == [missed("the GPU was never idle, and loading probes would wait for it")]


@pytest.mark.parametrize(
    "change", ["variable('capturing').value = 77", "call('cuStreamDestroy_v2', 77)"]
)
def test_a_stream_that_is_being_captured_or_has_gone_is_not_asked_about(run, change):
    said, _ = run(f"""
        launch(function_in(), 77)
        {change}
        say(launch(function_in(), 78), "cuStreamQuery" in calls)
    """)
    assert said == ["twin", False]


# Failures

DIFFERS = "thing_of(function).values[{}] = {}"
OTHER_CODE = "the driver runs other code for it than kerntrace has found"
OBSTACLES = {
    "another card": ("variable('major').value = 8", "only sm_90 machine code can be probed"),
    "rejected": ("fail('cuModuleLoadData')", "the driver does not load it with probes"),
    "no rings": ("fail('cuMemMap')", "its process cannot map the rings"),
    "no variable": (
        "fail('cuModuleGetGlobal_v2')",
        "the driver does not say where its variables are",
    ),
    "other threads": (DIFFERS.format(0, 512), OTHER_CODE),
    "other shared memory": (DIFFERS.format(1, 16), OTHER_CODE),
    "another stack": (DIFFERS.format(3, 16), OTHER_CODE),
    "other registers": (DIFFERS.format(4, 40), OTHER_CODE),
    "forced to compile": (
        "import os; os.environ['CUDA_FORCE_PTX_JIT'] = '1'",
        "CUDA_FORCE_PTX_JIT or CUDA_FORCE_JIT is set",
    ),
    "no descriptors": (
        "import resource as r; launch(function_in()); r.setrlimit(r.RLIMIT_NOFILE, (4, 4))",
        "there was no memory or no file descriptor to spare",
    ),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_after_an_obstacle_the_original_is_launched_and_the_reason_is_noted(run, name):
    change, reason = OBSTACLES[name]
    said, notes = run(f"""
        function = function_in()
        {change}
        say(launch(function))
        calls.clear()
        say(launch(function), "cuDeviceGetAttribute" in calls)  # it is not tried again
    """)
    assert (said, notes) == (["own", "own", False], untouched(reason))


NOT_TAKEN = "the driver does not take its attributes or its constants"
PASSING = {
    "attribute": (
        "call('cuFuncSetAttribute', function, DYNAMIC_SHARED, 9); fail('cuFuncSetAttribute')",
        NOT_TAKEN,
    ),
    "copy": ("fail('cuMemcpyDtoDAsync_v2')", NOT_TAKEN),
    "stream": (
        "variable('foreign_stream').value = 77",
        "its stream is not of the current context",
    ),
    "launch": (
        "answers = [0, REFUSED]; hooks['cuLaunchKernel'] = answers.pop",
        "the driver does not launch it with probes",
    ),
}


@pytest.mark.parametrize("name", PASSING)
def test_an_obstacle_that_passes_costs_only_its_own_launches(run, name):
    change, reason = PASSING[name]
    said, notes = run(f"""
        function = function_in(name=b"scaled")
        {change}
        say(launch(function, 77))
        hooks.clear()
        variable("foreign_stream").value = 0
        say(launch(function, 77))
    """)
    assert (said, notes) == (["own", "twin"], [COPIES_CONSTANTS, missed(reason, "scaled")])


def test_a_launch_that_is_wrong_in_itself_fails_with_its_first_error(run):
    said, notes = run("""
        hooks["cuLaunchKernel"] = [901, 1].pop  # the first failure ends a capture
        say(try_launch(function_in()))
    """)
    assert (said, notes) == ([1], [])


def test_ptx_is_left_alone_unless_it_compiles_as_it_did_for_the_program(run):
    reason = "it has no machine code for this card that kerntrace can get at"
    said, notes = run("""
        most_registers = 1, words(0), words(32)
        module = load("cuModuleLoadDataEx", read("k.ptx"), *most_registers)
        say(launch(get("cuModuleGetFunction", module, b"twice")), "cuLinkCreate_v2" in calls)
        fail("cuLinkComplete")
        say(launch(function_in("k.ptx")), calls.count("cuLinkDestroy"))
    """)
    assert (said, notes) == (["own", False, "own", 1], untouched(reason))


def test_what_is_compiled_again_must_fit_wherever_the_original_does(run):
    said, notes = run("""
        for threads, registers in ((0, 8), (1024, 0)):  # the twin has 0 of each
            values = thing_of(function := function_in("k.ptx")).values
            values[0], values[REGISTERS] = threads, registers
            say(launch(function))
    """)
    reason = "it came as PTX, and needs more when compiled again; build it for sm_90"
    assert (said, notes[1:]) == (["twin", "own"], untouched(reason))


def test_a_kernel_that_cannot_be_probed_has_its_reason_noted(run):
    reason = "it has too few registers for the probe at its start"
    assert run("say(launch(function_in(name=b'nothing')))") == (
        ["own"],
        untouched(reason, "nothing"),
    )


@pytest.mark.parametrize(
    ("owner", "method", "error", "reason"),
    [
        (RunState, "make_rings", DeviceError, "it needs rings that it can share, and it says no"),
        (TwinMaker, "make", InstrumentError, "it says no"),
        (TwinMaker, "make", OSError, "it says no"),
    ],
)
def test_so_has_one_that_the_supervisor_refuses(run, monkeypatch, owner, method, error, reason):
    def refuse(*_):
        raise error("it says no")

    monkeypatch.setattr(owner, method, refuse)
    assert run("say(launch(function_in()))") == (["own"], untouched(reason))


def test_a_program_goes_on_without_a_supervisor(run):
    text = "say(launch(function_in()), launch(kernel_in()))"
    assert run(text, **{protocol.SOCKET_VARIABLE: "gone"}) == (["own", "own"], [])


def test_or_with_one_that_hangs_up_and_keeps_the_twins_that_it_has(run, monkeypatch):
    answer = TracedProcess._on_twin

    def hang_up(self, request):
        if request["symbol"] == b"scaled".hex():
            raise protocol.ProtocolError
        return answer(self, request)

    monkeypatch.setattr(TracedProcess, "_on_twin", hang_up)
    monkeypatch.setattr(TracedProcess, "_await_exit", lambda _: False)
    said, notes = run("""
        import signal
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as in a program without Python
        launch(first := function_in())
        say(launch(function_in(name=b"scaled")), launch(function_in()), launch(first))
    """)
    assert said == ["own", "own", "twin"]
    assert notes == ["a process sent what this kerntrace does not understand, and was cut off"]


@pytest.mark.parametrize("name", ["a:b", "a;b", "$LIB"])
def test_a_folder_that_the_loader_would_misread_is_refused(name, tmp_path):
    with pytest.raises(DeviceError, match="set TMPDIR to a plainer name"):
        boundary.set_up(tmp_path / name)
