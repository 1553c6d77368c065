// NVIDIA's occupancy calculator, with NVIDIA's own table of each card's limits. Both are headers,
// and need no GPU. occupancy.py calls this.

#include <cuda/devices>
#include <cuda_occupancy.h>

// The exception for an unknown card asks for this. It keeps the library free of CUDA's runtime.
__attribute__((visibility("hidden"))) const char* cudaGetErrorString(cudaError_t) { return ""; }

// Returns how many blocks an SM holds, or -1 for a card that the headers do not know.
extern "C" int kerntrace_resident_blocks(int capability, int threads, int registers, int barriers,
                                         size_t static_shared, size_t dynamic_shared) {
    cuda::arch_traits_t card;
    try {
        card = cuda::arch_traits_for(static_cast<cuda::arch_id>(capability));
    } catch (const std::exception&) {
        return -1;
    }
    cudaOccDeviceProp device;
    device.computeMajor = card.compute_capability_major;
    device.computeMinor = card.compute_capability_minor;
    device.maxThreadsPerBlock = card.max_threads_per_block;
    device.maxThreadsPerMultiprocessor = card.max_threads_per_multiprocessor;
    device.regsPerBlock = card.max_registers_per_block;
    device.regsPerMultiprocessor = card.max_registers_per_multiprocessor;
    device.warpSize = card.warp_size;
    device.sharedMemPerBlock = card.max_shared_memory_per_block;
    device.sharedMemPerMultiprocessor = card.max_shared_memory_per_multiprocessor;
    device.sharedMemPerBlockOptin = card.max_shared_memory_per_block_optin;
    device.reservedSharedMemPerBlock = card.reserved_shared_memory_per_block;
    device.numSms = 1;

    cudaOccFuncAttributes kernel;
    kernel.maxThreadsPerBlock = card.max_threads_per_block;
    kernel.numRegs = registers;
    kernel.numBlockBarriers = barriers;
    kernel.sharedSizeBytes = static_shared;
    kernel.maxDynamicSharedSizeBytes = dynamic_shared;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;

    const cudaOccDeviceState state;
    cudaOccResult result;
    const cudaOccError status = cudaOccMaxActiveBlocksPerMultiprocessor(
        &result, &device, &kernel, &state, threads, dynamic_shared);
    return status == CUDA_OCC_SUCCESS ? result.activeBlocksPerMultiprocessor : -1;
}
