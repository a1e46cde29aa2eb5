/* What all the test programs share. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define EACH(item, array) \
    for (__typeof__(&(array)[0]) item = (array); item < (array) + COUNT(array); item++)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, "not so: %s", #condition))
#define EQUAL(found, expected) \
    check_equal(__FILE__, __LINE__, #found, (long long)(found), (long long)(expected))

_Noreturn void fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void check_equal(const char *file, int line, const char *what, long long found, long long expected);

/* Lengths on both sides of every change of protocol. */
enum { LONGEST = (1 << 20) + 3 };
extern const size_t lengths[10];

/* Bytes that differ with the seed and the place. The caller frees those from `pattern`. */
void fill(void *bytes, size_t length, unsigned seed);
char *pattern(size_t length, unsigned seed);
bool matches(const void *bytes, size_t length, unsigned seed);

/* Fails unless every UCX library in this process is from the directory $EXPECTED_LIBRARIES. */
void check_libraries(void);
