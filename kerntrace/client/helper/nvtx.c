// Takes a program's NVTX ranges. Each copy of NVTX in it loads this, through NVTX_INJECTION64_PATH.

#define _GNU_SOURCE
#define NVTX_NO_IMPL
#include <locale.h>
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <string.h>
#include <wchar.h>

#include "annotations.h"
#include "protocol.h"

enum { DEEPEST = 128, ROOM = 2 * MAX_LABEL_BYTES };
static const struct place NOWHERE;

static __thread struct push pushes[DEEPEST];
static __thread int depth;

// `text` comes zeroed.
static const char *narrow(const wchar_t *wide, char text[static ROOM]) {
    static locale_t utf8;
    if (!utf8) utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", 0);
    const locale_t before = uselocale(utf8);
    if (wide) wcsrtombs(text, &wide, ROOM - 1, &(mbstate_t){0});
    uselocale(before);
    return text;
}
#define NARROW(wide) narrow(wide, (char[ROOM]){0})

// A domain's handle, or a registered string's, is a label. Its body begins with its text.
static struct label *register_text(const char *text) {
    return make_label(text ? text : "", text ? strlen(text) : 0, NOWHERE);
}

static const char *message_of(const nvtxEventAttributes_t *event, char text[static ROOM]) {
    if (!event || !event->message.ascii) return NULL;
    switch (event->messageType) {
    case NVTX_MESSAGE_TYPE_ASCII: return event->message.ascii;
    case NVTX_MESSAGE_TYPE_UNICODE: return narrow(event->message.unicode, text);
    case NVTX_MESSAGE_TYPE_REGISTERED: return ((struct label *)event->message.registered)->body;
    default: return NULL;
    }
}
#define MESSAGE(event) message_of(event, (char[ROOM]){0})

static uint64_t start(const struct label *domain, const char *message) {
    char text[2 * ROOM];
    if (!message || !*message) message = "(no name)";
    if (domain && *domain->body) {
        snprintf(text, sizeof text, "%s: %.*s", domain->body, ROOM, message);
        message = text;
    }
    return open_span(ROW_NVTX_RANGE, register_text(message));
}

// Both return what they would with no tool, so that the program cannot tell.
static int push(const struct label *domain, const char *message) {
    // Pushes that are never popped must not hide those that follow.
    if (depth == DEEPEST) memmove(pushes, pushes + 1, --depth * sizeof *pushes);
    struct push none = {0}, *outer = depth ? &pushes[depth - 1] : &none, own = *outer;
    own.domain = domain, own.span = own.awaited_node = 0;
    if (domain || !message || !push_operator(message, &own, outer))
        own.span = start(domain, message);
    pushes[depth++] = own;
    return NVTX_NO_PUSH_POP_TRACKING;
}

static int pop(const struct label *domain) {
    int after = depth;
    while (after && pushes[after - 1].domain != domain) --after;
    if (after) {
        close_span(pushes[after - 1].span);
        memmove(&pushes[after - 1], &pushes[after], (depth-- - after) * sizeof *pushes);
    }
    return NVTX_NO_PUSH_POP_TRACKING;
}

typedef const nvtxEventAttributes_t *event_t;
static uint64_t start_in(void *domain, event_t event) { return start(domain, MESSAGE(event)); }
static uint64_t start_event(event_t event) { return start_in(NULL, event); }
static uint64_t start_text(const char *text) { return start(NULL, text); }
static uint64_t start_wide(const wchar_t *wide) { return start(NULL, NARROW(wide)); }
static void end_in(void *domain, uint64_t span) { close_span(span); }
static int push_in(void *domain, event_t event) { return push(domain, MESSAGE(event)); }
static int push_event(event_t event) { return push_in(NULL, event); }
static int push_text(const char *text) { return push(NULL, text); }
static int push_wide(const wchar_t *wide) { return push(NULL, NARROW(wide)); }
static int pop_plain(void) { return pop(NULL); }
static void *register_wide(const wchar_t *wide) { return register_text(NARROW(wide)); }
static void *register_text_in(void *domain, const char *text) { return register_text(text); }
static void *register_wide_in(void *domain, const wchar_t *wide) { return register_wide(wide); }

#define TAKE(module, name, function) \
    {NVTX_CB_MODULE_##module, NVTX_CBID_##module##_##name, (NvtxFunctionPointer)function}
static const struct {
    NvtxCallbackModule module;
    unsigned id;
    NvtxFunctionPointer function;
} TAKEN[] = {
    TAKE(CORE, RangeStartEx, start_event),
    TAKE(CORE, RangeStartA, start_text),
    TAKE(CORE, RangeStartW, start_wide),
    TAKE(CORE, RangeEnd, close_span),
    TAKE(CORE, RangePushEx, push_event),
    TAKE(CORE, RangePushA, push_text),
    TAKE(CORE, RangePushW, push_wide),
    TAKE(CORE, RangePop, pop_plain),
    TAKE(CORE2, DomainRangeStartEx, start_in),
    TAKE(CORE2, DomainRangeEnd, end_in),
    TAKE(CORE2, DomainRangePushEx, push_in),
    TAKE(CORE2, DomainRangePop, pop),
    TAKE(CORE2, DomainRegisterStringA, register_text_in),
    TAKE(CORE2, DomainRegisterStringW, register_wide_in),
    TAKE(CORE2, DomainCreateA, register_text),
    TAKE(CORE2, DomainCreateW, register_wide),
};

// NVTX leaves every other function doing nothing.
int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
    const NvtxExportTableCallbacks *callbacks = get_table(NVTX_ETID_CALLBACKS);
    for (size_t each = 0; callbacks && each < sizeof TAKEN / sizeof *TAKEN; ++each) {
        NvtxFunctionTable table;
        unsigned size;
        if (callbacks->GetModuleFunctionTable(TAKEN[each].module, &table, &size) &&
            TAKEN[each].id < size && table[TAKEN[each].id])
            *table[TAKEN[each].id] = TAKEN[each].function;
    }
    return callbacks != NULL;
}
