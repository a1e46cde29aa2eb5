/* Many messages that are all there when their receiver, which has posted for them, makes progress. */
#include "rig.h"

enum { BURST = 100, ROUNDS = 12, ROOM = 80 };

static struct receive {
    void *request;
    char bytes[ROOM];
    ucp_dt_iov_t piece;
    int calls;
    ucs_status_t status;
} receives[BURST];
static int last_met;
/* What the callback of a receive does besides. */
static void (*meddle)(int index);

static size_t length_of(int index) { return index * 7 % ROOM; }

static void on_met(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *data) {
    struct receive *receive = data;
    int index = receive - receives;
    CHECK(request == receive->request);
    receive->calls++;
    receive->status = status;
    if (status == UCS_ERR_CANCELED) return;
    OK(status);
    CHECK(index > last_met && info->sender_tag == index && info->length == length_of(index));
    CHECK(matches(receive->bytes, info->length, index));
    last_met = index;
    meddle(index);
}

/* Some are lists, and some have their request in our memory. */
static void post(int index) {
    static _Alignas(16) char memory[BURST][1024];
    struct receive *receive = &receives[index];
    *receive = (struct receive){.piece = {receive->bytes, ROOM}};
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
        .cb.recv = on_met,
        .user_data = receive,
        .request = memory[index] + sizeof *memory / 2};
    if (index % 10 == 9) param.op_attr_mask |= UCP_OP_ATTR_FIELD_REQUEST;
    if (index % 7 == 6) {
        param = with_type(param, ucp_dt_make_iov());
        receive->request = ucp_tag_recv_nbx(worker, &receive->piece, 1, index, ALL_TAG_BITS, &param);
    } else {
        receive->request = ucp_tag_recv_nbx(worker, receive->bytes, ROOM, index, ALL_TAG_BITS, &param);
    }
    CHECK(UCS_PTR_IS_PTR(receive->request));
}

static void send_burst(void) {
    void *sending[BURST];
    char *out[BURST];
    for (int i = 0; i < BURST; i++) {
        out[i] = pattern(ROOM, i);
        sending[i] = ucp_tag_send_nbx(ep, out[i], length_of(i), i, &plain);
    }
    meet_idly();
    for (int i = 0; i < BURST; i++) {
        OK(finish(sending[i]));
        free(out[i]);
    }
}

/* A receive whose request has been freed has no callback, but its bytes all the same. */
static void receive_burst(void) {
    meet_idly();
    UNTIL(receives[BURST - 1].calls);
    for (int i = 0; i < BURST; i++) {
        struct receive *receive = &receives[i];
        EQUAL(receive->calls, receive->request != NULL);
        if (receive->request) EQUAL(ucp_request_check_status(receive->request), receive->status);
        if (receive->request && i % 10 != 9) ucp_request_free(receive->request);
        if (receive->status == UCS_ERR_CANCELED)
            OK(finish(ucp_tag_recv_nbx(worker, receive->bytes, ROOM, i, ALL_TAG_BITS, &plain)));
        CHECK(matches(receive->bytes, length_of(i), i));
    }
}

static void bursts(void (*meddling)(int index)) {
    meddle = meddling;
    greet();
    for (int round = 0; round < ROUNDS; round++) {
        last_met = -1;
        for (int i = 0; rank == 1 && i < BURST; i++) post(i);
        meet();
        meet_idly();
        rank == 0 ? send_burst() : receive_burst();
        meet();
    }
}

static void test_next(int index) {
    ucp_tag_recv_info_t info;
    OK(ucp_tag_recv_request_test(receives[index].request, &info));
    CHECK(info.sender_tag == index && info.length == length_of(index));
    if (index + 1 < BURST) EQUAL(ucp_request_check_status(receives[index + 1].request), UCS_INPROGRESS);
}

CASE(a_burst_ends_its_receives_one_by_one_in_order, 0) { bursts(test_next); }

/* A new receive may be given what an earlier one has just left, and the cancel must not find it. */
static void free_and_cancel_later_ones(int index) {
    if (index % 10 != 2) return;
    void *bystander = ucp_tag_recv_nbx(worker, NULL, 0, BURST, ALL_TAG_BITS, &plain);
    ucp_request_free(receives[index + 2].request);
    receives[index + 2].request = NULL;
    ucp_request_cancel(worker, receives[index + 4].request);
    EQUAL(ucp_request_check_status(bystander), UCS_INPROGRESS);
    ucp_request_cancel(worker, bystander);
    EQUAL(finish(bystander), UCS_ERR_CANCELED);
}

CASE(a_callback_may_free_and_cancel_the_rest_of_its_burst, 0) { bursts(free_and_cancel_later_ones); }

/* A receive that has its bytes is owed its callback, and nothing else would wake the worker for that. */
static void arm(int index) {
    int next = index + 1;
    if (next < BURST && length_of(next) >= 8 && matches(receives[next].bytes, length_of(next), next))
        EQUAL(ucp_worker_arm(worker), UCS_ERR_BUSY);
}

CASE(a_worker_does_not_arm_while_a_burst_owes_callbacks, WAKEUP) { bursts(arm); }

/* UCX forbids progress in a callback. We allow it, since the calls that block make progress too. */
static void await_a_later_one(int index) {
    if (index % 20 == 3 && is_bellwire()) UNTIL(receives[index + 15].calls);
}

CASE(a_callback_may_wait_for_the_rest_of_its_burst, 0) { bursts(await_a_later_one); }
