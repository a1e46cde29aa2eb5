/* The mlx5 queues alone, on a model NIC that talks to itself. */
#include "loader.h"
#include "test.h"

enum { LID = 1 };

static loader_port port;
static bw_board board = {.size = sizeof board, .ring = loader_ring};
static bw_cq *cq;
static bw_rq *rq;
static bw_cqe cqe = {.size = sizeof cqe};
static bw_key key;
static struct {
    uint64_t word, reply;
    char out[100], in[200];
} memory;

static bw_queue_options describe(const void *descriptor) {
    return (bw_queue_options){sizeof(bw_queue_options), descriptor, BW_DESCRIPTOR_BYTES, &board};
}

static uint32_t number_in(const uint8_t *descriptor) {
    return descriptor[12] | (uint32_t)descriptor[13] << 8 | (uint32_t)descriptor[14] << 16;
}

static bw_sq *attach(const uint8_t *descriptor) {
    const bw_queue_options options = describe(descriptor);
    size_t bytes;
    bw_sq *sq;
    OK(bw_sq_bytes(&options, &bytes));
    OK(bw_sq_init(dirty_storage(bytes), bytes, &options, cq, &sq));
    return sq;
}

static bw_sge entry(const void *start, uint32_t len) {
    return (bw_sge){(uintptr_t)start, len, key.lkey};
}

/* Posts a signalled request and takes its completion, and before that the receive's, if any. */
static bw_cqe perform(bw_sq *sq, bw_work work, bw_cqe *received) {
    uint16_t posted, completed;
    work.size = sizeof work;
    work.flags |= BW_WORK_SIGNALLED;
    OK(bw_sq_post(sq, &work, &posted));
    loader_step();
    if (received) {
        OK(bw_cq_poll(cq, received));
        OK(received->status);
        EXPECT(BW_ERR_STRAY, bw_sq_complete(sq, NULL));
        OK(bw_rq_complete(rq, NULL));
    }
    OK(bw_cq_poll(cq, &cqe));
    OK(bw_sq_complete(sq, &completed));
    EXPECT(BW_EMPTY, bw_sq_complete(sq, NULL));
    CHECK(completed == posted && cqe.flags & BW_CQE_SEND);
    return cqe;
}

static void sends_arrive(bw_sq *sq, const bw_destination *destination) {
    const bw_sge out = entry(memory.out, 100), in = entry(memory.in, 200);
    const size_t gap = destination ? 40 : 0;
    bw_work work = {.operation = BW_OP_SEND, .flags = BW_WORK_IMMEDIATE, .immediate = 7,
                    .inline_data = "hi", .inline_bytes = 2, .list = &out, .list_len = 1,
                    .destination = destination};
    bw_cqe received = {.size = sizeof received};
    for (int i = 0; i < 100; i++) memory.out[i] = (char)(memory.out[i] + i);

    OK(bw_rq_post(rq, &in, 1, BW_WORK_MORE, NULL));
    OK(bw_rq_ring(rq));
    OK(perform(sq, work, &received).status);
    CHECK(received.flags == (BW_CQE_RECEIVE | BW_CQE_IMMEDIATE) && received.immediate == 7);
    CHECK(received.len == gap + 102 && same(memory.in + gap, "hi", 2));
    CHECK(same(memory.in + gap + 2, memory.out, 100));
    if (destination) {
        CHECK(received.source_qpn == destination->number && received.source_lid == LID);
        return;
    }
    work.list_len = 0;
    OK(bw_rq_post(rq, &in, 1, 0, NULL));
    OK(perform(sq, work, &received).status);
    CHECK(received.flags & BW_CQE_SCATTERED && received.len == 2 && same(received.scattered, "hi", 2));
}

static void remote_memory_changes(bw_sq *sq) {
    const uint64_t forty = 40;
    bw_sge reply = entry(&memory.reply, 8);
    bw_work work = {.operation = BW_OP_WRITE, .inline_data = &forty, .inline_bytes = 8,
                    .remote_address = (uintptr_t)&memory.word, .rkey = key.rkey};
    OK(perform(sq, work, NULL).status);
    CHECK(memory.word == 40);

    work = (bw_work){.operation = BW_OP_FETCH_ADD, .list = &reply, .list_len = 1, .value = 2,
                     .remote_address = work.remote_address, .rkey = key.rkey};
    OK(perform(sq, work, NULL).status);
    CHECK(memory.word == 42);
    work.operation = BW_OP_COMPARE_SWAP, work.compare = 42, work.value = 0x1ff;
    OK(perform(sq, work, NULL).status);
    CHECK(memory.word == 0x1ff);
    work.operation = BW_OP_MASKED_FETCH_ADD, work.value = 1, work.value_mask = 0x80;
    OK(perform(sq, work, NULL).status);
    CHECK(memory.word == 0x100);
    work.operation = BW_OP_MASKED_COMPARE_SWAP, work.value = 0xffff, work.value_mask = 0xf, reply.len = 4;
    work.compare = 0x1aa, work.compare_mask = 0xf00;
    OK(perform(sq, work, NULL).status);
    CHECK(memory.word == 0x10f);

    work.operation = BW_OP_READ, work.flags = BW_WORK_FENCE, work.remote_address = (uintptr_t)memory.out;
    memory.out[99] ^= 1, reply = entry(memory.in, 100);
    OK(perform(sq, work, NULL).status);
    CHECK(same(memory.in, memory.out, 100));
}

static void bad_requests_are_refused(bw_sq *sq, bw_sq *datagrams) {
    const bw_sge list[BW_MAX_SGES + 1] = {{0, 0, 0}};
    bw_work work = {.size = sizeof work, .operation = BW_OP_SEND, .list = list};
    EXPECT(BW_ERR_ADDRESS, bw_sq_post(datagrams, &work, NULL));
    work.list_len = BW_MAX_SGES + 1;
    EXPECT(BW_ERR_TOO_LARGE, bw_sq_post(sq, &work, NULL));
    work.list_len = 0, work.inline_bytes = 1;
    EXPECT(BW_ERR_NULL, bw_sq_post(sq, &work, NULL));
    work.inline_bytes = 0, work.flags = 1 << 20;
    EXPECT(BW_ERR_UNSUPPORTED, bw_sq_post(sq, &work, NULL));
    work.flags = 0, work.operation = BW_OP_FETCH_ADD;
    EXPECT(BW_ERR_INVALID, bw_sq_post(sq, &work, NULL));
    work.operation = 99;
    EXPECT(BW_ERR_UNSUPPORTED, bw_sq_post(sq, &work, NULL));
    EXPECT(BW_ERR_NOT_GRANTED, bw_rq_reset(rq));
}

static void a_failed_queue_is_reset(bw_sq *sq, uint32_t qpn) {
    const bw_location itself = {.lid = LID};
    const bw_work bad_key = {.size = sizeof bad_key, .operation = BW_OP_WRITE, .inline_data = "x",
                             .inline_bytes = 1, .remote_address = (uintptr_t)memory.in, .rkey = 1};
    const bw_work nop = {.size = sizeof nop, .flags = BW_WORK_SIGNALLED | BW_WORK_MORE};
    const bw_cqe failed = perform(sq, bad_key, NULL);
    CHECK(failed.status == BW_ERR_QUEUE_FAILED && failed.syndrome == 0x13 && failed.qpn == qpn);
    EXPECT(BW_ERR_QUEUE_FAILED, bw_sq_post(sq, &nop, NULL));

    loader_reset_queue(port.loader, qpn);
    OK(bw_sq_reset(sq));
    OK(bw_rq_purge(rq, qpn, NULL, NULL));
    OK(loader_connect_queue(port.loader, qpn, &(bw_peer_queue){.location = itself, .qpn = qpn}));

    OK(bw_cq_arm(cq, 0));
    OK(bw_sq_post(sq, &nop, NULL));
    loader_step();
    EXPECT(BW_EMPTY, bw_cq_poll(cq, &cqe));
    OK(bw_sq_ring(sq));
    loader_step();
    CHECK(loader_take_events(port.loader) == 1);
    OK(bw_cq_acknowledge_event(cq));
    OK(bw_cq_poll(cq, &cqe));
    OK(cqe.status);
    OK(bw_sq_complete(sq, NULL));
}

void test_queues(void) {
    const bw_location itself = {.lid = LID};
    uint8_t descriptor[BW_DESCRIPTOR_BYTES];
    bw_queue_options options;
    bw_destination destination = {.key = BW_MLX5_QKEY};
    bw_sq *sq = NULL, *datagrams;
    size_t bytes;

    port = loader_open(LID, false);
    board.context = port.loader;
    options = describe(port.completions);
    if (!HAS_MLX5) {
        EXPECT(BW_ERR_UNSUPPORTED, bw_cq_bytes(&options, &bytes));
        EXPECT(BW_ERR_UNSUPPORTED, bw_cq_init(dirty_storage(4096), 4096, &options, &cq));
        EXPECT(BW_ERR_UNSUPPORTED, bw_sq_ring(sq));
        EXPECT(BW_ERR_UNSUPPORTED, bw_rq_ring(rq));
        return;
    }
    OK(bw_cq_bytes(&options, &bytes));
    OK(bw_cq_init(dirty_storage(bytes), bytes, &options, &cq));
    EXPECT(BW_ERR_DESCRIPTOR, bw_sq_init(dirty_storage(4096), 4096, &options, cq, &sq));
    port.completions[4] = 2;
    EXPECT(BW_ERR_VERSION, bw_cq_bytes(&options, &bytes));
    options = describe(port.receives);
    OK(bw_rq_bytes(&options, &bytes));
    EXPECT(BW_ERR_HANDLE, bw_rq_init(dirty_storage(bytes), bytes, &options, NULL, &rq));
    OK(bw_rq_init(dirty_storage(bytes), bytes, &options, cq, &rq));

    OK(loader_register(port.loader, (uintptr_t)&memory, sizeof memory, 15, &key));
    OK(loader_create_queue(port.loader, descriptor));
    sq = attach(descriptor);
    const bw_peer_queue peer = {.location = itself, .qpn = number_in(descriptor)};
    OK(loader_connect_queue(port.loader, peer.qpn, &peer));
    datagrams = attach(port.datagrams);
    destination.number = number_in(port.datagrams);
    OK(loader_connect_queue(port.loader, number_in(port.datagrams), NULL));
    OK(loader_find_path(port.loader, &itself, destination.path));

    for (int lap = 0; lap < 10; lap++) {
        sends_arrive(sq, NULL);
        sends_arrive(datagrams, &destination);
        remote_memory_changes(sq);
    }
    bad_requests_are_refused(sq, datagrams);
    a_failed_queue_is_reset(sq, number_in(descriptor));

    loader_reset_queue(port.loader, number_in(descriptor));
    loader_reset_queue(port.loader, number_in(port.datagrams));
    OK(bw_sq_destroy(sq));
    OK(bw_sq_destroy(datagrams));
    EXPECT(BW_ERR_IN_USE, bw_cq_destroy(cq));
    OK(bw_rq_destroy(rq));
    OK(bw_cq_destroy(cq));
}
