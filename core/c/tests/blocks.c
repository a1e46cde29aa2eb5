/* The pool, the arbiter and the cache, and the rules that all objects share. */
#include "test.h"

static bw_pool *new_pool(const bw_pool_options *options) {
    size_t bytes, used;
    bw_pool *pool;
    OK(bw_pool_bytes(options, &bytes));
    OK(bw_pool_init(dirty_storage(bytes), bytes, options, &pool));
    OK(bw_used_bytes(pool, &used));
    CHECK(used <= bytes && bytes - used < 64 + 2 * options->align + 128);
    return pool;
}

static void pool_hands_out_each_element_once(size_t element_bytes, size_t align) {
    const bw_pool_options options = {
        .size = sizeof options, .elements = 5, .element_bytes = element_bytes, .align = align};
    bw_pool *pool = new_pool(&options), *other = new_pool(&options);
    void *elements[5], *spare;
    for (unsigned char i = 0; i < 5; i++) {
        OK(bw_pool_get(pool, &elements[i]));
        CHECK((uintptr_t)elements[i] % (align ? align : 64) == 0);
        for (size_t at = 0; at < element_bytes; at++) ((unsigned char *)elements[i])[at] = i;
    }
    EXPECT(BW_ERR_FULL, bw_pool_get(pool, &spare));
    EXPECT(BW_ERR_IN_USE, bw_pool_destroy(pool));
    EXPECT(BW_ERR_STALE, bw_pool_put(other, elements[0]));
    EXPECT(BW_ERR_STALE, bw_pool_put(pool, (char *)elements[0] + 8));
    EXPECT(BW_ERR_STALE, bw_pool_put(pool, &spare));
    EXPECT(BW_ERR_NULL, bw_pool_put(pool, NULL));
    for (unsigned char i = 0; i < 5; i++) {
        const unsigned char *bytes = elements[i];
        CHECK(bytes[0] == i && bytes[element_bytes - 1] == i);
        OK(bw_pool_put(pool, elements[i]));
        EXPECT(BW_ERR_STALE, bw_pool_put(pool, elements[i]));
        OK(bw_pool_get(pool, &spare));
        OK(bw_pool_put(pool, spare));
    }
    OK(bw_pool_destroy(pool));
}

static void handles_and_options_are_checked(void) {
    struct {
        bw_pool_options known;
        uint64_t newer;
    } options = {{.size = sizeof options.known, .elements = 2, .element_bytes = 100}, 0};
    bw_pool *pool = new_pool(&options.known), *failed = pool;
    void *element;
    size_t bytes;
    uint32_t index;

    EXPECT(BW_ERR_HANDLE, bw_pool_get(NULL, &element));
    EXPECT(BW_ERR_HANDLE, bw_pool_get(dirty_storage(64), &element));
    EXPECT(BW_ERR_HANDLE, bw_pool_get((void *)&options, &element));
    EXPECT(BW_ERR_HANDLE, bw_arbiter_peek((void *)pool, NULL, &index));
    EXPECT(BW_ERR_HANDLE, bw_worker_poll((void *)pool, NULL));
    EXPECT(BW_ERR_NULL, bw_pool_get(pool, NULL));
    OK(bw_pool_destroy(pool));
    EXPECT(BW_ERR_HANDLE, bw_pool_get(pool, &element));
    EXPECT(BW_ERR_HANDLE, bw_pool_destroy(pool));
    EXPECT(BW_ERR_HANDLE, bw_used_bytes(pool, &bytes));

    EXPECT(BW_ERR_STORAGE, bw_pool_init(dirty_storage(8), 8, &options.known, &failed));
    CHECK(failed == NULL);
    EXPECT(BW_ERR_STORAGE, bw_pool_init(dirty_storage(256), 256, &options.known, &failed));
    EXPECT(BW_ERR_NULL, bw_pool_init(NULL, 4096, &options.known, &failed));
    EXPECT(BW_ERR_NULL, bw_pool_init(dirty_storage(4096), 4096, NULL, &failed));
    EXPECT(BW_ERR_NULL, bw_pool_init(dirty_storage(4096), 4096, &options.known, NULL));

    options.known.size = sizeof options;
    OK(bw_pool_bytes(&options.known, &bytes));
    options.newer = 1;
    EXPECT(BW_ERR_UNSUPPORTED, bw_pool_bytes(&options.known, &bytes));
    options.known.size = 0;
    EXPECT(BW_ERR_SIZE, bw_pool_bytes(&options.known, &bytes));
    options.known.size = SIZE_MAX;
    EXPECT(BW_ERR_SIZE, bw_pool_bytes(&options.known, &bytes));

    options.known = (bw_pool_options){.size = sizeof options.known, .elements = 2};
    EXPECT(BW_ERR_INVALID, bw_pool_bytes(&options.known, &bytes));
    options.known.element_bytes = SIZE_MAX;
    EXPECT(BW_ERR_TOO_LARGE, bw_pool_bytes(&options.known, &bytes));
    options.known.element_bytes = options.known.align = 3;
    EXPECT(BW_ERR_INVALID, bw_pool_bytes(&options.known, &bytes));
}

static void arbiter_takes_turns(void) {
    const bw_arbiter_options options = {.size = sizeof options, .queues = 3, .elements = 20, .quota = 2};
    const uint32_t pushed[] = {1, 2, 3, 11, 12}, served[] = {1, 2, 11, 12, 3};
    bw_arbiter *arbiter;
    size_t bytes;
    uint32_t queue, element;
    OK(bw_arbiter_bytes(&options, &bytes));
    OK(bw_arbiter_init(dirty_storage(bytes), bytes, &options, &arbiter));

    for (int i = 0; i < 5; i++) OK(bw_arbiter_push(arbiter, pushed[i] / 10, pushed[i]));
    EXPECT(BW_ERR_IN_USE, bw_arbiter_push(arbiter, 2, 11));
    EXPECT(BW_ERR_INVALID, bw_arbiter_push(arbiter, 3, 0));
    EXPECT(BW_ERR_INVALID, bw_arbiter_push(arbiter, 0, 20));
    EXPECT(BW_ERR_UNSUPPORTED, bw_arbiter_settle(arbiter, 0));
    for (int i = 0; i < 5; i++) {
        OK(bw_arbiter_peek(arbiter, &queue, &element));
        CHECK(element == served[i] && queue == element / 10);
        OK(bw_arbiter_settle(arbiter, BW_VERDICT_DONE));
    }
    EXPECT(BW_EMPTY, bw_arbiter_settle(arbiter, BW_VERDICT_DONE));

    OK(bw_arbiter_deschedule(arbiter, 2));
    OK(bw_arbiter_push(arbiter, 2, 7));
    OK(bw_arbiter_push(arbiter, 2, 8));
    EXPECT(BW_EMPTY, bw_arbiter_peek(arbiter, NULL, &element));
    OK(bw_arbiter_schedule(arbiter, 2));
    OK(bw_arbiter_peek(arbiter, NULL, &element));
    OK(bw_arbiter_remove(arbiter, 7));
    EXPECT(BW_EMPTY, bw_arbiter_remove(arbiter, 7));
    OK(bw_arbiter_pop(arbiter, 2, &element));
    CHECK(element == 8);
    EXPECT(BW_EMPTY, bw_arbiter_pop(arbiter, 2, &element));
    OK(bw_arbiter_destroy(arbiter));
}

/* A device with room for two keys. */
typedef struct {
    uint32_t made, live;
} device;

static int32_t make_key(void *context, size_t start, size_t len, uint32_t access, bw_key *key) {
    device *nic = context;
    CHECK(start % 4096 == 0 && len % 4096 == 0);
    if (access & BW_ACCESS_REMOTE_ATOMIC) return BW_ERR_INVALID;
    if (nic->live == 2) return BW_ERR_FULL;
    nic->live++;
    key->lkey = ++nic->made;
    key->rkey = ~key->lkey;
    return BW_OK;
}

static void end_key(void *context, size_t start, size_t len, bw_key key) {
    CHECK(start != 0 && len != 0 && key.rkey == ~key.lkey);
    ((device *)context)->live--;
}

static void cache_reuses_evicts_and_forgets(void) {
    device nic = {0, 0};
    const bw_cache_options options = {
        .size = sizeof options, .context = &nic, .register_memory = make_key, .deregister_memory = end_key};
    const uint32_t read = BW_ACCESS_REMOTE_READ;
    bw_cache_counters counters = {.size = sizeof counters};
    bw_cache *cache, *empty;
    bw_lease a, b, c;
    size_t bytes;
    OK(bw_cache_bytes(&options, &bytes));
    OK(bw_cache_init(dirty_storage(bytes), bytes, &options, &empty));
    OK(bw_cache_init(dirty_storage(bytes + 16384), bytes + 16384, &options, &cache));
    EXPECT(BW_ERR_NO_MEMORY, bw_cache_acquire(empty, 0x8000, 100, read, &a));

    OK(bw_cache_preload(cache, 0x100000, 0x1000, read, (bw_key){77, 78}));
    EXPECT(BW_ERR_OVERLAP, bw_cache_preload(cache, 0x100800, 0x1000, read, (bw_key){1, 1}));
    OK(bw_cache_acquire(cache, 0x100010, 8, read, &a));
    CHECK(a.key.lkey == 77 && a.key.rkey == 78 && nic.live == 0);
    EXPECT(BW_ERR_STALE, bw_cache_release(empty, &a));
    OK(bw_cache_release(cache, &a));
    EXPECT(BW_ERR_STALE, bw_cache_release(cache, &a));

    OK(bw_cache_acquire(cache, 0x8000, 100, read, &a));
    OK(bw_cache_acquire(cache, 0x8400, 100, read, &b));
    CHECK(a.key.lkey == b.key.lkey && nic.live == 1);
    OK(bw_cache_release(cache, &b));
    OK(bw_cache_acquire(cache, 0x20000, 1, read, &b));
    EXPECT(BW_ERR_FULL, bw_cache_acquire(cache, 0x40000, 1, read, &c));
    EXPECT(BW_ERR_STALE, bw_cache_release(cache, &c));
    OK(bw_cache_release(cache, &b));
    OK(bw_cache_acquire(cache, 0x40000, 1, read, &c));
    OK(bw_cache_release(cache, &a));
    OK(bw_cache_invalidate(cache, 0x8000, 4096));
    OK(bw_cache_poll(cache));
    OK(bw_cache_query(cache, &counters));
    CHECK(nic.live == 1 && counters.regions == 1 && counters.bytes == 4096);
    CHECK(counters.hits == 2 && counters.evictions == 1 && counters.invalidations == 1);

    EXPECT(BW_ERR_NOT_REGISTERED, bw_cache_acquire(cache, 0x8000, 8, BW_ACCESS_REMOTE_ATOMIC, &a));
    EXPECT(BW_ERR_INVALID, bw_cache_acquire(cache, 0x8000, 0, read, &a));
    EXPECT(BW_ERR_UNSUPPORTED, bw_cache_acquire(cache, 0x8000, 8, 0x100, &a));
    OK(bw_cache_destroy(cache));
    CHECK(nic.live == 0);
}

void test_blocks(void) {
    pool_hands_out_each_element_once(1, 1);
    pool_hands_out_each_element_once(100, 0);
    pool_hands_out_each_element_once(4096, 4096);
    handles_and_options_are_checked();
    arbiter_takes_turns();
    cache_reuses_evicts_and_forgets();
}
