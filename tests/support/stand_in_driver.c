// Not a GPU: just enough of the driver for attach.c to find one module's table and link.
#include <stdint.h>
#include <string.h>

char table[1 << 16], module, function;
uint64_t link[2];
int look_ups;

int find(void **found, const void *kernel) { return *found = &function, ++look_ups, !kernel; }
int cuCtxGetId(void *context, uint64_t *id) { return *id = 1, 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDeviceGetUuid_v2(char *uuid) { return memset(uuid, 7, 16), 0; }
int cuFuncGetModule(void **found, void *given) { return *found = &module, given != &function; }
int cuStreamCreate(void) { return 0; }
int cuStreamSynchronize(void) { return 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size) { return memcpy(to, from, size), 0; }

int cuModuleGetGlobal_v2(void **address, size_t *size, void *given, const char *name) {
    const int is_table = !strcmp(name, "kerntrace_table");
    *address = is_table ? (void *)table : link, *size = is_table ? strlen(table) : sizeof link;
    return given != &module;
}
