"""Causal attention in Triton, which is far more sensitive to probes than a GEMM is."""

import torch
import triton
import triton.language as tl

import kerntrace.triton as kt
from benchmarks.shared import Row, by_both_routes
from benchmarks.slowdown import percent
from kerntrace.testing import measure_overhead

HEADS, LENGTH, WIDTH, TILE = 32, 4096, 128, 128
STEP = tl.constexpr(64)  # which is faster than a whole tile


@triton.jit
def attention(q, k, v, out, length, tile: tl.constexpr, width: tl.constexpr, marked: tl.constexpr):
    head = tl.program_id(1).to(tl.int64) * length * width
    rows, across = tl.program_id(0) * tile + tl.arange(0, tile), tl.arange(0, width)
    queries = tl.load(q + head + rows[:, None] * width + across[None, :])
    peak, weight = tl.full((tile,), -1e30, tl.float32), tl.zeros((tile,), tl.float32)
    total = tl.zeros((tile, width), tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * tile, STEP):
        columns = first + tl.arange(0, STEP)
        at = head + columns[:, None] * width + across[None, :]
        if marked:
            kt.begin("scores")
        scores = tl.dot(queries, tl.trans(tl.load(k + at))) * width**-0.5
        if marked:
            kt.end("scores")
            kt.begin("mask")
        scores = tl.where(columns[None, :] <= rows[:, None], scores, -1e30)
        if marked:
            kt.end("mask")
            kt.begin("softmax")
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        weight, peak = weight * fade + tl.sum(shares, 1), higher
        if marked:
            kt.end("softmax")
            kt.begin("values")
        total = tl.dot(shares.to(tl.bfloat16), tl.load(v + at), total * fade[:, None])
        if marked:
            kt.end("values")
    result = (total / weight[:, None]).to(tl.bfloat16)
    tl.store(out + head + rows[:, None] * width + across[None, :], result)


def measure():
    tensors = torch.randn(4, HEADS, LENGTH, WIDTH, dtype=torch.bfloat16, device="cuda")
    launch = attention, (LENGTH // TILE, HEADS), None, (*tensors, LENGTH, TILE, WIDTH)
    for label, marked, target in (
        ("--auto", False, "<= 6%"),
        ("four ranges a step", True, "<= 8%"),
    ):
        how = {"kwargs": {"marked": marked, "num_warps": 8, "num_stages": 3}, "auto": not marked}
        ours, by_ptx = by_both_routes(
            lambda _, how=how: measure_overhead(*launch, max_percent=100, **how)
        )
        rate = 2 * HEADS * LENGTH**2 * WIDTH / ours.untraced_ns / 1e3
        figure = f"Triton's attention, {label} ({rate:.0f} TFLOP/s)"
        yield Row(figure, percent(ours), target, ptx=percent(by_ptx))
