"""TileLang kernels in three styles: with no annotation, with kerntrace's, and with IKET's."""

import contextlib
from types import SimpleNamespace

import tilelang.language as T
from tilelang.tools.cuda import iket

import kerntrace.tilelang as kt

HOPPER = {"kind": "cuda", "arch": "sm_90a"}
STYLES = {
    "plain": SimpleNamespace(range=lambda *_: contextlib.nullcontext(), mark=lambda *_: None),
    "markers": kt,
    "iket": iket,
}


def gemm(style, size=1024):
    words, shape = STYLES[style], (size, size)

    @T.prim_func
    def gemm(
        a: T.Tensor(shape, T.float16), b: T.Tensor(shape, T.float16), c: T.Tensor(shape, T.float16)
    ):
        with T.Kernel(size // 128, size // 128, threads=128) as (column, row):
            left, right = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
            total = T.alloc_fragment((128, 128), "float32")
            with words.range("clear"):
                T.clear(total)
            with words.range("loop"):
                for step in T.Pipelined(size // 64, num_stages=3):
                    with words.range("load", step):
                        T.copy(a[row * 128, step * 64], left)
                        T.copy(b[step * 64, column * 128], right)
                    with words.range("mma"):
                        T.gemm(left, right, total)
            T.copy(total, c[row * 128, column * 128])
            words.mark("stored", row)

    return gemm


def attention(style, length=512, width=64, tile=64):
    words, shape = STYLES[style], (length, width)

    @T.prim_func
    def attention(
        q: T.Tensor(shape, T.float16),
        k: T.Tensor(shape, T.float16),
        v: T.Tensor(shape, T.float16),
        out: T.Tensor(shape, T.float16),
    ):
        with T.Kernel(length // tile, threads=128) as row:
            queries = T.alloc_shared((tile, width), "float16")
            keys = T.alloc_shared((tile, width), "float16")
            values = T.alloc_shared((tile, width), "float16")
            scores = T.alloc_fragment((tile, tile), "float32")
            weights = T.alloc_fragment((tile, tile), "float16")
            total = T.alloc_fragment((tile, width), "float32")
            top, scale = T.alloc_fragment(tile, "float32"), T.alloc_fragment(tile, "float32")
            part, whole = T.alloc_fragment(tile, "float32"), T.alloc_fragment(tile, "float32")
            T.copy(q[row * tile, 0], queries)
            T.clear(total)
            T.clear(whole)
            T.fill(top, -T.infinity("float32"))
            for step in T.Pipelined(length // tile, num_stages=2):
                with words.range("scores", step):
                    T.copy(k[step * tile, 0], keys)
                    T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
                with words.range("softmax"):
                    T.copy(top, scale)
                    T.reduce_max(scores, top, dim=1, clear=False)
                    for i in T.Parallel(tile):
                        scale[i] = T.exp((scale[i] - top[i]) * width**-0.5)
                    for i, j in T.Parallel(tile, tile):
                        scores[i, j] = T.exp((scores[i, j] - top[i]) * width**-0.5)
                    T.reduce_sum(scores, part, dim=1)
                    for i in T.Parallel(tile):
                        whole[i] = whole[i] * scale[i] + part[i]
                    for i, j in T.Parallel(tile, width):
                        total[i, j] *= scale[i]
                    T.copy(scores, weights)
                with words.range("values"):
                    T.copy(v[step * tile, 0], values)
                    T.gemm(weights, values, total)
            for i, j in T.Parallel(tile, width):
                total[i, j] /= whole[i]
            T.copy(total, out[row * tile, 0])

    return attention


def double(style, threads=128):
    words = STYLES[style]

    @T.prim_func
    def double(x: T.Tensor((4 * threads,), T.float32)):
        with T.Kernel(4, threads=threads) as block, words.range("double", block):
            for i in T.Parallel(threads):
                x[block * threads + i] *= 2

    return double
