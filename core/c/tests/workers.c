/* Messages, over the loopback and between two model NICs. */
#include "loader.h"
#include "test.h"

enum { LONGEST = 100000, SPARE_BYTES = 512 << 10 };

/* With the loopback, both are the same worker. */
static bw_worker *sender, *receiver;
static bw_endpoint to_receiver;
static bw_failure failure;
/* A registration that shared a page with a preloaded key would not be kept. */
__attribute__((aligned(4096))) static unsigned char outbox[LONGEST], inbox[LONGEST];
static unsigned registrations;

static uint64_t count_up(void *context) {
    return ++*(uint64_t *)context;
}

static void poll_both(void) {
    bw_failure latest = {.size = sizeof latest};
    loader_step();
    CHECK(bw_worker_poll(sender, &latest) >= 0 && bw_worker_poll(receiver, NULL) >= 0);
    if (latest.endpoint != BW_NO_ENDPOINT) failure = latest;
}

/* Polls for as long as `call` answers `status`. */
#define WHILE(status, call) \
    for (int polls = 0; (call) == (status); poll_both()) CHECK(++polls < 10000)

static bw_envelope finish(bw_worker *worker, bw_request request) {
    bw_envelope envelope = {.size = sizeof envelope, .status = BW_ERR_OTHER};
    WHILE(BW_PENDING, bw_request_take(worker, request, &envelope));
    EXPECT(BW_ERR_STALE, bw_request_take(worker, request, &envelope));
    return envelope;
}

static void fill(size_t len) {
    static unsigned salt;
    for (size_t at = 0; at < len; at++) outbox[at] = (unsigned char)(at % 251 + salt), inbox[at] = 0;
    salt++;
}

static void moves(size_t len) {
    bw_request send, recv;
    bw_envelope got;
    int32_t status;
    fill(len);
    EXPECT(BW_PENDING, bw_tag_recv(receiver, BW_NO_ENDPOINT, 0x700, 0xf00, inbox, LONGEST, &recv));
    status = bw_tag_send(sender, to_receiver, 0x7ab, outbox, len, 0, &send);
    OK(status == BW_PENDING ? finish(sender, send).status : status);
    got = finish(receiver, recv);
    CHECK(got.status == BW_OK && got.tag == 0x7ab && got.len == len && same(inbox, outbox, len));
}

static void probes_claims_and_truncates(void) {
    bw_envelope seen = {.size = sizeof seen};
    bw_request send, recv, next;
    bw_message message;
    fill(100);
    EXPECT(BW_PENDING, bw_tag_send(sender, to_receiver, 5, outbox, 100, BW_SEND_SYNC, &send));
    WHILE(BW_EMPTY, bw_tag_probe(receiver, BW_NO_ENDPOINT, 5, UINT64_MAX, &seen, NULL));
    CHECK(seen.tag == 5 && seen.len == 100);
    EXPECT(BW_PENDING, bw_request_cancel(sender, send));
    OK(bw_tag_probe(receiver, seen.peer, 0, 0, &seen, &message));
    EXPECT(BW_EMPTY, bw_tag_probe(receiver, seen.peer, 0, 0, &seen, NULL));
    EXPECT(BW_PENDING, bw_message_recv(receiver, message, inbox, 10, &recv));
    EXPECT(BW_ERR_STALE, bw_message_discard(receiver, message));
    EXPECT(BW_ERR_TRUNCATED, finish(receiver, recv).status);
    CHECK(same(inbox, outbox, 10) && inbox[10] == 0);
    OK(finish(sender, send).status);

    EXPECT(BW_PENDING, bw_tag_recv(receiver, seen.peer, 6, UINT64_MAX, NULL, 0, &recv));
    EXPECT(BW_EMPTY, bw_request_next(receiver, &next, &seen));
    OK(bw_request_cancel(receiver, recv));
    OK(bw_request_next(receiver, &next, &seen));
    CHECK(next == recv && seen.status == BW_ERR_CANCELLED);
}

static void active_message_arrives(size_t len) {
    bw_envelope seen = {.size = sizeof seen};
    bw_request send, recv;
    bw_message message;
    char header[4] = "...";
    int32_t status;
    fill(len);
    status = bw_active_send(sender, to_receiver, 9, "hello", 5, outbox, len, &send);
    EXPECT(len == LONGEST ? BW_PENDING : BW_OK, status);
    WHILE(BW_EMPTY, bw_active_next(receiver, header, 2, &seen, &message));
    CHECK(seen.tag == 9 && seen.len == len && seen.header_len == 5 && same(header, "he.", 4));
    EXPECT(BW_PENDING, bw_message_recv(receiver, message, inbox, len, &recv));
    CHECK(finish(receiver, recv).status == BW_OK && same(inbox, outbox, len));
    OK(status == BW_PENDING ? finish(sender, send).status : status);
}

static void bad_calls_are_refused(void) {
    bw_request request;
    bw_endpoint endpoint;
    EXPECT(BW_ERR_HANDLE, bw_tag_send(NULL, to_receiver, 0, "x", 1, 0, &request));
    EXPECT(BW_ERR_STALE, bw_tag_send(sender, to_receiver + 1000, 0, "x", 1, 0, &request));
    EXPECT(BW_ERR_STALE, bw_request_cancel(sender, request));
    EXPECT(BW_ERR_STALE, bw_endpoint_close(sender, BW_NO_ENDPOINT));
    EXPECT(BW_ERR_NULL, bw_tag_send(sender, to_receiver, 0, NULL, 1, 0, &request));
    EXPECT(BW_ERR_NULL, bw_tag_send(sender, to_receiver, 0, "x", 1, 0, NULL));
    EXPECT(BW_ERR_TOO_LARGE, bw_tag_send(sender, to_receiver, 0, "x", SIZE_MAX, 0, &request));
    EXPECT(BW_ERR_UNSUPPORTED, bw_tag_send(sender, to_receiver, 0, "x", 1, 2, &request));
    EXPECT(BW_ERR_TOO_LARGE,
           bw_active_send(sender, to_receiver, 0, outbox, BW_MAX_HEADER_BYTES + 1, NULL, 0, &request));
    EXPECT(BW_ERR_ADDRESS, bw_endpoint_connect(sender, "nowhere", 7, &endpoint));
}

static void connect(void) {
    unsigned char address[128];
    size_t len;
    OK(bw_worker_address(receiver, address, sizeof address, &len));
    EXPECT(len ? BW_ERR_TRUNCATED : BW_OK, bw_worker_address(receiver, NULL, 0, &len));
    OK(bw_endpoint_connect(sender, address, len, &to_receiver));
}

static void exchange(void) {
    uint64_t deadline_ns;
    uint32_t pending;
    connect();
    moves(0);
    moves(8);
    moves(5000);
    moves(LONGEST);
    probes_claims_and_truncates();
    active_message_arrives(8);
    active_message_arrives(LONGEST);
    bad_calls_are_refused();
    WHILE(BW_PENDING, bw_worker_arm(sender, &deadline_ns));
    OK(bw_endpoint_query(sender, to_receiver, &pending));
    CHECK(pending == 0);
}

static void close_and_destroy(void) {
    bw_request request;
    OK(bw_endpoint_close(sender, to_receiver));
    EXPECT(BW_ERR_CLOSED, bw_tag_send(sender, to_receiver, 0, "x", 1, 0, &request));
    WHILE(BW_PENDING, bw_worker_destroy(sender));
    EXPECT(sender == receiver ? BW_ERR_HANDLE : BW_OK, bw_worker_destroy(receiver));
}

/* Gives a worker what its size query says, and `spare_bytes` more. */
static int32_t start(uint32_t backend, const bw_mlx5_options *mlx5, size_t spare_bytes, bw_worker **worker) {
    static uint64_t time;
    const bw_worker_options options = {
        .size = sizeof options, .backend = backend, .context = &time, .now_ns = count_up, .mlx5 = mlx5};
    size_t bytes = 0;
    const int32_t status = bw_worker_bytes(&options, &bytes);
    bytes += spare_bytes;
    EXPECT(status, bw_worker_init(dirty_storage(bytes), bytes, &options, worker));
    return status;
}

static int32_t count_registration(void *loader, size_t at, size_t len, uint32_t access, bw_key *key) {
    registrations++;
    return loader_register(loader, at, len, access, key);
}

static uint16_t mtu_of(uint16_t lid) {
    return lid % 2 ? 1024 : 4096;
}

static int32_t check_peer(void *loader, uint32_t qpn, const bw_peer_queue *peer) {
    CHECK(!peer || peer->location.mtu_bytes == mtu_of(peer->location.lid));
    return loader_connect_queue(loader, qpn, peer);
}

static bw_region region(void *loader, void *at, size_t len) {
    bw_region made = {.start = at, .len = len};
    OK(loader_register(loader, (uintptr_t)at, len, BW_ACCESS_LOCAL_WRITE | BW_ACCESS_REMOTE_READ, &made.key));
    return made;
}

/* The inbox is preloaded, and the outbox registered on demand. */
static int32_t start_on_nic(const loader_port *port, uint16_t lid, size_t spare_bytes, bw_worker **worker) {
    const bw_board board = {.size = sizeof board, .context = port->loader, .ring = loader_ring};
    const bw_region preloaded = region(port->loader, inbox, LONGEST);
    const bw_mlx5_options mlx5 = {
        .size = sizeof mlx5,
        .board = &board,
        .location = {.lid = lid, .mtu_bytes = mtu_of(lid)},
        .secret = port->secret,
        .completions = port->completions,
        .receives = port->receives,
        .datagrams = port->datagrams,
        .descriptor_bytes = BW_DESCRIPTOR_BYTES,
        .buffers = region(port->loader, port->buffers, port->buffers_bytes),
        .preloaded = &preloaded,
        .preloaded_len = 1,
        .flags = port->dc_target ? BW_MLX5_DC : 0,
        .dc_target = port->dc_target,
        .buffer_bytes = LOADER_BUFFER_BYTES,
        .window = 8,
        .initiators = 2,
        .context = port->loader,
        .create_queue = loader_create_queue,
        .find_path = loader_find_path,
        .connect_queue = check_peer,
        .reset_queue = loader_reset_queue,
        .take_events = loader_take_events,
        .register_memory = count_registration,
        .deregister_memory = loader_deregister,
    };
    return start(BW_BACKEND_MLX5, &mlx5, spare_bytes, worker);
}

static void over_mlx5(uint16_t lid, bool dc) {
    const loader_port here = loader_open(lid, dc), there = loader_open(lid + 1, dc);
    bw_request request;
    unsigned before;
    if (!HAS_MLX5) {
        EXPECT(BW_ERR_UNSUPPORTED, start_on_nic(&here, lid, SPARE_BYTES, &sender));
        return;
    }
    /* The sender meets no unexpected message, so what the query says must be enough. */
    OK(start_on_nic(&here, lid, 0, &sender));
    OK(start_on_nic(&there, lid + 1, SPARE_BYTES, &receiver));
    exchange();

    before = registrations;
    moves(LONGEST);
    CHECK(registrations == before);
    OK(bw_worker_invalidate(sender, (uintptr_t)outbox, LONGEST));
    moves(LONGEST);
    CHECK(registrations == before + 1);

    if (!dc) {
        loader_fail_queues(here.loader);
        EXPECT(BW_PENDING, bw_tag_send(sender, to_receiver, 0, outbox, LONGEST, 0, &request));
        EXPECT(BW_ERR_QUEUE_FAILED, finish(sender, request).status);
        for (int polls = 0; polls < 100; polls++) poll_both();
        CHECK(failure.endpoint == to_receiver && failure.status == BW_ERR_QUEUE_FAILED);
        connect();
        moves(LONGEST);
    }
    close_and_destroy();
}

static void over_loopback(void) {
    if (!HAS_LOOPBACK) {
        EXPECT(BW_ERR_UNSUPPORTED, start(BW_BACKEND_LOOPBACK, NULL, SPARE_BYTES, &sender));
        return;
    }
    OK(start(BW_BACKEND_LOOPBACK, NULL, 0, &sender));
    receiver = sender;
    connect();
    moves(8);
    moves(LONGEST);
    close_and_destroy();

    OK(start(BW_BACKEND_LOOPBACK, NULL, SPARE_BYTES, &sender));
    receiver = sender;
    exchange();
    close_and_destroy();
}

static uint64_t stand_still(void *context) {
    return (uintptr_t)context;
}

void test_workers(void) {
    char reply[6] = "";
    EXPECT(HAS_LOOPBACK ? BW_OK : BW_ERR_UNSUPPORTED, say_hello(stand_still, reply));
    CHECK(same(reply, "hello", 6) == HAS_LOOPBACK);
    EXPECT(BW_ERR_UNSUPPORTED, start(0, NULL, SPARE_BYTES, &sender));
    over_loopback();
    over_mlx5(2, false);
    over_mlx5(4, true);
}
