#include <arpa/inet.h>
#include <unistd.h>

#include "rig.h"

/* Rank 0 listens, and rank 1 calls. */
#define OPTIONS (FAILURES | UNCONNECTED)

static ucp_listener_h listener;
static ucp_conn_request_h calls[4];
static size_t call_count;
static struct sockaddr_in place;

static void on_call(ucp_conn_request_h call, void *argument) {
    CHECK(argument == calls && call_count < COUNT(calls));
    calls[call_count++] = call;
}

static ucp_listener_params_t listening_at(const struct sockaddr_in *address) {
    return (ucp_listener_params_t){
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)address, sizeof *address},
        .conn_handler = {on_call, calls}};
}

static void pick_any_port(void) {
    place = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static void start_listening(ucp_listener_params_t params) {
    if (rank == 1) {
        hear(&place, sizeof place);
        return;
    }
    ucp_listener_attr_t found = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    pick_any_port();
    OK(ucp_listener_create(worker, &params, &listener));
    OK(ucp_listener_query(listener, &found));
    memcpy(&place, &found.sockaddr, sizeof place);
    CHECK(place.sin_family == AF_INET && place.sin_port && place.sin_addr.s_addr == htonl(INADDR_LOOPBACK));
    tell(&place, sizeof place);
}

static ucp_ep_params_t calling(unsigned flags) {
    return (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                             .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | flags,
                             .sockaddr = {(struct sockaddr *)&place, sizeof place}};
}

static ucp_ep_h take_call(ucp_worker_h by, size_t index) {
    UNTIL(call_count > index);
    return make_ep(by, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = calls[index]});
}

static void join(void) {
    start_listening(listening_at(&place));
    ep = rank ? make_ep(worker, calling(0)) : take_call(worker, 0);
}

static uint16_t port_of(const struct sockaddr_storage *address) {
    EQUAL(address->ss_family, AF_INET);
    return ((const struct sockaddr_in *)address)->sin_port;
}

CASE(both_sides_know_who_is_calling, OPTIONS) {
    start_listening(listening_at(&place));
    ucp_conn_request_attr_t caller = {
        .field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR | UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    if (rank == 0) {
        UNTIL(call_count);
        OK(ucp_conn_request_query(calls[0], &caller));
        EQUAL(caller.client_id, 1001);
    }
    ep = rank ? make_ep(worker, calling(UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID)) : take_call(worker, 0);
    greet();
    ucp_ep_attr_t ends = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    OK(ucp_ep_query(ep, &ends));
    EQUAL(port_of(rank ? &ends.remote_sockaddr : &ends.local_sockaddr), place.sin_port);
    if (rank == 0) EQUAL(port_of(&ends.remote_sockaddr), port_of(&caller.client_address));
    if (rank == 0) ucp_listener_destroy(listener);
    greet();
}

CASE(a_caller_may_send_before_it_is_accepted, OPTIONS) {
    char *out = pattern(LONGEST, rank), *in = calloc(LONGEST, 2);
    ucp_request_param_t whole = with_flags(plain, UCP_STREAM_RECV_FLAG_WAITALL);
    start_listening(listening_at(&place));
    if (rank == 0) meet();
    ep = rank ? make_ep(worker, calling(0)) : take_call(worker, 0);
    void *requests[] = {ucp_tag_send_nbx(ep, out, LONGEST, 1, &plain),
                        ucp_stream_send_nbx(ep, out, LONGEST, &plain),
                        ucp_stream_recv_nbx(ep, in, LONGEST, &(size_t){0}, &whole),
                        ucp_tag_recv_nbx(worker, in + LONGEST, LONGEST, 0, 0, &plain)};
    if (rank == 1) meet();
    EACH(request, requests) OK(finish(*request));
    CHECK(matches(in, LONGEST, !rank) && matches(in + LONGEST, LONGEST, !rank));
    if (rank == 0) ucp_listener_destroy(listener);
}

CASE(memory_is_reached_through_an_accepted_endpoint, OPTIONS) {
    join();
    greet();
    struct window window = open_window(NULL, 8, UCP_MEM_MAP_ALLOCATE);
    if (rank == 0) {
        OK(finish(ucp_put_nbx(ep, "written", 8, window.address, window.key, &plain)));
        OK(finish(ucp_ep_flush_nbx(ep, &plain)));
        ucp_listener_destroy(listener);
    }
    meet();
    if (rank == 1) CHECK(!strcmp(window.memory, "written"));
    close_window(window);
}

CASE(each_call_is_a_connection_of_its_own, OPTIONS) {
    ucp_ep_h eps[3];
    start_listening(listening_at(&place));
    for (size_t i = 0; i < COUNT(eps); i++) {
        ep = eps[i] = rank ? make_ep(worker, calling(0)) : take_call(worker, i);
        greet();
    }
    if (rank == 0) ucp_listener_destroy(listener);
    for (char i = 0; i < 3; i++) OK(finish(ucp_stream_send_nbx(eps[(int)i], &i, 1, &plain)));
    for (int i = 2; i >= 0; i--) {
        char found;
        ep = eps[i];
        OK(finish(ucp_stream_recv_nbx(ep, &found, 1, &(size_t){0}, &plain)));
        EQUAL(found, i);
        greet();
        meet();
        if (i > 0) OK(close_ep(UCP_EP_CLOSE_FLAG_FORCE));
    }
}

CASE(another_worker_may_take_the_call, OPTIONS) {
    start_listening(listening_at(&place));
    if (rank == 0) {
        ucp_worker_h first = worker;
        UNTIL(call_count);
        worker = make_worker((ucp_worker_params_t){0});
        ep = take_call(worker, 0);
        ucp_listener_destroy(listener);
        ucp_worker_destroy(first);
    } else {
        ep = make_ep(worker, calling(0));
    }
    greet();
}

static void on_accepted(ucp_ep_h accepted, void *argument) { *(ucp_ep_h *)argument = accepted; }

CASE(an_older_handler_is_given_an_endpoint, UNCONNECTED) {
    ucp_listener_params_t params = listening_at(&place);
    params.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER;
    params.accept_handler = (ucp_listener_accept_handler_t){on_accepted, &ep};
    start_listening(params);
    if (rank == 1) ep = make_ep(worker, calling(0));
    UNTIL(ep);
    greet();
    if (rank == 0) ucp_listener_destroy(listener);
}

static ucs_status_t call_in_vain(void) {
    ep = make_ep(worker, calling(0));
    ucs_status_t status = finish(ucp_tag_send_nbx(ep, "x", 1, 1, &plain));
    UNTIL(failure.calls);
    CHECK(failure.calls == 1 && failure.ep == ep && UCS_STATUS_IS_ERR(status));
    return failure.status;
}

CASE(a_rejected_caller_is_told_so, OPTIONS) {
    start_listening(listening_at(&place));
    if (rank == 1) EQUAL(call_in_vain(), UCS_ERR_REJECTED);
    if (rank == 0) UNTIL(call_count);
    if (rank == 0) OK(ucp_listener_reject(listener, calls[0]));
    meet();
    if (rank == 0) ucp_listener_destroy(listener);
}

CASE(a_call_fails_if_nobody_listens, OPTIONS) {
    /* It keeps the port from others. */
    int bound = socket(AF_INET, SOCK_STREAM, 0);
    pick_any_port();
    EQUAL(bind(bound, (struct sockaddr *)&place, sizeof place), 0);
    EQUAL(getsockname(bound, (struct sockaddr *)&place, &(socklen_t){sizeof place}), 0);
    ucs_status_t why = call_in_vain();
    CHECK(why == UCS_ERR_NOT_CONNECTED || why == UCS_ERR_CONNECTION_RESET || why == UCS_ERR_UNREACHABLE);
    close(bound);
}

CASE(a_port_has_one_listener, OPTIONS) {
    start_listening(listening_at(&place));
    ucp_listener_params_t params = listening_at(&place);
    if (rank == 1) EQUAL(ucp_listener_create(worker, &params, &listener), UCS_ERR_BUSY);
    meet();
    if (rank == 0) ucp_listener_destroy(listener);
}

CASE(the_other_side_learns_of_a_close, OPTIONS) {
    char byte;
    join();
    greet();
    if (rank == 1) {
        OK(finish(ucp_tag_send_nbx(ep, "x", 1, 1, &plain)));
        meet();
        OK(close_ep(0));
        return;
    }
    ucp_listener_destroy(listener);
    meet();
    UNTIL(failure.calls);
    EQUAL(failure.status, UCS_ERR_CONNECTION_RESET);
    OK(finish(ucp_tag_recv_nbx(worker, &byte, 1, 0, 0, &plain)));
    EQUAL(byte, 'x');
}

CASE(a_call_wakes_the_listeners_worker, OPTIONS | WAKEUP) {
    start_listening(listening_at(&place));
    while (rank == 0 && !call_count)
        if (!ucp_worker_progress(worker) && !call_count) OK(ucp_worker_wait(worker));
    ep = rank ? make_ep(worker, calling(0)) : take_call(worker, 0);
    greet();
    if (rank == 0) ucp_listener_destroy(listener);
}
