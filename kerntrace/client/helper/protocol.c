// The socket to `kerntrace run`, and the clock that both sides read.

#define _GNU_SOURCE
#include "protocol.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

int connect_to_supervisor(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!getenv("KERNTRACE_SOCKET")) return -1;
    strncpy(address.sun_path, getenv("KERNTRACE_SOCKET"), sizeof address.sun_path - 1);
    const int link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (!connect(link, (struct sockaddr *)&address, sizeof address)) return link;
    close(link);
    return -1;
}

void send_all(int link, const void *data, size_t size) {
    while (size && link >= 0) {
        ssize_t sent = TEMP_FAILURE_RETRY(send(link, data, size, MSG_NOSIGNAL));
        if (sent < 0) return;  // kerntrace has gone, and the program goes on
        data = (const char *)data + sent, size -= sent;
    }
}

int64_t host_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}
