"""Compiling without a GPU."""

import io
import re

from cuda.bindings import nvrtc
from elftools.elf.elffile import ELFFile

import kerntrace
from kerntrace.compiler import tools
from kerntrace.compiler.ptx import build


def source(text, arch="sm_90a", options=(), names=()):
    return build.standalone_source(text, arch, ("-ftz=true", *options), None, names)


def built(*arguments, **keywords):
    return build.build_source(source(*arguments, **keywords))


def nvrtc_cubin(described):
    """What NVRTC makes by itself, as it does for CuPy."""
    flags = [*described.options, f"-I{kerntrace.get_include()}", f"-arch={described.arch}"]
    _, program = nvrtc.nvrtcCreateProgram(described.text.encode(), b"k.cu", 0, [], [])
    for name in described.name_expressions:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
    assert nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags]) == (0,)
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return bytes(cubin)


def instructions(cubin):
    found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", tools.disassemble(cubin))
    assert found
    return [re.sub(r"\.L_x_\d+", "label", each) for each in found]


def machine_code(cubin):
    """Each function's bytes, which are quicker to compare than its instructions."""
    sections = ELFFile(io.BytesIO(cubin)).iter_sections()
    found = [each.data() for each in sections if each.name.startswith(".text.")]
    assert found
    return found


def without_probes(ptx):
    return re.sub(r"\n\t// kerntrace \{\n.*?\t// kerntrace \}\n", "", ptx, flags=re.DOTALL)


def without_markers(ptx):
    return re.sub(r"// kerntrace [a-z].*", "", ptx)
