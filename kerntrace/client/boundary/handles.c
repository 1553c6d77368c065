// Which module or kernel each of the driver's handles stands for.

#define _GNU_SOURCE
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "boundary.h"

pthread_mutex_t tables = PTHREAD_MUTEX_INITIALIZER;
static void *handles;

static int compare(const void *a, const void *b) { return memcmp(a, b, sizeof(void *)); }

uint64_t current_context(void) {
    unsigned long long id = 0;
    return CU(cuCtxGetId, NULL, &id) ? 0 : id + 1;
}

struct handle *look_up(const void *value) {
    struct handle **found = tfind(&value, &handles, compare);
    return found ? *found : NULL;
}

// Without a module, this only forgets what the value stood for before.
void add_handle(struct handle handle) {
    const struct handle *old = look_up(handle.value);
    if (old && old->module == handle.module && old->context == handle.context &&
        old->kernel == handle.kernel && old->twin == handle.twin)
        return;
    tdelete(&handle, &handles, compare);
    struct handle *kept = handle.module ? malloc(sizeof *kept) : NULL;
    if (!kept) return;
    *kept = handle, kept->next = handle.module->handles, handle.module->handles = kept;
    tsearch(kept, &handles, compare);
}

struct kernel *kernel_named(struct module *module, const char *name) {
    struct kernel *kernel = module->kernels;
    while (kernel && strcmp(kernel->name, name)) kernel = kernel->next;
    if (kernel || !(kernel = malloc(sizeof *kernel + strlen(name) + 1))) return kernel;
    *kernel = (struct kernel){module->kernels, module, .cache_config = -1};
    strcpy(kernel->name, name);
    return module->kernels = kernel;
}

void add_kernel(const void *value, uint64_t context, const void *owner, const char *name) {
    const struct handle *found = look_up(owner);
    struct kernel *kernel = found && name ? kernel_named(found->module, name) : NULL;
    if (kernel && !context) kernel->in_library = (CUkernel)value;
    add_handle((struct handle){value, NULL, context, kernel ? kernel->module : NULL, kernel});
}

void forget_handles(struct module *module) {
    for (struct handle *each = module->handles, *next; each; each = next) {
        if (look_up(each->value) == each) tdelete(each, &handles, compare);
        next = each->next;
        free(each);
    }
    module->handles = NULL;
}

static void unlock_in_child(void) { pthread_mutex_init(&tables, NULL); }

__attribute__((constructor)) static void start(void) {
    driver = dlopen("libkerntrace_driver.so", RTLD_NOW);
    pthread_atfork(NULL, NULL, unlock_in_child);
}
