/* What a message holds, so that the receiver can check it. */
#pragma once
#include "pair.h"

static inline uint64_t pattern(uint64_t serial, size_t word) { return (serial + 1) * 0x9e3779b97f4a7c15 + word; }

/* A stamp covers the first word, the last and one that wanders; in a thorough step, every word. */
static inline size_t wandering(uint64_t serial, size_t last) { return (pattern(serial, 0) >> 32) * (last + 1) >> 32; }

static inline void stamp_words(uint64_t *words, size_t bytes, uint64_t serial) {
    size_t last = bytes / 8 - 1;
    words[0] = pattern(serial, 0);
    if (!last) return;
    words[last] = pattern(serial, last);
    words[wandering(serial, last)] = pattern(serial, wandering(serial, last));
    for (size_t i = 1; thorough && i < last; i++) words[i] = pattern(serial, i);
}

static inline void check_words(const uint64_t *words, size_t bytes, uint64_t serial) {
    size_t last = bytes / 8 - 1;
    CHECK(words[0] == pattern(serial, 0));
    if (!last) return;
    CHECK(words[last] == pattern(serial, last));
    CHECK(words[wandering(serial, last)] == pattern(serial, wandering(serial, last)));
    for (size_t i = 1; thorough && i < last; i++) CHECK(words[i] == pattern(serial, i));
}
