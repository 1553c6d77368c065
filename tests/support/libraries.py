"""Compiles Triton and Numba kernels without a GPU."""

from kerntrace.config import Auto, ProbeConfig


def triton_kernel(function, pointers, capability=90, options=None, **constants):
    import triton
    from triton.backends.compiler import GPUTarget

    signature = {name: "constexpr" if name in constants else "i32" for name in function.arg_names}
    signature |= {name: f"*{kind}" for name, kind in pointers.items()}
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(function.arg_names)
        if name not in constants
    }
    source = triton.compiler.ASTSource(function, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


def triton_source(kernel, auto=""):
    from kerntrace.frontends import triton

    marked = triton.compile_with_markers(kernel, print) or kernel
    metadata = kernel.metadata._asdict()
    return triton.describe(
        kernel.asm["ptx"], marked.asm["ptx"], metadata, ProbeConfig(auto=Auto(auto))
    )


def numba_library(function, signature, monkeypatch, **options):
    """Numba asks the device only for its compute capability."""
    from types import SimpleNamespace

    from numba.cuda import codegen, dispatcher
    from numba.cuda.core import sigutils

    device = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: device)
    monkeypatch.setattr(codegen.devices, "get_context", lambda: SimpleNamespace(device=device))
    return dispatcher._Kernel(
        function, sigutils.normalize_signature(signature)[0], **options
    ).library
