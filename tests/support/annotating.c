// A library that marks ranges with NVIDIA's real NVTX headers.
#include <nvtx3/nvToolsExt.h>

int push(const char *text) { return nvtxRangePushA(text); }
int pop(void) { return nvtxRangePop(); }
uint64_t start(const char *text) { return nvtxRangeStartA(text); }
void end(uint64_t range) { nvtxRangeEnd(range); }

void many(int count, int is_each_new) {
    char text[32];
    for (int number = 0; number < count; ++number)
        sprintf(text, "step %d", number * is_each_new), push(text), pop();
}

#define EVENT(type, field, value)                                                      \
    &(nvtxEventAttributes_t){NVTX_VERSION, NVTX_EVENT_ATTRIB_STRUCT_SIZE,              \
                             .messageType = NVTX_MESSAGE_TYPE_##type, .message.field = value}

void every_form(void) {
    nvtxDomainHandle_t domain = nvtxDomainCreateA("lib"), wide = nvtxDomainCreateW(L"größe");
    nvtxRangePushW(L"wide é"), nvtxRangePop();
    nvtxRangeEnd(nvtxRangeStartW(L"wide start"));
    nvtxRangeEnd(nvtxRangeStartEx(EVENT(UNICODE, unicode, L"event start")));
    nvtxRangePushEx(EVENT(ASCII, ascii, "event")), nvtxRangePop();
    nvtxRangePushEx(NULL), nvtxRangePop();
    nvtxRangePushA(NULL), nvtxRangePop();
    nvtxRangePop();
    nvtxRangeEnd(12345);
    nvtxMarkA("a mark");
    nvtxStringHandle_t kept = nvtxDomainRegisterStringW(wide, L"kept");
    nvtxDomainRangeEnd(wide, nvtxDomainRangeStartEx(wide, EVENT(REGISTERED, registered, kept)));

    // Each domain has its own stack.
    kept = nvtxDomainRegisterStringA(domain, "first");
    nvtxDomainRangePushEx(domain, EVENT(REGISTERED, registered, kept));
    nvtxRangePushA("never popped");
    nvtxDomainRangePop(domain);
}
