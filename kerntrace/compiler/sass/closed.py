"""Tells NVIDIA's closed libraries by their functions' names, before any of their code is read.

Their licence forbids disassembling or changing them. A wrong yes only leaves a kernel unprobed.
"""

from __future__ import annotations

import re

# In a C++ symbol, a name follows its length.
_START = r"(?<![A-Za-z])"
_LIBRARIES = {
    "cuBLAS": r"cublas|nvjet|xmma|(?:ampere|volta|turing|maxwell|hopper|sm\d+)_\w*gemm"
    r"|cutlass\d?x?_(?:sm)?\d+_|gemv(?:2[NT]|NSP|x)_kernel|gemmSN_|gemmk1_kernel|splitKreduce_"
    r"|magma_[sdcz]gemmEx|(?:dot|axpy|scal|nrm2|asum|iamax)_kernel(?:_val|_ref)?I\w*cublas",
    "cuDNN": r"cudnn|implicit_convolve|winograd\w*(?:Forward|Wgrad)|nchwToNhwcKernel"
    r"|nhwcToNchwKernel",
    "cuFFT": r"cufft|(?:regular|vector|regular_bluestein)_fft|[sd]pRadix\d",
    "cuSPARSE": r"cusparse",
    "cuSOLVER": r"cusolver",
    "cuRAND": r"gen_sequenced|generate_seed_pseudo|gen_quasi|gen_mt(?:gp|19937)",
    "cuTENSOR": r"cutensor",
    "NPP": r"npp(?:[is][A-Z]|\d)",
    "nvJPEG": r"nvjpeg",
    "TensorRT": r"nvinfer|__myl_",
    "the CUDA device runtime": r"__cudaCDP|cudaCDP|cnp[A-Z]|__nv_static_\w*cudadevrt"
    r"|cuda_device_runtime|memcpy_3d_device|memset_3d_device",
}
_PATTERNS = {name: re.compile(rf"{_START}(?:{each})") for name, each in _LIBRARIES.items()}


def closed_library(symbol: str) -> str | None:
    return next((name for name, pattern in _PATTERNS.items() if pattern.search(symbol)), None)
