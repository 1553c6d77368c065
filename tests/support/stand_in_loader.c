// A stand-in, and not a GPU: just enough of the driver for the boundary to load and launch through.
// It runs no kernel. loading_program.py reads what it was handed, and makes its calls fail.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_HANDLE = 400, NOT_FOUND = 500 };
enum { MODULES = 80, NAMES = 6, KERNEL_NODE = 0 };

// A function or a variable. A library's kernel is another handle to the same one.
struct thing {
    char name[64], as_kernel;
    struct module *module;
    int values[17];  // a function's attributes and then its cache's configuration
};
// A library is another handle to the same one. As in the driver, a free handle is reused.
struct module {
    char *image, as_library;
    size_t bytes;
    int is_library;
    struct thing things[NAMES];
};
struct node { void *function; unsigned shape[7]; void *arguments, *extra, *kernel, *context; };
struct any_node { int type, unused[3]; struct node kernel; };

static struct module modules[MODULES];
static struct node node;

int (*before_call)(const char *name);  // which fails the call, unless it returns 0
void *launched, *launched_on, *copied_on, *capturing, *foreign_stream;
const char *linker_output;
long context = 1, major = 9;

#define CALL(name, parameters, ...)                              \
    int name parameters {                                        \
        const int status = before_call ? before_call(#name) : 0; \
        if (status) return status;                               \
        __VA_ARGS__;                                             \
        return 0;                                                \
    }
#define REQUIRE(condition, status) if (!(condition)) return status

struct module *module_of(const void *handle) {
    const size_t at = ((uintptr_t)handle - (uintptr_t)modules) / sizeof *modules;
    return at < MODULES && modules[at].image ? modules + at : NULL;
}

struct thing *thing_of(const char *handle) {
    struct module *module = module_of(handle);
    return module->things + (handle - (char *)module->things) / sizeof(struct thing);
}

static size_t size_of(const char *image) {
    const Elf64_Ehdr *elf = (const void *)image;
    if (!strncmp(image, "\x50\xed\x55\xba", 4)) return 16 + ((const uint64_t *)image)[1];
    if (strncmp(image, ELFMAG, SELFMAG)) return strlen(image) + 1;
    return elf->e_phnum ? elf->e_phoff + elf->e_phnum * sizeof(Elf64_Phdr)
                        : elf->e_shoff + elf->e_shnum * sizeof(Elf64_Shdr);
}

static int load(void **out, const char *image, int is_library) {
    struct module *module = modules;
    while (module->image) REQUIRE(++module < modules + MODULES, INVALID_VALUE);
    if (!strncmp(image, "\xb1\x43\x62\x46", 4)) image = ((const char *const *)image)[1];
    const size_t bytes = size_of(image);
    *module = (struct module){memcpy(malloc(bytes), image, bytes), 0, bytes, is_library};
    *out = is_library ? &module->as_library : (void *)module;
    return 0;
}

static int load_file(void **out, const char *path, int is_library) {
    static char image[1 << 18];
    FILE *file = fopen(path, "rb");
    REQUIRE(file, NOT_FOUND);
    image[fread(image, 1, sizeof image - 1, file)] = 0;
    fclose(file);
    return load(out, image, is_library);
}

static int unload(struct module *module, int is_library) {
    REQUIRE(module && module->is_library == is_library, INVALID_HANDLE);
    free(module->image), module->image = NULL;
    return 0;
}

// A module has whatever its image mentions.
static int find(void **out, const void *owner, const char *name, size_t offset) {
    struct module *module = module_of(owner);
    REQUIRE(module, INVALID_HANDLE);
    REQUIRE(memmem(module->image, module->bytes, name, strlen(name)), NOT_FOUND);
    struct thing *thing = module->things;
    while (*thing->name && strcmp(thing->name, name)) ++thing;
    strcpy(thing->name, name), thing->module = module;
    *out = (char *)thing + offset;
    return 0;
}

void reset_device(void) {
    for (int i = 0; i < MODULES; ++i) unload(module_of(modules + i), 0);
    ++context;
}

// Loading

#define KERNEL __builtin_offsetof(struct thing, as_kernel)
CALL(cuInit, (void))
CALL(cuModuleLoad, (void **out, char *path), return load_file(out, path, 0))
CALL(cuModuleLoadData, (void **out, char *image), return load(out, image, 0))
CALL(cuModuleLoadDataEx, (void **out, char *image), return load(out, image, 0))
CALL(cuModuleLoadFatBinary, (void **out, char *image), return load(out, image, 0))
CALL(cuLibraryLoadData, (void **out, char *image), return load(out, image, 1))
CALL(cuLibraryLoadFromFile, (void **out, char *path), return load_file(out, path, 1))
CALL(cuModuleUnload, (void *module), return unload(module_of(module), 0))
CALL(cuLibraryUnload, (void *library), return unload(module_of(library), 1))
CALL(cuModuleGetFunction, (void **out, void *in, char *name), return find(out, in, name, 0))
CALL(cuLibraryGetKernel, (void **out, void *in, char *name), return find(out, in, name, KERNEL))
CALL(cuLibraryGetModule, (void **out, void *library), *out = module_of(library))
CALL(cuKernelGetFunction, (void **out, void *kernel), *out = thing_of(kernel))
CALL(cuFuncGetModule, (void **out, void *function), *out = module_of(function))
CALL(cuModuleGetGlobal_v2, (void **out, size_t *bytes, void *in, char *name),
     return find(out, in, name, __builtin_offsetof(struct thing, values)))

// Only the kernel named `twice` is listed.
CALL(cuModuleGetFunctionCount, (int *out), *out = 1)
CALL(cuLibraryGetKernelCount, (int *out), *out = 1)
CALL(cuModuleEnumerateFunctions, (void **out, int room, void *in), return find(out, in, "twice", 0))
CALL(cuLibraryEnumerateKernels, (void **out, int room, void *in),
     return find(out, in, "twice", KERNEL))
CALL(cuFuncGetName, (char **out, void *function), *out = thing_of(function)->name)
CALL(cuKernelGetName, (char **out, void *kernel), *out = thing_of(kernel)->name)

enum { PTX = 1, FATBIN = 2 };
CALL(cuLinkCreate_v2, (void))
CALL(cuLinkAddData_v2, (void *linker, int kind, char *image, size_t bytes),
     REQUIRE(kind == (*image == 0x50 ? FATBIN : PTX) && bytes >= size_of(image), INVALID_VALUE))
CALL(cuLinkComplete, (void *linker, const char **out, size_t *bytes),
     *out = linker_output, *bytes = size_of(linker_output))
CALL(cuLinkDestroy, (void))

// Attributes

CALL(cuFuncGetAttribute, (int *out, int which, void *of), *out = thing_of(of)->values[which])
CALL(cuFuncSetAttribute, (void *of, int which, int value), thing_of(of)->values[which] = value)
CALL(cuKernelSetAttribute, (int which, int value, void *of), thing_of(of)->values[which] = value)
CALL(cuFuncSetCacheConfig, (void *of, int value), thing_of(of)->values[16] = value)
CALL(cuKernelSetCacheConfig, (void *of, int value), thing_of(of)->values[16] = value)

// The device, its memory and its streams. Any number is a stream.

CALL(cuCtxGetId, (void *of, long *out), *out = context)
CALL(cuCtxGetCurrent, (long *out), *out = context)
CALL(cuCtxGetDevice, (int *out), *out = 0)
CALL(cuDeviceGetUuid_v2, (char *out), memset(out, 7, 16))
CALL(cuDeviceGetAttribute, (int *out, int which), *out = which == 75 ? major : 0)
CALL(cuMemAddressReserve, (long *out), *out = (0x7f11 + context) << 32)
CALL(cuMemImportFromShareableHandle, (void))
CALL(cuMemMap, (void))
CALL(cuMemSetAccess, (void))
CALL(cuMemcpyDtoDAsync_v2, (void *to, void *from, size_t bytes, void *stream),
     memcpy(to, from, bytes), copied_on = stream)
CALL(cuStreamIsCapturing, (void *stream, int *out), *out = capturing && stream == capturing)
CALL(cuStreamGetId, (long stream, long *out), *out = stream)
CALL(cuStreamGetCtx, (void *stream, long *out), *out = stream == foreign_stream ? -1 : context)
CALL(cuStreamQuery, (void))
CALL(cuEventCreate, (long *out), *out = 1)
CALL(cuEventRecord, (void))
CALL(cuEventQuery, (void))
CALL(cuEventDestroy_v2, (void))
CALL(cuStreamDestroy_v2, (void))
CALL(cuThreadExchangeStreamCaptureMode, (void))

// Launches, and a graph of one node

#define LAUNCH(function, stream) \
    REQUIRE(module_of(function), INVALID_HANDLE); launched = function, launched_on = stream
#define SHAPE int x, int y, int z, int block_x, int block_y, int block_z, int shared_bytes
#define LAUNCHES(suffix)                                                                         \
    CALL(cuLaunchKernel##suffix, (void *function, SHAPE, void *on), LAUNCH(function, on))        \
    CALL(cuLaunchCooperativeKernel##suffix, (void *function, SHAPE, void *on),                   \
         LAUNCH(function, on))                                                                   \
    CALL(cuLaunchKernelEx##suffix, (void **config, void *function), LAUNCH(function, config[4])) \
    CALL(cuGraphLaunch##suffix, (void *graph, void *on), LAUNCH(node.function ?: node.kernel, on))
LAUNCHES()
LAUNCHES(_ptsz)

#define NEW_NODE void *out, void *graph, void *before, void *count
#define KERNEL_NODES(version, bytes)                                                              \
    CALL(cuGraphAddKernelNode##version, (NEW_NODE, void *given), memcpy(&node, given, bytes))     \
    CALL(cuGraphKernelNodeSetParams##version, (void *at, void *given),                            \
         memcpy(&node, given, bytes))                                                             \
    CALL(cuGraphExecKernelNodeSetParams##version, (void *graph, void *at, void *given),           \
         memcpy(&node, given, bytes))                                                             \
    CALL(cuGraphKernelNodeGetParams##version, (void *at, void *out), memcpy(out, &node, bytes))
KERNEL_NODES(, __builtin_offsetof(struct node, kernel))
KERNEL_NODES(_v2, sizeof node)
CALL(cuGraphAddNode, (NEW_NODE, struct any_node *given), node = given->kernel)
CALL(cuGraphAddNode_v2, (NEW_NODE, void *edges, struct any_node *given), node = given->kernel)
CALL(cuGraphNodeSetParams, (void *at, struct any_node *given), node = given->kernel)
CALL(cuGraphExecNodeSetParams, (void *graph, void *at, struct any_node *given),
     node = given->kernel)
CALL(cuGraphNodeGetParams, (void *at, struct any_node *out),
     *out = (struct any_node){KERNEL_NODE, .kernel = node})

// It is its own executable graph, whose kernel has one argument.
long turn_at, turn, turn_on, is_updatable, next_graph = 1;
CALL(cuStreamWriteValue32_v2, (long on, long at, unsigned value),
     turn_at = at, turn = value, turn_on = on)
CALL(cuGraphInstantiateWithFlags, (long *out), *out = next_graph)
CALL(cuGraphExecUpdate_v2, (void))
CALL(cuGraphExecDestroy, (void))
CALL(cuGraphDestroy, (void))
CALL(cuGraphDestroyNode, (void))
CALL(cuGraphNodeSetEnabled, (void))
CALL(cuGraphGetNodes, (void *graph, long *out, long *count), if (out) *out = 1; *count = 1)
CALL(cuGraphNodeGetType, (void *at, int *out), *out = KERNEL_NODE)
CALL(cuGraphKernelNodeGetAttribute, (void *at, int which, int *out), *out = is_updatable)
CALL(cuFuncGetParamInfo, (void *of, long index, long *offset, long *size),
     REQUIRE(!index, INVALID_VALUE); *offset = 0, *size = 8)
long node_argument(void) { return **(long **)node.arguments; }

static int look_up(const char *name, void **out, int version, long is_per_thread) {
    Dl_info file;
    char exported[96];
    dladdr(module_of, &file);
    void *own = dlopen(file.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    sprintf(exported, "%s%s", name, is_per_thread ? "_ptsz" : version >= 12000 ? "_v2" : "");
    return (*out = dlsym(own, exported) ?: dlsym(own, name)) ? 0 : NOT_FOUND;
}

#define LOOK_UP(name)                                                    \
    CALL(name, (const char *sought, void **out, int version, long flags), \
         return look_up(sought, out, version, flags & 2))
LOOK_UP(cuGetProcAddress)
LOOK_UP(cuGetProcAddress_v2)
