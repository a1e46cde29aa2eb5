#include <pthread.h>

#include "rig.h"

static ucp_tag_message_h await_message(ucp_tag_t tag, bool takes, ucp_tag_recv_info_t *info) {
    ucp_tag_message_h message;
    UNTIL((message = ucp_tag_probe_nb(worker, tag, ALL_TAG_BITS, takes, info)));
    return message;
}

CASE(each_callback_runs_once, 0) {
    char *out = pattern(LONGEST, rank), *in = malloc(LONGEST);
    EACH(length, lengths) for (int way = 0; way < 4; way++) {
        struct outcome sent, got;
        ucp_request_param_t send = on_send(&sent), receive = on_tag(&got);
        ucp_tag_t tag = UCS_BIT(63) | way << 8;
        void *sending = (way & 1 ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(ep, out, *length, tag, &send);
        if (way & 2) await_message(tag, false, &(ucp_tag_recv_info_t){0});
        memset(in, 0, *length);
        void *receiving = ucp_tag_recv_nbx(worker, in, LONGEST, UCS_BIT(63) | 0x7000, UCS_BIT(63) | 0xff, &receive);
        CHECK(UCS_PTR_IS_PTR(sending) && UCS_PTR_IS_PTR(receiving));
        UNTIL(sent.calls && got.calls);
        ucp_tag_recv_info_t info;
        ucp_request_attr_t attr = {.field_mask = UCP_REQUEST_ATTR_FIELD_STATUS, .status = UCS_ERR_LAST};
        OK(ucp_tag_recv_request_test(receiving, &info));
        OK(ucp_request_query(sending, &attr));
        CHECK(attr.status == UCS_OK && info.sender_tag == tag && info.length == *length);
        OK(finish(sending));
        OK(finish(receiving));
        meet();
        CHECK(sent.calls == 1 && got.calls == 1 && got.tag == tag && got.length == *length);
        CHECK(matches(in, *length, !rank));
    }
}

CASE(a_waiting_message_is_received_at_once, 0) {
    int theirs;
    ucp_tag_recv_info_t info = {0};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_RECV_INFO, .recv_info.tag_info = &info};
    OK(finish(ucp_tag_send_nbx(ep, &rank, sizeof rank, 5, &plain)));
    await_message(5, false, &(ucp_tag_recv_info_t){0});
    CHECK(ucp_tag_recv_nbx(worker, &theirs, sizeof theirs, 0, 0, &param) == NULL);
    CHECK(theirs == !rank && info.sender_tag == 5 && info.length == sizeof theirs);
}

CASE(a_send_that_must_end_at_once_may_be_refused, 0) {
    char *out = pattern(32 << 20, rank);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    greet();
    EQUAL(UCS_PTR_STATUS(ucp_tag_send_nbx(ep, out, 32 << 20, 1, &param)), UCS_ERR_NO_RESOURCE);
    greet();
    CHECK(!ucp_tag_probe_nb(worker, 0, 0, false, &(ucp_tag_recv_info_t){0}));
}

CASE(a_probe_can_take_its_message, 0) {
    char *out = pattern(LONGEST, rank), *in = malloc(LONGEST);
    EACH(length, lengths) {
        ucp_tag_recv_info_t info;
        void *sending = ucp_tag_send_nbx(ep, out, *length, 1, &plain);
        ucp_tag_message_h message = await_message(1, true, &info);
        CHECK(info.length == *length && !ucp_tag_probe_nb(worker, 0, 0, false, &info));
        memset(in, 0, *length);
        OK(finish(ucp_tag_msg_recv_nbx(worker, in, *length, message, &plain)));
        CHECK(matches(in, *length, !rank));
        OK(finish(sending));
        meet();
    }
}

CASE(truncation_is_the_receivers_error, 0) {
    char *out = pattern(LONGEST, rank), *in = calloc(LONGEST, 1);
    EACH(length, lengths) {
        struct outcome got;
        ucp_request_param_t param = on_tag(&got);
        if (*length == 0) continue;
        void *sending = ucp_tag_send_nbx(ep, out, *length, 9, &plain);
        EQUAL(finish(ucp_tag_recv_nbx(worker, in, *length - 1, 0, 0, &param)), UCS_ERR_MESSAGE_TRUNCATED);
        CHECK(got.calls == 1 && got.tag == 9 && in[*length - 1] == 0);
        OK(finish(sending));
    }
}

CASE(only_an_unmatched_receive_is_cancelled, 0) {
    char *out = pattern(LONGEST, rank), *in = malloc(LONGEST);
    struct outcome got;
    ucp_request_param_t param = on_tag(&got);
    void *receiving = ucp_tag_recv_nbx(worker, in, LONGEST, 0, 0, &param);
    ucp_request_cancel(worker, receiving);
    CHECK(got.calls == 1 && got.status == UCS_ERR_CANCELED);
    ucp_request_cancel(worker, receiving);
    EQUAL(finish(receiving), UCS_ERR_CANCELED);
    meet();

    void *sending = ucp_tag_send_sync_nbx(ep, out, LONGEST, 1, &plain);
    ucp_request_cancel(worker, sending);
    OK(finish(ucp_tag_recv_nbx(worker, in, LONGEST, 0, 0, &plain)));
    OK(finish(sending));
    CHECK(got.calls == 1 && matches(in, LONGEST, !rank));
}

CASE(a_freed_request_goes_on_and_a_released_one_keeps_its_callback, 0) {
    int words[3] = {-1, -1, -1};
    struct outcome freed, released;
    ucp_request_param_t params[] = {on_tag(&freed), on_tag(&released)};
    ucp_request_free(ucp_tag_recv_nbx(worker, &words[0], sizeof(int), 0, 0, &params[0]));
    ucp_request_release(ucp_tag_recv_nbx(worker, &words[1], sizeof(int), 0, 0, &params[1]));
    meet();
    for (int i = 0; i < 3; i++) OK(finish(ucp_tag_send_nbx(ep, &i, sizeof i, 1, &plain)));
    OK(finish(ucp_tag_recv_nbx(worker, &words[2], sizeof(int), 0, 0, &plain)));
    CHECK(words[0] == 0 && words[1] == 1 && words[2] == 2 && freed.calls == 0 && released.calls == 1);
}

CASE(requests_may_be_in_the_callers_memory, 0) {
    char *out = pattern(LONGEST, rank), *in = malloc(LONGEST);
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    char *sending = pattern(attr.request_size, 1) + attr.request_size;
    char *receiving = pattern(attr.request_size, 2) + attr.request_size;
    EACH(length, lengths) {
        ucp_tag_recv_info_t info;
        memset(in, 0, *length);
        ucs_status_t status = ucp_tag_send_nbr(ep, out, *length, ucp_dt_make_contig(1), 3, sending);
        if (*length % 2) await_message(3, false, &info);
        CHECK(ucp_tag_recv_nbr(worker, in, LONGEST, ucp_dt_make_contig(1), 0, 0, receiving) >= 0);
        UNTIL(ucp_tag_recv_request_test(receiving, &info) != UCS_INPROGRESS);
        if (status == UCS_INPROGRESS) UNTIL((status = ucp_request_check_status(sending)) != UCS_INPROGRESS);
        OK(status);
        CHECK(info.length == *length && matches(in, *length, !rank));
    }
}

enum { VOLLEYS = 200 };
static int ball, volleys;

static void return_ball(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) {
    static int sent[VOLLEYS];
    OK(status);
    EQUAL(ball, 2 * volleys + !rank);
    sent[volleys] = ball + 1;
    void *sending = ucp_tag_send_nb(ep, &sent[volleys], 1, ucp_dt_make_contig(sizeof ball), 1, ignore_completion);
    if (UCS_PTR_IS_PTR(sending)) ucp_request_free(sending);
    ucp_request_free(request);
    if (++volleys < VOLLEYS) ucp_tag_recv_nb(worker, &ball, 1, ucp_dt_make_contig(sizeof ball), 0, 0, return_ball);
}

CASE(callbacks_may_free_send_and_receive, 0) {
    ucp_tag_recv_nb(worker, &ball, 1, ucp_dt_make_contig(sizeof ball), 0, 0, return_ball);
    if (rank == 0) OK(finish(ucp_tag_send_nbx(ep, &rank, sizeof rank, 1, &plain)));
    UNTIL(volleys == VOLLEYS);
    if (rank == 1) OK(finish(ucp_tag_recv_nbx(worker, &ball, sizeof ball, 0, 0, &plain)));
}

static void *exchange(void *argument) {
    unsigned tag = (uintptr_t)argument;
    char *out = pattern(70000, tag + rank), *in = malloc(70000);
    for (int i = 0; i < 200; i++) {
        size_t length = i % 20 ? i : 70000;
        memset(in, 0, length);
        void *sending = ucp_tag_send_nbx(ep, out, length, tag, &plain);
        OK(finish(ucp_tag_recv_nbx(worker, in, length, tag, ALL_TAG_BITS, &plain)));
        OK(finish(sending));
        CHECK(matches(in, length, tag + !rank));
    }
    return NULL;
}

CASE(threads_share_a_worker, THREADS) {
    pthread_t threads[4];
    EACH(thread, threads) EQUAL(pthread_create(thread, NULL, exchange, (void *)(thread - threads)), 0);
    EACH(thread, threads) EQUAL(pthread_join(*thread, NULL), 0);
}
