"""Tells NVIDIA's closed libraries by their functions' names, before any of their code is read.

Their licence forbids disassembling or changing them. A wrong yes only leaves kernels unprobed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from kerntrace.recording.sites import CLOSED_PREFIX

# A name starts its symbol or, in C++, follows its length. A public type such as cublasOperation_t
# may be the parameter of anyone's kernel.
_NAME = r"(?<![A-Za-z_])(?:{})(?![A-Za-z]*_t(?![a-z]))"
_LIBRARIES = {
    "cuBLAS": r"cublas|nvjet_|sm\d+_xmma_|xmma_|(?:ampere|maxwell|turing|volta)_\w+_\d+x\d+"
    r"|cutlass_\d\d+_|cutlass3x_sm\d+_|gemv(?:2[NT]|NSP|x)_kernel|gemmSN_|gemmk1_kernel"
    r"|splitKreduce_kernel",
    "cuDNN": r"cudnn|implicit_convolve[N_]|nchwToNhwcKernel|nhwcToNchwKernel",
    "cuFFT": r"cufft[A-Z]|(?:regular|regular_bluestein|vector)_fft|[sd]pRadix\d",
    "cuRAND": r"gen_sequenced|generate_seed_pseudo|gen_quasi|gen_mt(?:gp|19937)",
    "cuSOLVER": r"cusolver",
    "cuSPARSE": r"cusparse",
    "cuTENSOR": r"cutensor",
    "NPP": r"npp(?:[is][A-Z]|\d)",
    "nvJPEG": r"nvjpeg",
    "TensorRT": r"nvinfer|__myl_",
}
_PATTERNS = {name: re.compile(_NAME.format(each)) for name, each in _LIBRARIES.items()}
_DEVICE_RUNTIME = re.compile(
    r"^_*(?:cuda[A-Z]|cnp[A-Z])|(?<![A-Za-z_])cnprt[A-Z]|cuda_device_runtime|cudadevrt"
    r"|mem(?:cpy|set)_3d_device"
)


def closed_library(symbols: Iterable[str]) -> tuple[str, str] | None:
    """A library and one symbol of it. That settles it for the whole cubin, whose other names may
    give nothing away."""
    found = ((name, each) for each in symbols for name in _PATTERNS if _PATTERNS[name].search(each))
    return next(found, None)


def is_device_runtime(symbol: str) -> bool:
    """That library alone is linked into the same cubin as the user's own kernels."""
    return bool(_DEVICE_RUNTIME.search(symbol))


def label_of(library: str) -> str:
    """The reason that a recording gives for such a kernel."""
    return f"{CLOSED_PREFIX}{library}"
