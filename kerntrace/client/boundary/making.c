// Gets a kernel's twin from `kerntrace run`, ties it to the original's variables, and loads it.

#define _GNU_SOURCE
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "boundary.h"

#define HAS_MARKERS "_ZZN16kerntrace_detail8announceEvE7markers"  // in kerntrace.cuh

// A name may hold any bytes, so it travels in hexadecimal.
static char *hexadecimal(const char *name) {
    char *text = calloc(2 * strlen(name) + 1, 1);
    for (int i = 0; text && name[i]; ++i) sprintf(text + 2 * i, "%02x", (unsigned char)name[i]);
    return text;
}

void report(const struct kernel *kernel, const char *verb, const char *reason) {
    char *symbol = hexadecimal(kernel->name);
    if (symbol) ask(-1, NULL, verb, "\"symbol\":\"%s\",\"reason\":\"%s\"", symbol, reason);
    free(symbol);
}

static struct grant ask_for_twin(const struct kernel *kernel, const void *image, size_t bytes,
                                 int *received) {
    char device[DEVICE_FIELDS_BYTES], *symbol = hexadecimal(kernel->name);
    struct grant grant = {0};
    const int file = memfd_create("kerntrace-image", MFD_CLOEXEC);
    if (file >= 0 && write(file, image, bytes) == (ssize_t)bytes && symbol && name_device(device))
        grant = ask(file, received, "twin", "%s,\"symbol\":\"%s\"", device, symbol);
    else report(kernel, "declined", "there was no memory or no file descriptor to spare");
    if (file >= 0) close(file);
    free(symbol);
    return grant;
}

// Has the driver compile the module's PTX again, and keeps that in the image's place.
static int compile(struct module *module) {
    CUlinkState linker;
    void *cubin, *copy = NULL;
    size_t bytes;
    const int is_fatbin = !memcmp(module->image, "\x50\xed\x55\xba", 4);
    if (module->has_options || CU(cuLinkCreate, 0, NULL, NULL, &linker)) return 0;
    if (!CU(cuLinkAddData, linker, is_fatbin ? CU_JIT_INPUT_FATBINARY : CU_JIT_INPUT_PTX,
            (void *)module->image, module->bytes, "module", 0, NULL, NULL) &&
        !CU(cuLinkComplete, linker, &cubin, &bytes) && (copy = malloc(bytes))) {
        free(module->copy);
        module->image = module->copy = memcpy(copy, cubin, bytes), module->bytes = bytes;
        module->was_compiled = 1;
    }
    CU(cuLinkDestroy, linker);
    return copy != NULL;
}

static int fill_blanks(char *file, CUmodule original, CUdeviceptr control) {
    const struct twin_header *header = (const void *)file;
    const struct blank *blanks = (const void *)(header + 1);
    for (const struct blank *each = blanks; each < blanks + header->blanks; ++each) {
        CUdeviceptr address = control;
        if (each->name_at && CU(cuModuleGetGlobal, &address, NULL, original, file + each->name_at))
            return 0;
        const uint32_t half = (address + each->addend) >> (each->is_high ? 32 : 0);
        memcpy(file + each->at, &half, sizeof half);
    }
    return 1;
}

static int difference(CUfunction function, CUfunction original, CUfunction_attribute which,
                      int unit) {
    int ours = 0, theirs = 0;
    if (CU(cuFuncGetAttribute, &ours, which, function) ||
        CU(cuFuncGetAttribute, &theirs, which, original))
        return INT_MAX;
    return (ours + unit - 1) / unit - (theirs + unit - 1) / unit;
}

// Any difference means that the twin was not made from the code that the driver chose. One that was
// compiled again may differ, but must fit wherever the original does.
static int can_stand_in(CUfunction function, CUfunction original, int was_compiled) {
    const int registers =
        difference(function, original, CU_FUNC_ATTRIBUTE_NUM_REGS, was_compiled ? 8 : 1);
    const int local = difference(function, original, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, 1);
    const int threads = difference(original, function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1);
    if (difference(function, original, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, 1)) return 0;
    return was_compiled ? registers <= 0 && threads <= 0 : !registers && !local && !threads;
}

// Returns why it could not, or nothing.
static const char *load(struct twin *twin, char *file, CUdeviceptr control) {
    const struct twin_header *header = (const void *)file;
    const char *constants = file + header->constants_name_at;
    CUmodule original;
    CUfunction function;
    if (CU(cuFuncGetModule, &original, twin->original) || !fill_blanks(file, original, control))
        return "the driver does not say where its variables are";
    if (CU(cuModuleLoadData, &twin->module, file + header->cubin_at) ||
        CU(cuModuleGetFunction, &function, twin->module, twin->kernel->name))
        return "the driver does not load it with probes";
    const int was_compiled = twin->kernel->module->was_compiled;
    if (!can_stand_in(function, twin->original, was_compiled))
        return was_compiled
            ? "it came as PTX, and needs more when compiled again; build it for sm_90"
            : "the driver runs other code for it than kerntrace has found";
    if (was_compiled) report(twin->kernel, "compiled", "");
    if (header->constants_bytes &&
        (CU(cuModuleGetGlobal, &twin->constants, NULL, original, constants) ||
         CU(cuModuleGetGlobal, &twin->own_constants, NULL, twin->module, constants)))
        return "the driver does not say where its constants are";
    twin->function = function, twin->control = control;
    twin->constants_bytes = header->constants_bytes;
    return NULL;
}

static const char *receive(struct twin *twin, const struct grant *grant, const int *received) {
    struct stat status;
    const CUdeviceptr control = rings_in(twin->context, grant, received);
    if (!control) return "its process cannot map the rings";
    char *file = fstat(received[MAPPINGS], &status) ? MAP_FAILED
        : mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE, received[MAPPINGS], 0);
    if (file == MAP_FAILED) return "there was no memory or no file descriptor to spare";
    const char *obstacle = load(twin, file, control);
    munmap(file, status.st_size);
    return obstacle;
}

static int is_sm_90(void) {
    CUdevice device;
    int major = 0, minor = 0;
    if (CU(cuCtxGetDevice, &device)) return 0;
    CU(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    CU(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    return major == 9 && minor == 0;
}

static int is_set(const char *variable) { return getenv(variable) && *getenv(variable) == '1'; }

static int has_variable(const struct twin *twin, const char *name) {
    CUmodule module;
    CUdeviceptr address;
    return !CU(cuFuncGetModule, &module, twin->original) &&
           !CU(cuModuleGetGlobal, &address, NULL, module, name);
}

// Without `--auto`, only a module with markers is. What `kerntrace nvcc` built has its probes.
static int is_wanted(const struct twin *twin) {
    const int probes_all = is_set("KERNTRACE_PROBES_ALL");
    if (twin->kernel->module->reason) return probes_all;
    return (probes_all || has_variable(twin, HAS_MARKERS)) && !has_variable(twin, "kerntrace_link");
}

// Returns 0 if this must be tried again at a later launch. A declined kernel gets no function.
int make_twin(struct twin *twin) {
    const int64_t began = host_ns();
    const struct kernel *kernel = twin->kernel;
    struct module *module = kernel->module;
    int received[] = NOTHING_RECEIVED;
    const char *obstacle = NULL;
    if (!is_wanted(twin)) return 1;
    if (module->reason && *module->reason) report(kernel, "closed", module->reason);
    if (module->reason) return 1;
    if (!is_sm_90()) obstacle = "only sm_90 machine code can be probed";
    else if (!module->image) obstacle = "its module could not be read, or is over 1 GiB";
    else if (is_set("CUDA_FORCE_PTX_JIT") || is_set("CUDA_FORCE_JIT"))
        obstacle = "CUDA_FORCE_PTX_JIT or CUDA_FORCE_JIT is set";
    else if (!await_idle(twin->context)) return 0;
    else {
        struct grant grant = ask_for_twin(kernel, module->image, module->bytes, received);
        if (grant.first_kernel_id == (uint32_t)NEEDS_COMPILING) {
            if (compile(module))
                grant = ask_for_twin(kernel, module->image, module->bytes, received);
            else obstacle = "it has no machine code for this card that kerntrace can get at";
        }
        // Another thread may have launched something meanwhile.
        if (grant.slots && !await_idle(twin->context)) return close_received(received), 0;
        twin->id = grant.first_kernel_id;
        if (grant.slots) obstacle = receive(twin, &grant, received);
        close_received(received);
        show_set_up(began);
    }
    if (obstacle) report(kernel, "declined", obstacle);
    return 1;
}
