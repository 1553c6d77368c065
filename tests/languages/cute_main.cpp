// Runs the kernel of examples/cute_iket.py, as CuTe DSL has exported it, and prints its output.
#include "decay.h"

enum { BLOCKS = 8, STEPS = 16, THREADS = 128 };
static float x[BLOCKS * STEPS * THREADS], out[BLOCKS * THREADS];

int main() {
    decay_Kernel_Module_t module;
    decay_Tensor_x_t x_on_gpu;
    decay_Tensor_out_t out_on_gpu;
    for (int i = 0; i < BLOCKS * STEPS * THREADS; ++i) x[i] = 1.0f / (1 + i % 97);
    if (cudaMalloc(&x_on_gpu.data, sizeof x) || cudaMalloc(&out_on_gpu.data, sizeof out) ||
        cudaMemcpy(x_on_gpu.data, x, sizeof x, cudaMemcpyHostToDevice))
        return 1;
    decay_Kernel_Module_Load(&module);
    if (cute_dsl_decay_wrapper(&module, &x_on_gpu, &out_on_gpu, STEPS) ||
        cudaMemcpy(out, out_on_gpu.data, sizeof out, cudaMemcpyDeviceToHost))
        return 1;
    for (float each : out) printf("%a\n", each);
}
