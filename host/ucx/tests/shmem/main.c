/* OpenSHMEM on two or more PEs, on the symmetric heap and on static data. With the argument `spin`,
 * also what hangs on UCX. */
#include <sched.h>
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../check.h"
#include "../witness.h"

enum { ROUNDS = 20, MOST_PES = 16, ITEMS = 100 };

/* All zero when a case starts. */
struct memory {
    uint32_t word32[3];
    uint64_t word64[3];
    long lock, count, flag, out[ITEMS * MOST_PES], in[ITEMS * MOST_PES], work[ITEMS];
    long sync[SHMEM_SYNC_SIZE];
    char bytes[LONGEST + 1];
};

static int me, pes, next, previous;

static void puts_and_gets(struct memory *m) {
    char *out = malloc(LONGEST), *in = malloc(LONGEST);
    EACH(length, lengths) for (int way = 0; way < 4; way++) {
        int to = way & 1 ? me : next, from = way & 1 ? me : previous;
        fill(out, *length, me + way);
        (way & 2 ? shmem_putmem_nbi : shmem_putmem)(m->bytes + 1, out, *length, to);
        /* A blocking put has done with its source. */
        if (!(way & 2)) memset(out, 0, *length);
        shmem_barrier_all();
        CHECK(matches(m->bytes + 1, *length, from + way));
        (way & 2 ? shmem_getmem_nbi : shmem_getmem)(in, m->bytes + 1, *length, to);
        if (way & 2) shmem_quiet();
        CHECK(matches(in, *length, me + way));
        shmem_barrier_all();
    }
    free(out), free(in);
}

static void elements_and_strides(struct memory *m) {
    long back[ITEMS];
    for (int i = 0; i < ITEMS; i++) m->out[i] = me + i + 1;
    shmem_long_p(&m->count, me + 1, next);
    shmem_long_iput(m->in, m->out, 3, 1, ITEMS, next);
    shmem_barrier_all();
    EQUAL(m->count, previous + 1);
    EQUAL(shmem_long_g(&m->count, next), me + 1);
    for (int i = 0; i < 3 * ITEMS; i++) EQUAL(m->in[i], i % 3 ? 0 : previous + i / 3 + 1);
    shmem_long_iget(back, m->in, 1, 3, ITEMS, next);
    CHECK(!memcmp(back, m->out, sizeof back));
}

/* The word in the middle is the target, and carries must not reach its neighbours. */
#define ATOMICS_OF(bits)                                                                    \
    static void atomics##bits(struct memory *m) {                                           \
        uint##bits##_t *word = &m->word##bits[1], top = (uint##bits##_t)1 << (bits - 1);    \
        shmem_atomic_set(word, top, next);                                                  \
        shmem_fence();                                                                      \
        EQUAL(shmem_atomic_fetch(word, next), top);                                         \
        EQUAL(shmem_atomic_swap(word, top + 5, next), top);                                 \
        EQUAL(shmem_atomic_compare_swap(word, 5, 9, next), top + 5);                        \
        EQUAL(shmem_atomic_compare_swap(word, top + 5, top + 6, next), top + 5);            \
        EQUAL(shmem_atomic_fetch_inc(word, next), top + 6);                                 \
        EQUAL(shmem_atomic_fetch_add(word, top + 5, next), top + 7);                        \
        EQUAL(shmem_atomic_fetch_or(word, top | 5, next), 12);                              \
        EQUAL(shmem_atomic_fetch_and(word, top | 6, next), top | 13);                       \
        EQUAL(shmem_atomic_fetch_xor(word, 7, next), top | 4);                              \
        shmem_atomic_inc(word, next), shmem_fence();                                        \
        shmem_atomic_add(word, top + 8, next), shmem_fence();                               \
        shmem_atomic_or(word, top | 5, next), shmem_fence();                                \
        shmem_atomic_and(word, top | 6, next), shmem_fence();                               \
        shmem_atomic_xor(word, 7, next);                                                    \
        shmem_barrier_all();                                                                \
        EQUAL(*word, top | 3);                                                              \
        EQUAL(word[-1] | word[1], 0);                                                       \
        shmem_barrier_all();                                                                \
        for (int i = 0; i < ROUNDS; i++) {                                                  \
            shmem_atomic_inc(word + 1, 0);                                                  \
            uint##bits##_t old = shmem_atomic_fetch_add(word + 1, 2, 0), found;             \
            while ((found = shmem_atomic_compare_swap(word + 1, old, old + 4, 0)) != old)   \
                old = found;                                                                \
        }                                                                                   \
        shmem_barrier_all();                                                                \
        EQUAL(shmem_atomic_fetch(word + 1, 0), 7 * ROUNDS * pes);                           \
    }
ATOMICS_OF(32)
ATOMICS_OF(64)

static void count_under_lock(struct memory *m) {
    shmem_long_p(&m->count, shmem_long_g(&m->count, 0) + 1, 0);
    shmem_quiet();
    shmem_clear_lock(&m->lock);
}

static void locks(struct memory *m) {
    for (int i = 0; i < ROUNDS / 4; i++) {
        shmem_set_lock(&m->lock);
        count_under_lock(m);
    }
    shmem_barrier_all();
    EQUAL(shmem_long_g(&m->count, 0), ROUNDS / 4 * pes);
}

/* The flag may take a quicker path than the data, and must not overtake it. */
static void waits_after_fences(struct memory *m) {
    char *out = malloc(LONGEST);
    EACH(length, lengths) {
        long round = length - lengths + 1;
        fill(out, *length, me + round);
        shmem_putmem_nbi(m->bytes, out, *length, next);
        shmem_fence();
        round % 2 ? shmem_long_p(&m->flag, round, next) : shmem_long_atomic_inc(&m->flag, next);
        shmem_long_wait_until(&m->flag, SHMEM_CMP_EQ, round);
        CHECK(shmem_long_test(&m->flag, SHMEM_CMP_GT, round - 1));
        CHECK(matches(m->bytes, *length, previous + round));
        shmem_barrier_all();
    }
    free(out);
}

static void contexts(struct memory *m) {
    shmem_ctx_t all[2];
    EQUAL(shmem_ctx_create(0, &all[0]), 0);
    EQUAL(shmem_ctx_create(SHMEM_CTX_PRIVATE, &all[1]), 0);
    shmem_barrier_all();
    EACH(context, all) {
        shmem_ctx_long_p(*context, &m->in[context - all], me + 1, next);
        shmem_ctx_long_atomic_add(*context, &m->count, 3, next);
        shmem_ctx_quiet(*context);
        shmem_barrier_all();
    }
    EACH(context, all) shmem_ctx_destroy(*context);
    CHECK(m->in[0] == previous + 1 && m->in[1] == previous + 1 && m->count == 6);
}

static void collectives(struct memory *m) {
#define AFTER(call, count, value)                                \
    shmem_barrier_all();                                         \
    call;                                                        \
    for (int i = 0; i < (count); i++) EQUAL(m->in[i], value)

    EACH(word, m->sync) *word = SHMEM_SYNC_VALUE;
    for (int i = 0; i < ITEMS * pes; i++) m->out[i] = me * 10000 + i;
    AFTER(shmem_broadcast64(m->in, m->out, ITEMS, 1, 0, 0, pes, m->sync), me == 1 ? 0 : ITEMS, 10000 + i);
    AFTER(shmem_fcollect64(m->in, m->out, ITEMS, 0, 0, pes, m->sync), ITEMS * pes,
          i / ITEMS * 10000 + i % ITEMS);
    AFTER(shmem_collect64(m->in, m->out, me == 0 ? 1 : 2, 0, 0, pes, m->sync), 2 * pes - 1,
          i == 0 ? 0 : (i + 1) / 2 * 10000 + (i + 1) % 2);
    AFTER(shmem_alltoall64(m->in, m->out, ITEMS, 0, 0, pes, m->sync), ITEMS * pes,
          i / ITEMS * 10000 + me * ITEMS + i % ITEMS);
    AFTER(shmem_long_sum_to_all(m->in, m->out, ITEMS, 0, 0, pes, m->work, m->sync), ITEMS,
          pes * (pes - 1) / 2 * 10000 + pes * i);
    AFTER(shmem_long_max_to_all(m->in, m->out, ITEMS, 0, 0, pes, m->work, m->sync), ITEMS,
          (pes - 1) * 10000 + i);
    AFTER((shmem_long_p(m->in, me, next), shmem_barrier(0, 0, pes, m->sync)), 1, previous);
}

/* Nothing here calls for progress, so the atomics themselves must serve the peers. */
static void spinning_on_our_own_memory(struct memory *m) {
    for (long round = 1; round <= 3; round++) {
        if (me == 0) shmem_long_atomic_set(&m->flag, round, next);
        while (shmem_long_atomic_fetch(&m->flag, me) != round) sched_yield();
        if (me != 0) shmem_long_atomic_set(&m->flag, round, next);
    }
    while (shmem_test_lock(&m->lock)) sched_yield();
    count_under_lock(m);
    shmem_barrier_all();
    EQUAL(shmem_long_g(&m->count, 0), pes);
}

/* A pointer is optional, and must work if it is given. */
static void pointers(struct memory *m) {
    long *theirs = shmem_ptr(&m->count, next);
    shmem_long_p(&m->count, me + 1, next);
    shmem_barrier_all();
    if (theirs) EQUAL(*theirs, me + 1);
}

static struct memory *places[2];

/* Each PE must have started one of these kinds of traffic. */
static void run(const char *name, void (*cases)(struct memory *), int kinds) {
    EACH(place, places) {
        memset(*place, 0, sizeof **place);
        shmem_barrier_all();
        traffic_seen();
        cases(*place);
        if (!(traffic_seen() & kinds)) fail(__FILE__, __LINE__, "%s went round UCP", name);
        shmem_barrier_all();
    }
    if (me == 0) printf("%s passed on %d PEs\n", name, pes), fflush(stdout);
}

#define RUN(cases, kinds) run(#cases, cases, kinds)

int main(int count, char **arguments) {
    static struct memory data;
    shmem_init();
    check_libraries();
    me = shmem_my_pe(), pes = shmem_n_pes();
    next = (me + 1) % pes, previous = (me + pes - 1) % pes;
    places[0] = shmem_malloc(sizeof data), places[1] = &data;
    CHECK(pes >= 2 && pes <= MOST_PES && places[0]);

    RUN(puts_and_gets, COPIES);
    RUN(elements_and_strides, COPIES);
    RUN(atomics32, ATOMICS);
    RUN(atomics64, ATOMICS);
    RUN(locks, ATOMICS);
    RUN(waits_after_fences, COPIES);
    RUN(contexts, ATOMICS);
    RUN(collectives, COPIES);
    RUN(pointers, COPIES);
    if (count > 1 && !strcmp(arguments[1], "spin")) RUN(spinning_on_our_own_memory, ATOMICS);
    shmem_free(places[0]);
    shmem_finalize();
}
