#include "check.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const size_t lengths[] = {0, 1, 8, 57, 1000, 8192, 16385, 65536, 65537, LONGEST};

void fail(const char *file, int line, const char *format, ...) {
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: %s\n", file, line, message);
    _exit(1);
}

void check_equal(const char *file, int line, const char *what, long long found, long long expected) {
    if (found != expected) fail(file, line, "%s is %lld, not %lld", what, found, expected);
}

static uint8_t byte_at(size_t place, unsigned seed) {
    return (uint8_t)(((uint32_t)place + seed * 7919u + 1) * 2654435761u >> 24);
}

void fill(void *bytes, size_t length, unsigned seed) {
    for (size_t i = 0; i < length; i++) ((uint8_t *)bytes)[i] = byte_at(i, seed);
}

char *pattern(size_t length, unsigned seed) {
    char *bytes = malloc(length + 1);
    CHECK(bytes);
    fill(bytes, length, seed);
    return bytes;
}

bool matches(const void *bytes, size_t length, unsigned seed) {
    for (size_t i = 0; i < length; i++)
        if (((const uint8_t *)bytes)[i] != byte_at(i, seed)) return false;
    return true;
}

void check_libraries(void) {
    static const char *const names[] = {"/libucp.so", "/libuct.so", "/libucs.so", "/libucm.so"};
    const char *expected = getenv("EXPECTED_LIBRARIES");
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(expected && maps);
    bool has_ucp = false;
    for (char line[4096]; fgets(line, sizeof line, maps);) {
        EACH(name, names) {
            char *end = strstr(line, *name), *path = strchr(line, '/');
            if (!end) continue;
            *end = '\0';
            if (strcmp(path, expected)) fail(__FILE__, __LINE__, "%s is from %s", *name + 1, path);
            has_ucp |= name == names;
        }
    }
    fclose(maps);
    CHECK(has_ucp);
}
