#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "rig.h"

static bool is_readable(int timeout_ms) {
    struct pollfd descriptor = {.events = POLLIN};
    OK(ucp_worker_get_efd(worker, &descriptor.fd));
    return poll(&descriptor, 1, timeout_ms) == 1;
}

static void sleep_on_descriptor(void) {
    ucs_status_t status = ucp_worker_arm(worker);
    if (status == UCS_OK) CHECK(is_readable(-1));
    else EQUAL(status, UCS_ERR_BUSY);
}

static void sleep_in_library(void) { OK(ucp_worker_wait(worker)); }

static void finish_asleep(void *request, void (*sleep)(void)) {
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
        if (!ucp_worker_progress(worker) && ucp_request_check_status(request) == UCS_INPROGRESS) sleep();
    OK(finish(request));
}

/* A lost wake-up hangs it. */
static void take_turns(void (*sleep)(void)) {
    char *out = pattern(LONGEST, rank), *in = malloc(LONGEST);
    ucp_request_param_t whole = with_flags(plain, UCP_STREAM_RECV_FLAG_WAITALL);
    for (int turn = 0; turn < 120; turn++) {
        size_t length = lengths[1 + turn / 6 % (COUNT(lengths) - 1)];
        bool is_stream = turn % 3 == 2;
        if (turn % 2 == rank) {
            finish_asleep(is_stream ? ucp_stream_send_nbx(ep, out, length, &plain)
                                    : (turn % 3 ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(ep, out, length, 1, &plain),
                          sleep);
        } else {
            memset(in, 0, length);
            finish_asleep(is_stream ? ucp_stream_recv_nbx(ep, in, length, &(size_t){0}, &whole)
                                    : ucp_tag_recv_nbx(worker, in, length, 0, 0, &plain),
                          sleep);
            CHECK(matches(in, length, !rank));
        }
    }
}

CASE(both_sides_sleep_on_their_descriptors, WAKEUP) { take_turns(sleep_on_descriptor); }

CASE(both_sides_sleep_in_the_library, WAKEUP) { take_turns(sleep_in_library); }

CASE(a_sender_that_waits_for_room_is_woken, WAKEUP) {
    char bytes[2000] = {0};
    for (int i = 0; i < 5000; i++) {
        if (rank == 1 && i % 1000 == 0) usleep(5000);
        finish_asleep(rank ? ucp_tag_recv_nbx(worker, bytes, sizeof bytes, 0, 0, &plain)
                           : ucp_tag_send_nbx(ep, bytes, sizeof bytes, 1, &plain),
                      sleep_on_descriptor);
    }
}

static void settle(void) {
    do while (ucp_worker_progress(worker)) {}
    while (ucp_worker_arm(worker) != UCS_OK || is_readable(0));
}

CASE(a_signal_is_kept_until_it_is_seen, WAKEUP | UNCONNECTED) {
    settle();
    OK(ucp_worker_signal(worker));
    CHECK(is_readable(-1));
    EQUAL(ucp_worker_arm(worker), UCS_ERR_BUSY);
    settle();
    OK(ucp_worker_signal(worker));
    sleep_in_library();
}

static atomic_bool has_signalled;

static void *use_and_signal(void *argument) {
    usleep(10000);
    /* A thread that sleeps must not hold the worker. */
    ucp_worker_progress(worker);
    has_signalled = true;
    OK(ucp_worker_signal(worker));
    return NULL;
}

CASE(another_thread_ends_a_wait, WAKEUP | THREADS | UNCONNECTED) {
    pthread_t thread;
    EQUAL(pthread_create(&thread, NULL, use_and_signal, NULL), 0);
    while (!has_signalled) sleep_in_library();
    EQUAL(pthread_join(thread, NULL), 0);
}

CASE(events_go_to_the_callers_epoll_set, WAKEUP | UNCONNECTED) {
    int set = epoll_create1(0), cookie;
    struct epoll_event event;
    ucp_worker_h second = make_worker((ucp_worker_params_t){
        .field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA,
        .event_fd = set, .user_data = &cookie});
    while (ucp_worker_progress(second) || ucp_worker_arm(second) != UCS_OK) {}
    OK(ucp_worker_signal(second));
    EQUAL(epoll_wait(set, &event, 1, -1), 1);
    CHECK(event.data.ptr == &cookie);
    ucp_worker_destroy(second);
    EQUAL(epoll_wait(set, &event, 1, 0), 0);
}

CASE(a_peers_death_wakes_us, WAKEUP | FAILURES | KILLED) {
    greet();
    meet();
    if (rank == 1) usleep(10000), raise(SIGKILL);
    while (!failure.calls)
        if (!ucp_worker_progress(worker) && !failure.calls) sleep_on_descriptor();
}
