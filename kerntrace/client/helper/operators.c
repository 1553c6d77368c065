// Reads PyTorch's operators from the NVTX ranges that its profiler pushes, and finds their lines.
//
// A message is like "aten::mm, seq = 7, op_id = 31". The last forward operator with a `seq` made
// the backward node that has the same. That node comes as "MmBackward0, seq = 7, ...", inside a
// range that names it and that also covers the summing of its gradients.
//
// The line is found through Python's C functions. A callback in Python would swallow a Ctrl-C that
// came during it, and torch.compile would try to compile it.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "annotations.h"
#include "protocol.h"

enum { SEQUENCES = 1 << 16, KNOWN_FILES = 1024 };
static const char EVALUATING[] = "autograd::engine::evaluate_function: ";

// Each thread counts its own `seq`, and a node does not say whose it has.
static struct maker { int64_t number; const struct label *label; } forward[SEQUENCES];
static _Atomic int64_t on_other_threads[SEQUENCES];
static __thread const char *const *foreign_files;  // patterns; set only on the thread with lines

#define PYTHON_FUNCTIONS(X)                                   \
    X(int, PyGILState_Ensure, (void))                         \
    X(void, PyGILState_Release, (int))                        \
    X(void, PyErr_Fetch, (void **, void **, void **))         \
    X(void, PyErr_Restore, (void *, void *, void *))          \
    X(void *, PyThreadState_Get, (void))                      \
    X(void *, PyThreadState_GetFrame, (void *))               \
    X(void *, PyFrame_GetBack, (void *))                      \
    X(void *, PyFrame_GetCode, (void *))                      \
    X(int, PyFrame_GetLineNumber, (void *))                   \
    X(void *, PyObject_GetAttrString, (void *, const char *)) \
    X(const char *, PyUnicode_AsUTF8, (void *))               \
    X(void, Py_DecRef, (void *))
#define DECLARE(result, name, parameters) static result(*name) parameters;
PYTHON_FUNCTIONS(DECLARE)

// From now on, this thread's operators get the innermost line whose file fits none of the patterns.
// Returns whether that can be done. client/operators.py calls it.
int kerntrace_find_lines(const char *const *patterns) {
#define FIND(result, name, parameters) if (!(name = dlsym(RTLD_DEFAULT, #name))) return 0;
    PYTHON_FUNCTIONS(FIND)
    foreign_files = patterns;
    return 1;
}

// Matching takes longer than all else here, so the answers are remembered.
static int is_foreign(const char *file) {
    static struct { uint64_t hash; int is_foreign; } known[KNOWN_FILES];
    const uint64_t hash = hash_text(1, file, strlen(file)), at = (hash ^ hash >> 32) % KNOWN_FILES;
    if (known[at].hash != hash) {
        const char *const *pattern = foreign_files;
        while (*pattern && fnmatch(*pattern, file, FNM_NOESCAPE)) ++pattern;
        known[at].hash = hash, known[at].is_foreign = *pattern != NULL;
    }
    return known[at].is_foreign;
}

static struct label *label_with_line(const char *text, size_t size) {
    struct label *label = NULL;
    void *type, *value, *traceback;
    const int state = PyGILState_Ensure();
    PyErr_Fetch(&type, &value, &traceback);
    for (void *frame = PyThreadState_GetFrame(PyThreadState_Get()); frame;) {
        void *code = PyFrame_GetCode(frame), *name = PyObject_GetAttrString(code, "co_filename");
        const char *file = name ? PyUnicode_AsUTF8(name) : NULL;
        const int is_own = file && !is_foreign(file);
        const int line = is_own ? PyFrame_GetLineNumber(frame) : 0;
        if (line > 0) label = make_label(text, size, (struct place){file, line});
        void *caller = file && !is_own ? PyFrame_GetBack(frame) : NULL;
        Py_DecRef(name), Py_DecRef(code), Py_DecRef(frame);
        frame = caller;
    }
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(state);
    return label;
}

static struct label *label_like(const char *text, size_t size, const struct label *other) {
    return make_label(text, size, other ? other->place : (struct place){0});
}

static int starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

// Anything else with no `seq` is a `record_function`.
static int is_operator(const char *message) {
    const size_t library = strspn(message, "abcdefghijklmnopqrstuvwxyz0123456789_");
    return starts_with(message + library, "::") || starts_with(message, "Torch-Compiled Region");
}

static const struct label *forward_of(int64_t number) {
    const size_t at = number % SEQUENCES;
    const int is_sure = number && forward[at].number == number && on_other_threads[at] != number;
    return is_sure ? forward[at].label : NULL;
}

// Returns whether the message is PyTorch's. `own` starts with what it inherits from `outer`.
int push_operator(const char *message, struct push *own, struct push *outer) {
    const char *end = strstr(message, ", op_id = ");
    if (!end) return 0;
    const char *sequence = memmem(message, end - message, ", seq = ", 8);
    const int64_t number = sequence ? strtoull(sequence + 8, NULL, 10) % INT64_MAX + 1 : 0;
    const size_t size = (sequence ? sequence : end) - message, prefix = strlen(EVALUATING);

    if (starts_with(message, EVALUATING)) {
        own->awaited_node = hash_text(1, message + prefix, size - prefix);
    } else if (outer->awaited_node && outer->awaited_node == hash_text(1, message, size)) {
        struct label *label =
            label_like(message, size, outer->is_in_backward ? outer->label : forward_of(number));
        outer->span = open_span(ROW_OPERATOR, label), outer->awaited_node = 0;
        own->label = outer->label = label, own->is_in_backward = outer->is_in_backward = 1;
    } else {
        // What an ATen operator calls is its own business, and would be several times as many rows.
        if (!own->is_in_aten) {
            const int has_line = foreign_files && !own->is_in_backward;
            struct label *label = has_line ? label_with_line(message, size) : NULL;
            if (!label) label = label_like(message, size, own->is_in_backward ? own->label : NULL);
            const uint32_t kind = number || is_operator(message) ? ROW_OPERATOR : ROW_NVTX_RANGE;
            own->span = open_span(kind, label);
            own->label = label, own->is_in_aten = starts_with(message, "aten::");
        }
        if (number && foreign_files)
            forward[number % SEQUENCES] = (struct maker){number, own->label};
        else if (number)
            on_other_threads[number % SEQUENCES] = number;
    }
    return 1;
}
