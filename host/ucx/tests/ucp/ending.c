/* Closing, and a peer's death. */
#include <signal.h>

#include "rig.h"

enum { MESSAGES = 2000, BYTES = 500 };

CASE(a_close_delivers_what_was_sent, 0) {
    static struct outcome sent[MESSAGES];
    char *out = pattern(BYTES, 0), in[BYTES];
    for (int i = 0; i < MESSAGES; i++) {
        if (rank == 0) {
            ucp_request_param_t param = on_send(&sent[i]);
            ucp_request_release(ucp_tag_send_nbx(ep, out, BYTES, i, &param));
        } else {
            OK(finish(ucp_tag_recv_nbx(worker, memset(in, 0, BYTES), BYTES, i, ALL_TAG_BITS, &plain)));
            CHECK(matches(in, BYTES, 0));
        }
    }
    if (rank == 1) return;
    OK(close_ep(0));
    EACH(outcome, sent) CHECK(outcome->calls == 1 && outcome->status == UCS_OK);
}

CASE(a_close_completes_puts, 0) {
    char *out = pattern(LONGEST, 0);
    struct window window = open_window(malloc(LONGEST), LONGEST, 0);
    if (rank == 0) {
        CHECK(ucp_put_nbi(ep, out, LONGEST, window.address, window.key) >= 0);
        OK(close_ep(0));
    }
    meet();
    if (rank == 1) CHECK(matches(window.memory, LONGEST, 0));
    close_window(window);
}

CASE(both_sides_close_at_once_in_every_way_and_connect_again, 0) {
    for (int way = 0; way < 12; way++) {
        greet();
        meet();
        switch (way % 4) {
        case 0: OK(close_ep(0)); break;
        case 1: OK(finish(ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FLUSH))); break;
        case 2: OK(finish(ucp_disconnect_nb(ep))); break;
        case 3: ucp_ep_destroy(ep); break;
        }
        meet();
        ep = connect_to_peer(worker);
    }
}

CASE(closing_our_endpoint_leaves_the_peers_alone, 0) {
    char byte;
    greet();
    if (rank == 0) OK(close_ep(0));
    meet();
    OK(finish(rank ? ucp_tag_send_nbx(ep, "x", 1, 1, &plain) : ucp_tag_recv_nbx(worker, &byte, 1, 0, 0, &plain)));
    if (rank == 0) EQUAL(byte, 'x');
}

CASE(a_close_cancels_a_receive_on_the_stream, 0) {
    char byte;
    struct outcome got;
    ucp_request_param_t param = on_bytes(&got);
    void *receiving = ucp_stream_recv_nbx(ep, &byte, 1, &(size_t){0}, &param);
    greet();
    OK(close_ep(0));
    EQUAL(finish(receiving), UCS_ERR_CANCELED);
    EQUAL(got.calls, 1);
}

/* Starts sends that cannot end, since nobody receives them. */
static void strand(struct outcome *outcomes, size_t count) {
    char *out = pattern(LONGEST, 0);
    for (size_t i = 0; i < count; i++) {
        ucp_request_param_t param = on_send(&outcomes[i]);
        ucp_request_release(ucp_tag_send_sync_nbx(ep, out, i % 2 ? LONGEST : 8, 1, &param));
    }
}

CASE(a_forced_close_ends_each_send_once, FAILURES | KILLED) {
    struct outcome sent[100];
    greet();
    if (rank == 1) hear(&(char){0}, 1), raise(SIGKILL);
    strand(sent, COUNT(sent));
    OK(close_ep(UCP_EP_CLOSE_FLAG_FORCE));
    EACH(outcome, sent) UNTIL(outcome->calls);
    tell("", 1);
    for (int i = 0; i < 1000; i++) progress();
    EACH(outcome, sent) CHECK(outcome->calls == 1 && outcome->status == UCS_ERR_CANCELED);
    EQUAL(failure.calls, 0);
}

static void die_on_request(void) {
    greet();
    if (rank == 1) hear(&(char){0}, 1), raise(SIGKILL);
}

CASE(a_death_ends_all_that_waits_for_the_peer, FAILURES | KILLED) {
    struct outcome sent[20], got;
    ucp_request_param_t param = on_bytes(&got);
    char byte;
    die_on_request();
    void *from_anyone = ucp_tag_recv_nbx(worker, &byte, 1, 0, 0, &plain);
    void *from_stream = ucp_stream_recv_nbx(ep, &byte, 1, &(size_t){0}, &param);
    strand(sent, COUNT(sent));
    tell("", 1);
    UNTIL(failure.calls);
    CHECK(failure.ep == ep);
    CHECK(failure.status == UCS_ERR_CONNECTION_RESET || failure.status == UCS_ERR_ENDPOINT_TIMEOUT);
    EACH(outcome, sent) UNTIL(outcome->calls);
    EACH(outcome, sent) CHECK(outcome->calls == 1 && UCS_STATUS_IS_ERR(outcome->status));

    CHECK(UCS_STATUS_IS_ERR(finish(ucp_tag_send_nbx(ep, "x", 1, 1, &plain))));
    CHECK(UCS_STATUS_IS_ERR(finish(ucp_am_send_nbx(ep, 1, NULL, 0, "x", 1, &plain))));
    CHECK(UCS_STATUS_IS_ERR(finish(ucp_stream_send_nbx(ep, "x", 1, &plain))));
    OK(close_ep(UCP_EP_CLOSE_FLAG_FORCE));
    CHECK(UCS_STATUS_IS_ERR(finish(from_stream)) && got.calls == 1 && failure.calls == 1);
    EQUAL(ucp_request_check_status(from_anyone), UCS_INPROGRESS);
    ucp_request_cancel(worker, from_anyone);
    EQUAL(finish(from_anyone), UCS_ERR_CANCELED);
}

CASE(what_came_before_a_death_can_be_received, FAILURES | KILLED) {
    char byte;
    if (rank == 1) OK(finish(ucp_tag_send_nbx(ep, "x", 1, 1, &plain)));
    die_on_request();
    tell("", 1);
    UNTIL(failure.calls);
    OK(finish(ucp_tag_recv_nbx(worker, &byte, 1, 0, 0, &plain)));
    EQUAL(byte, 'x');
}

CASE(a_dead_peers_memory_is_out_of_reach, FAILURES | KILLED) {
    char bytes[64];
    struct window window = open_window(bytes, sizeof bytes, 0);
    die_on_request();
    tell("", 1);
    UNTIL(failure.calls);
    CHECK(UCS_STATUS_IS_ERR(finish(ucp_get_nbx(ep, bytes, sizeof bytes, window.address, window.key, &plain))));
    ucp_rkey_destroy(window.key);
}

static void close_in_handler(void *argument, ucp_ep_h failed, ucs_status_t status) {
    ucp_request_param_t force = with_flags(plain, UCP_EP_CLOSE_FLAG_FORCE);
    void *closing = ucp_ep_close_nbx(failed, &force);
    CHECK(!UCS_PTR_IS_ERR(closing));
    if (closing) ucp_request_free(closing);
    ep = NULL;
}

CASE(an_error_handler_may_close_its_endpoint, FAILURES | KILLED) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER, .err_handler = {close_in_handler, NULL}};
    OK(finish(ucp_ep_modify_nb(ep, &params)));
    die_on_request();
    tell("", 1);
    UNTIL(!ep);
    for (int i = 0; i < 1000; i++) progress();
    EQUAL(failure.calls, 0);
}

CASE(a_worker_takes_its_endpoints_with_it, FAILURES) {
    greet();
    meet();
    if (rank == 0) UNTIL(failure.calls);
    if (rank == 1) ucp_worker_destroy(worker), worker = NULL, ep = NULL;
}
