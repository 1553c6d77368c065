// Keeps what a program loads until one of its kernels is launched, unless it is NVIDIA's own.

#define _GNU_SOURCE
#include <elf.h>
#include <execinfo.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "boundary.h"

enum { WRAPPER_MAGIC = 0x466243b1, MOST_BYTES = 1 << 30, CALLERS = 8 };
#define FATBIN_MAGIC 0xba55ed50u

// What nvcc puts in a program, and the runtime hands to the driver.
struct wrapper { uint32_t magic, version; const void *fatbin; };
struct fatbin { uint32_t magic; uint16_t version, header_bytes; uint64_t bytes; };

// By how their files' names start. Their licence forbids reading their code.
static const char *const CLOSED[][2] = {
    {"libcublas", "cuBLAS"},       {"libcudnn", "cuDNN"},        {"libcufft", "cuFFT"},
    {"libcurand", "cuRAND"},       {"libcusolver", "cuSOLVER"},  {"libcusparse", "cuSPARSE"},
    {"libcutensor", "cuTENSOR"},   {"libcudss", "cuDSS"},        {"libnpp", "NPP"},
    {"libnvjpeg", "nvJPEG"},       {"libnvtiff", "nvTIFF"},      {"libnvcomp", "nvCOMP"},
    {"libnvinfer", "TensorRT"},    {"libtensorrt_rtx", "TensorRT"}, {"libcufile", "cuFile"},
    {"libcustate", "cuQuantum"},   {"libcudensitymat", "cuQuantum"}, {"libcupti", "CUPTI"},
    {"libnvoptix", "OptiX"},       {"libnvcuvid", "the driver"}, {"libnvidia-", "the driver"}};

__thread int hands_off;

static const char *closed_owner(const void *address) {
    Dl_info file;
    if (!dladdr(address, &file) || !file.dli_fname) return NULL;
    for (size_t i = 0; i < sizeof CLOSED / sizeof *CLOSED; ++i)
        if (!strncmp(basename(file.dli_fname), CLOSED[i][0], strlen(CLOSED[i][0])))
            return CLOSED[i][1];
    return NULL;
}

static const char *closed_caller(void) {
    void *callers[CALLERS];
    const char *owner = NULL;
    for (int i = backtrace(callers, CALLERS); i-- && !owner;) owner = closed_owner(callers[i]);
    return owner;
}

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

// The driver has accepted the image, so its headers can be trusted as far as the driver's own do.
static size_t size_of(const char *image) {
    if (!strncmp(image, ELFMAG, SELFMAG)) {
        Elf64_Ehdr header;
        Elf64_Shdr section;
        memcpy(&header, image, sizeof header);
        size_t end = larger(header.e_shoff + header.e_shnum * sizeof section,
                            header.e_phoff + header.e_phnum * sizeof(Elf64_Phdr));
        for (int i = 0; i < header.e_shnum; ++i) {
            memcpy(&section, image + header.e_shoff + i * sizeof section, sizeof section);
            // One that starts earlier ends earlier, though an unlinked cubin's may claim more.
            if (section.sh_type != SHT_NOBITS && section.sh_offset > header.e_shoff)
                end = larger(end, section.sh_offset + section.sh_size);
        }
        return end;
    }
    struct fatbin fatbin;
    if (memcmp(image, &(uint32_t){FATBIN_MAGIC}, 4)) return strlen(image) + 1;
    memcpy(&fatbin, image, sizeof fatbin);
    return fatbin.header_bytes + fatbin.bytes;
}

static void read_file(struct module *module, const char *path) {
    struct stat status;
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return;
    if (!fstat(file, &status) && status.st_size <= MOST_BYTES &&
        (module->copy = calloc(status.st_size + 1, 1)) &&
        read(file, module->copy, status.st_size) == status.st_size)
        module->image = module->copy, module->bytes = status.st_size + 1;
    close(file);
}

static void read_memory(struct module *module, const void *image) {
    Dl_info file;
    const int is_wrapped = !memcmp(image, &(uint32_t){WRAPPER_MAGIC}, 4);
    if (is_wrapped) image = ((const struct wrapper *)image)->fatbin;
    if (is_wrapped && (module->reason = closed_owner(image))) return;
    if ((module->bytes = size_of(image)) > MOST_BYTES) return;
    // The runtime unloads such a one before its file goes.
    if (is_wrapped && dladdr(image, &file)) module->image = image;
    else if ((module->copy = malloc(module->bytes)))
        module->image = memcpy(module->copy, image, module->bytes);
}

struct module *keep_image(const void *image, const char *path) {
    Dl_info file;
    struct module *module = calloc(1, sizeof *module);
    if (!module) return NULL;
    // The runtime loads lazily, for whichever library calls it, so a file's own name comes first.
    const int is_in_a_file = image && dladdr(image, &file);
    if (hands_off & LEAVE_MODULES) module->reason = "";
    else module->reason = is_in_a_file ? closed_owner(image) : closed_caller();
    if (!module->reason) path ? read_file(module, path) : read_memory(module, image);
    return module;
}

void free_module(struct module *module) {
    for (struct kernel *kernel = module->kernels, *next; kernel; kernel = next) {
        for (struct twin *twin = kernel->twins, *after; twin; twin = after)
            after = twin->next, free(twin);
        next = kernel->next;
        free(kernel);
    }
    free(module->copy);
    free(module);
}
