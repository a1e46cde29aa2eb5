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

static ucs_status_t count_up(void *count, const void *header, size_t header_length, void *data, size_t length,
                             const ucp_am_recv_param_t *param) {
    ++*(int *)count;
    return UCS_OK;
}

/* UCX delivers such a message within the send. A library that does not must ring. */
static void send_to_self_while_armed(void) {
    ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(worker, &own));
    ep = make_ep(worker, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = own.address});
    ucp_worker_release_address(worker, own.address);
    struct outcome got;
    OK(ucp_worker_set_am_recv_handler(worker, &(ucp_am_handler_param_t){
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .cb = count_up, .arg = &got.calls}));
    enum { TAG, STREAM, ACTIVE, KINDS };
    for (int turn = 0; turn < 2 * KINDS; turn++) {
        int kind = turn % KINDS;
        char byte;
        ucp_request_param_t param = kind == TAG ? on_tag(&got) : on_bytes(&got);
        void *receiving = kind == TAG      ? ucp_tag_recv_nbx(worker, &byte, 1, 0, 0, &param)
                          : kind == STREAM ? ucp_stream_recv_nbx(ep, &byte, 1, &(size_t){0}, &param)
                                           : NULL;
        settle();
        void *sending = kind == TAG      ? ucp_tag_send_nbx(ep, "x", 1, 0, &plain)
                        : kind == STREAM ? ucp_stream_send_nbx(ep, "x", 1, &plain)
                                         : ucp_am_send_nbx(ep, 0, NULL, 0, "x", 1, &plain);
        CHECK(got.calls || is_readable(-1));
        UNTIL(got.calls);
        OK(finish(sending));
        OK(finish(receiving));
    }
}

CASE(a_message_to_an_armed_worker_from_itself_is_not_slept_on, WAKEUP | UNCONNECTED) { send_to_self_while_armed(); }

CASE(nor_is_it_by_a_worker_for_many_threads, WAKEUP | THREADS | UNCONNECTED) { send_to_self_while_armed(); }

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
