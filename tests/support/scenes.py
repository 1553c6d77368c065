"""Scripts for `kerntrace run` on a GPU: scenes.py NAME. scene_checks.py says what each must give.

The GPU tests run them, and tests/data keeps a recording of each.
"""

import multiprocessing
import sys
import threading
import time

import cupy
import numpy as np

import kerntrace
from tests.support import kernels, waiting


def synchronise():
    cupy.cuda.Device().synchronize()


def shapes():
    return cupy.RawModule(code=kernels.SHAPES, name_expressions=["shapes::clustered<2>"])


def markers():
    out = cupy.zeros(128, np.int32)
    cupy.RawKernel(kernels.DIVERGENT, "divergent")((2,), (64,), (out, np.int32(116)))
    cupy.RawKernel(kernels.PAYLOADS, "payloads")((1,), (1,), (out, np.int32(7)))
    cupy.RawKernel(kernels.CALLS, "calls")((1,), (64,), (out, np.int32(4)))
    cupy.RawKernel(kernels.MISUSE, "misuse")((1,), (32,), (cupy.arange(5, dtype="i4") // 2,))
    out.get()


def waits():
    out, late = cupy.zeros(5 * 256, np.int32), np.int32(waiting.LATE_NS)
    far = cupy.zeros((65 * 4096, 4), np.int32)
    cupy.RawKernel(waiting.IMBALANCE, "imbalance")((4,), (256,), (out, late))
    cupy.RawKernel(waiting.EVERY_KIND, "kinds")((2,), (64,), (out, far, late))
    out.get()


def sifted():
    """For --auto --budget 20 --max-size 2M."""
    imbalance, out = cupy.RawKernel(waiting.IMBALANCE, "imbalance"), cupy.zeros(529 * 256, np.int32)
    for _ in range(2000):
        imbalance((528,), (256,), (out, np.int32(waiting.LATE_NS)))
        time.sleep(0.002)
    synchronise()


def flood():
    out = cupy.zeros(256, np.int32)
    cupy.RawKernel(kernels.FLOOD, "flood")((4,), (64,), (out, np.int32(20_000)))
    out.get()


def half_a_minute():
    ticks = cupy.RawKernel(kernels.TICKS, "ticks")
    ticks.compile()
    for second in range(31):
        time.sleep(bool(second))
        with kerntrace.range("burst"):
            for _ in range(50 if second in (0, 30) else 2):
                ticks((2,), (64,), (np.int32(2), np.int32(500)))
            synchronise()


def relay():
    module = cupy.RawModule(code=kernels.RELAY)
    for hops, hold_ns in ((400, 0), (2000, 1_000_000)):
        arguments = cupy.zeros(1, np.int32), np.int32(hops), np.int32(hold_ns)
        module.get_function("relay")((100,), (1,), arguments)
    milliseconds = module.get_function("milliseconds")
    synchronise()
    with kerntrace.range("by the host's clock"):
        begun = time.perf_counter_ns()
        milliseconds((1,), (1,), (np.int32(300),))
        synchronise()
        elapsed = time.perf_counter_ns() - begun
    with kerntrace.range(f"that took {elapsed}"):
        pass


def streams():
    numbered, advance = map(shapes().get_function, ("numbered", "advance"))
    count, sevens = cupy.zeros(1, np.int32), cupy.asarray(np.array([7, 77], np.int32))
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    synchronise()
    with first:
        with kerntrace.range("around the capture"):
            first.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            time.sleep(0.2)  # kerntrace's own threads go on working meanwhile
            with kerntrace.range("in the capture"):
                numbered((3,), (64,), (count, np.int32(1000)))
                advance((1,), (1,), (count,))
            graph = first.end_capture()
        with kerntrace.range("replays"):
            for _ in range(100):
                graph.launch()
    synchronise()
    for stream, number in ((first, sevens[:1]), (second, sevens[1:])):
        with stream, kerntrace.range("overlapping"):
            numbered((3,), (64,), (number, np.int32(200_000_000)))
    assert not first.done, "a range waited for the GPU"
    synchronise()


def variety():
    module, number = shapes(), cupy.zeros(1, np.int32)
    cupy.RawKernel(kernels.SHAPES, "together", enable_cooperative_groups=True)((8,), (32,), ())
    module.get_function("shapes::clustered<2>")((4, 3), (32, 2), (), shared_mem=512)
    cupy.RawKernel(kernels.VOCABULARY, "vocabulary")((2,), (64,), ())
    matrix = cupy.asarray(np.ones((256, 256), np.float32))
    with kerntrace.range("library"):
        product = matrix @ matrix
    product.data.memset(0, 4096)
    assert product.get()[-1, -1] == 256

    @kerntrace.range("work")
    def work():
        with cupy.cuda.Stream(non_blocking=True) as stream:
            for _ in range(5):
                module.get_function("numbered")((1,), (32,), (number, np.int32(1000)))
            stream.synchronize()

    threads = [threading.Thread(target=work, name=f"worker {each}") for each in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    synchronise()  # on a shared card, the ranges' last events may still be queued


def work_in_turns(marks):
    for _ in range(5):
        with kerntrace.range("turn"):
            cupy.RawKernel(kernels.TICKS, "ticks")((1,), (32,), (np.int32(marks), np.int32(1000)))
            synchronise()
        time.sleep(0.05)


def workers():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        work_in_turns(1)
        pool.apply(work_in_turns, (2,))
        work_in_turns(3)
        pool.close()
        pool.join()


def paused():
    """For --paused --kernel 'tick*' --blocks 1-2,5."""
    ticks, out = cupy.RawKernel(kernels.TICKS, "ticks"), cupy.zeros(1, np.int32)
    for marks, then in enumerate((kerntrace.resume, kerntrace.pause) * 2, 1):
        with kerntrace.range(f"{marks} marks"):
            ticks((4, 2), (32,), (np.int32(marks), np.int32(100_000)))
            cupy.RawKernel(kernels.PAYLOADS, "payloads")((2,), (1,), (out, np.int32(7)))
        then()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
