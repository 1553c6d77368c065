"""A program that calls libcuda.so.1 by hand, with stand_in_loader.c behind the boundary.

Its argument is the rest of its text, which may use every name here. It imports little, as each
test starts it afresh.
"""

import ctypes
import sys

NOT_READY, REFUSED = 600, 999
REGISTERS, DYNAMIC_SHARED, CACHE_CONFIG = 4, 8, 16
NO_OPTIONS = (0,) * 6

cuda, stand_in = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libkerntrace_driver.so")
stand_in.module_of.restype = stand_in.thing_of.restype = ctypes.c_void_p
calls, hooks = [], {}  # a hook runs before the stand-in's function of that name, and may fail it
own_modules = set()


class Thing(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 65),
        ("module", ctypes.c_void_p),
        ("values", ctypes.c_int * 17),
    )


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)
def _before_call(name):
    calls.append(name.decode())
    return hooks.get(name.decode(), int)() or 0


def variable(name):
    return ctypes.c_long.in_dll(stand_in, name)


def words(*values):
    return (ctypes.c_long * 32)(*values)


def status_of(function, *arguments):
    function = getattr(cuda, function) if isinstance(function, str) else function
    return function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))


def call(function, *arguments):
    assert (status := status_of(function, *arguments)) == 0, (function, status)


def get(function, *arguments):
    call(function, out := words(), *arguments)
    return out[0]


def read(name):
    with open(name, "rb") as file:
        return file.read()


def module_of(handle):
    return stand_in.module_of(ctypes.c_void_p(handle))


def thing_of(handle):
    return Thing.from_address(stand_in.thing_of(ctypes.c_void_p(handle)))


def load(function, *arguments):
    own_modules.add(module_of(handle := get(function, *arguments)))
    return handle


def function_in(file="k.cubin", name=b"twice"):
    return get("cuModuleGetFunction", load("cuModuleLoadData", read(file)), name)


def kernel_in(file="k.cubin", name=b"twice"):
    return get("cuLibraryGetKernel", load("cuLibraryLoadData", read(file), *NO_OPTIONS), name)


def launched():
    return variable("launched").value


def whose():
    """Whether the last launch was of a module that the program loaded."""
    return "own" if module_of(launched()) in own_modules else "twin"


def image_of(handle):
    address, _, size = (ctypes.c_long * 3).from_address(module_of(handle))
    return ctypes.string_at(address, size)


def try_launch(function, stream=0, by="cuLaunchKernel", grid=(1, 1, 1)):
    variable("launched").value = 0
    return status_of(by, function, *grid, 32, 1, 1, 0, stream, 0, 0)


def launch(function, stream=0, by="cuLaunchKernel", grid=(1, 1, 1)):
    assert (status := try_launch(function, stream, by, grid)) == 0, status
    assert thing_of(launched()).name == thing_of(function).name
    assert variable("launched_on").value == stream
    return whose()


def replay(stream=0, graph=0):
    call("cuGraphLaunch", graph, stream)
    return whose()


def fail(name, status=REFUSED):
    hooks[name] = lambda: status


def say(*values):
    for each in values:
        print(repr(each), flush=True)


if __name__ == "__main__":
    variable("before_call").value = ctypes.cast(_before_call, ctypes.c_void_p).value
    _linked = ctypes.create_string_buffer(read("k.cubin"))
    variable("linker_output").value = ctypes.addressof(_linked)
    exec(sys.argv[1])
    variable("before_call").value = 0
