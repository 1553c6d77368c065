"""Builds a PyTorch extension just in time. With no PyTorch header, that is quick."""

import ctypes
import hashlib

import torch
from torch.utils.cpp_extension import load_inline

import kerntrace

SOURCE = r"""
#include <kerntrace.cuh>
__global__ void mirror(float* x) {
    __shared__ float tile[128];
    KT_RANGE("mirror");
    tile[threadIdx.x] = x[blockIdx.x * 128 + threadIdx.x] * 0.3f;
    __syncthreads();
    x[blockIdx.x * 128 + threadIdx.x] += tile[127 - threadIdx.x] * 1.7f;
}
extern "C" void launch(float* x, int blocks) { mirror<<<blocks, 128>>>(x); }
"""

if __name__ == "__main__":
    path = load_inline(
        "mirror",
        "",
        SOURCE,
        extra_include_paths=[kerntrace.get_include()],
        is_python_module=False,
        no_implicit_headers=True,
    )
    torch.manual_seed(0)
    x = torch.randn(8, 128, device="cuda")
    ctypes.CDLL(path).launch(ctypes.c_void_p(x.data_ptr()), 8)
    print("digest", hashlib.sha256(x.cpu().numpy()).hexdigest())
