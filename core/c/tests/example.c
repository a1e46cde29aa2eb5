#include "bellwire.h"

/* Sends a message through a worker to itself, and returns how the receive ended. */
int32_t say_hello(uint64_t (*now_ns)(void *), char reply[6]) {
    static char storage[128 << 10];
    const bw_worker_options options = {
        .size = sizeof options, .backend = BW_BACKEND_LOOPBACK, .now_ns = now_ns};
    bw_envelope received = {.size = sizeof received};
    bw_worker *worker;
    bw_endpoint itself;
    bw_request recv, send;
    int32_t status;

    if ((status = bw_worker_init(storage, sizeof storage, &options, &worker)) < 0) return status;
    if ((status = bw_endpoint_connect(worker, NULL, 0, &itself)) >= 0 &&
        (status = bw_tag_recv(worker, itself, 7, UINT64_MAX, reply, 6, &recv)) >= 0 &&
        (status = bw_tag_send(worker, itself, 7, "hello", 6, 0, &send)) >= 0) {
        while (bw_request_take(worker, recv, &received) == BW_PENDING) bw_worker_poll(worker, NULL);
        status = received.status;
    }
    while (bw_worker_destroy(worker) == BW_PENDING) bw_worker_poll(worker, NULL);
    return status;
}
