"""Kernels with no markers, in which one warp is late by a known time. `// @name` names a line."""

import re
from collections import Counter

import pyarrow.compute as pc

from tests.support.kernels import HEAD
from tests.support.rows import count, rows

LATE_NS = 100_000

IMBALANCE = (
    HEAD
    + r"""
extern "C" __global__ void imbalance(int* out, int late) {
    __shared__ int values[256];
    for (int round = 0; round < 4; ++round) {
        values[threadIdx.x] = round + out[threadIdx.x];
        __syncthreads();  // @even
        if (threadIdx.x < 32) spin(late);
        __syncthreads();  // @uneven
        out[256 * (1 + blockIdx.x) + threadIdx.x] += values[255 - threadIdx.x];
        __syncthreads();
    }
}
"""
)

EVERY_KIND = (
    "#include <cuda/barrier>\n#include <cooperative_groups.h>\n"
    + HEAD
    + r"""
#define SHARED(pointer) unsigned(__cvta_generic_to_shared(pointer))
__device__ bool attempt(unsigned barrier) {
    int done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], 0;"
                 "selp.b32 %0, 1, 0, p; }" : "=r"(done) : "r"(barrier) : "memory");
    return done;
}
__device__ void await(unsigned barrier) {
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], 0;"
                 "@p bra DONE; bra AGAIN; DONE: }" :: "r"(barrier) : "memory");
}
__device__ __noinline__ int meet(int value) {
    return __syncthreads_count(value);  // @called
}
// Warp 0 is late for everything, and warp 1 waits.
extern "C" __global__ void __cluster_dims__(2) kinds(int* out, const int4* far, int late) {
    __shared__ unsigned long long flags[6];
    __shared__ int4 tile[64];
    #pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> library;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    auto dawdle = [&] { if (warp == 0) spin(late); };
    auto signal = [&](int which) {
        dawdle();
        if (threadIdx.x == 0)
            asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(SHARED(flags + which)));
    };
    if (threadIdx.x < 6)
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" :: "r"(SHARED(flags + threadIdx.x)));
    if (threadIdx.x == 0) init(&library, 64);
    asm volatile("griddepcontrol.wait;");  // @grid
    dawdle();
    cooperative_groups::this_thread_block().sync();  // @block
    dawdle();
    asm volatile("bar.sync 3, 64;" ::: "memory");  // @named
    dawdle();
    cooperative_groups::this_cluster().sync();  // @cluster
    signal(0);
    await(SHARED(flags));  // @assembly
    signal(1);
    while (!attempt(SHARED(flags + 1))) {}  // @loop
    signal(2);
    int tries = 0;
    while (!attempt(SHARED(flags + 2))) if (++tries == far->x - 1) { out[0] = 1; break; }  // @exits
    signal(3);
    if (lane >= 20) await(SHARED(flags + 3));  // @some
    __syncwarp();
    signal(4);
    asm volatile("{ .reg .pred p, q; setp.eq.u32 q, %1, 7; @q mbarrier.try_wait.parity.shared.b64 p, [%0], 0, 10000000; }" :: "r"(SHARED(flags + 4)), "r"(lane));  // @guarded
    dawdle();
    library.arrive_and_wait();  // @library
    dawdle();
    int total = meet(lane < 5);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.commit_group;"
                 :: "r"(SHARED(tile + threadIdx.x)), "l"(far + 4096 * (1 + threadIdx.x)));
    asm volatile("cp.async.wait_group 0;" ::: "memory");  // @copy
    total += tile[threadIdx.x].x;
    if (lane == 0) {
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16;"
                     "cp.async.bulk.commit_group;" :: "l"(out + 256), "r"(SHARED(tile)));
        asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");  // @bulk
        return;
    }
    dawdle();
    __syncthreads();  // @leaderless
    out[1 + threadIdx.x] = total;
}
"""  # noqa: E501
)
KINDS = {
    "grid": "earlier grid",
    "named": "named barrier 3",
    "cluster": "cluster barrier",
    "copy": "async copy",
    "bulk": "bulk copy",
    **dict.fromkeys(["block", "called", "leaderless"], "barrier"),
    **dict.fromkeys(["assembly", "loop", "exits", "some", "guarded", "library"], "mbarrier"),
}


def named_lines(source):
    lines = enumerate(source.splitlines(), 1)
    return {number: name for number, line in lines for name in re.findall(r"// @(\w+)", line)}


def _names_in(waits, source):
    """The trace has the lines of whichever file held the source, so go by their order."""
    lines = named_lines(source)
    shift = pc.min(waits["line"]).as_py() - min(lines)
    return {line + shift: name for line, name in lines.items()}


def _without_loads(trace, kernel):
    return trace.waits.filter((pc.field("kernel") == kernel) & (pc.field("kind") != "load"))


def check_imbalance(trace):
    """Launched with 4 blocks of 256 threads. Return the planted wait's error, as a share."""
    waits = _without_loads(trace, "imbalance")
    assert set(count(waits, "line", "status").values()) == {4 * 8 * 4}
    totals = rows(
        waits.group_by("line").aggregate([("duration_ns", "sum")]), "line", "duration_ns_sum"
    )
    line, total = max(totals, key=lambda row: row[1])
    assert _names_in(waits, IMBALANCE)[line] == "uneven"
    error = total / (4 * 7 * 4 * LATE_NS) - 1
    assert abs(error) < 0.05
    return error


def check_every_kind(trace, *, awaits_lone_try=True):
    """Launched with 2 blocks of 64 threads."""
    waits = _without_loads(trace, "kinds")
    names = _names_in(waits, EVERY_KIND)
    waits = waits.filter((pc.field("warp") == 1) & (pc.field("block_x") == 0))
    columns = "line", "kind", "status", "lanes", "duration_ns"
    found = [(names[line], *rest) for line, *rest in rows(waits, *columns)]
    lanes = {"some": 12, "guarded": 1, "bulk": 1, "leaderless": 31}
    waited = Counter()  # libcu++ splits the warp, and each part has a slice
    for name, kind, status, count_of_lanes, _ in found:
        waited[name, kind, status] += count_of_lanes
    assert waited == {(name, kind, "complete"): lanes.get(name, 32) for name, kind in KINDS.items()}
    bounds = {
        "grid": (0, 500),
        "copy": (150, 50_000),
        "bulk": (0, 50_000),
        "guarded": (5_000, 1.05 * LATE_NS) if awaits_lone_try else (0, 500),  # it may give up early
        "library": (0.95 * LATE_NS, 3 * LATE_NS),  # plus what that try left; it sleeps
        "called": (0, 1.05 * LATE_NS),  # less what those sleeps overshot
    }
    # The lane that makes the lone try comes to the library's wait last.
    shortest = {name: ns for name, *_, ns in sorted(found, key=lambda row: -row[-1])}
    together = shortest["guarded"] + shortest["library"] + shortest["called"]
    assert 0.97 * 3 * LATE_NS <= together <= 1.03 * 3 * LATE_NS, found
    for name, *_, ns in found:
        low, high = bounds.get(name, (0.95 * LATE_NS, 1.05 * LATE_NS))
        assert low <= ns <= high, found
