#include "rig.h"

enum { ID = 7, HEADER_SEED = 99 };

/* What the last message brought. */
static struct arrival {
    int count;
    size_t header_length, length;
    void *data;
    ucp_am_recv_param_t param;
} last;

static void set_handler(ucp_worker_h on, unsigned id, ucp_am_recv_callback_t handler, void *argument, uint32_t flags) {
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id, .flags = UCP_AM_FLAG_WHOLE_MSG | flags, .cb = handler, .arg = argument};
    OK(ucp_worker_set_am_recv_handler(on, &param));
    meet();
}

#define HANDLER(name)                                                                             \
    static ucs_status_t name(void *argument, const void *header, size_t header_length, void *data, \
                             size_t length, const ucp_am_recv_param_t *param)

/* Returns the status that `argument` points to. */
HANDLER(note) {
    CHECK(matches(header, header_length, HEADER_SEED));
    last = (struct arrival){last.count + 1, header_length, length, data, *param};
    return *(ucs_status_t *)argument;
}

static void *send_flagged(ucp_ep_h to, size_t header_length, const void *bytes, size_t length, uint32_t flags) {
    ucp_request_param_t param = with_flags(plain, flags);
    return ucp_am_send_nbx(to, ID, pattern(header_length, HEADER_SEED), header_length, bytes, length, &param);
}

static void *fetching;

HANDLER(copy_out) {
    note(&(ucs_status_t){UCS_OK}, header, header_length, data, length, param);
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)
        fetching = ucp_am_recv_data_nbx(worker, data, argument, length, &plain);
    else
        fetching = NULL, memcpy(argument, data, length);
    return UCS_OK;
}

CASE(any_header_goes_with_any_data_by_any_protocol, 0) {
    char *out = pattern(LONGEST, rank), *in = malloc(LONGEST);
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    OK(ucp_worker_query(worker, &attr));
    const size_t headers[] = {0, 13, attr.max_am_header};
    const uint32_t protocols[] = {0, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV};
    set_handler(worker, ID, copy_out, in, 0);
    EACH(length, lengths) EACH(header, headers) EACH(flags, protocols) {
        last.count = 0;
        memset(in, 0, *length);
        meet();
        void *sending = send_flagged(ep, *header, out, *length, *flags);
        UNTIL(last.count);
        OK(finish(fetching));
        OK(finish(sending));
        CHECK(last.count == 1 && last.header_length == *header && last.length == *length);
        CHECK(matches(in, *length, !rank) && !(last.param.recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP));
        if (*flags && *length)
            EQUAL(!(last.param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV), *flags == UCP_AM_SEND_FLAG_EAGER);
    }
}

CASE(data_that_is_kept_outlives_later_messages, 0) {
    char *out = pattern(LONGEST, rank);
    void *kept[COUNT(lengths)];
    set_handler(worker, ID, note, &(ucs_status_t){UCS_INPROGRESS}, UCP_AM_FLAG_PERSISTENT_DATA);
    for (int i = 1; i < (int)COUNT(lengths); i++) {
        OK(finish(send_flagged(ep, 8, out, lengths[i], UCP_AM_SEND_FLAG_EAGER)));
        UNTIL(last.count == i);
        CHECK(last.param.recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA);
        kept[i] = last.data;
        meet();
    }
    for (int i = 0; i < 2000; i++) greet();
    for (size_t i = 1; i < COUNT(lengths); i++) {
        CHECK(matches(kept[i], lengths[i], !rank));
        ucp_am_data_release(worker, kept[i]);
    }
}

static void *short_data[100];

/* Keeps what it may, and copies the rest. */
HANDLER(keep_or_copy) {
    (void)argument, (void)header;
    CHECK(header_length == 0 && length == 8);
    bool may_keep = param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA;
    short_data[last.count++] = may_keep ? data : NULL;
    CHECK(matches(data, length, last.count));
    return may_keep ? UCS_INPROGRESS : UCS_OK;
}

CASE(short_data_without_a_header_can_be_kept_by_a_handler_that_asks, 0) {
    const uint32_t wishes[] = {0, UCP_AM_FLAG_PERSISTENT_DATA};
    EACH(wish, wishes) {
        last.count = 0;
        set_handler(worker, ID, keep_or_copy, NULL, *wish);
        for (int i = 1; i <= (int)COUNT(short_data); i++) OK(finish(send_flagged(ep, 0, pattern(8, i), 8, 0)));
        UNTIL(last.count == COUNT(short_data));
        for (int i = 0; i < 2000; i++) greet();
        for (size_t i = 0; i < COUNT(short_data); i++) {
            CHECK(short_data[i] ? matches(short_data[i], 8, i + 1) : !*wish);
            if (short_data[i]) ucp_am_data_release(worker, short_data[i]);
        }
    }
}

CASE(a_rendezvous_waits_until_it_is_fetched_or_dropped, 0) {
    char *out = pattern(LONGEST, rank), *in = calloc(LONGEST, 1);
    ucs_status_t verdict;
    set_handler(worker, ID, note, &verdict, 0);
    enum { FETCH, RELEASE, DROP };
    for (int way = FETCH; way <= DROP; way++) {
        verdict = way == DROP ? UCS_OK : UCS_INPROGRESS;
        meet();
        void *sending = send_flagged(ep, 8, out, LONGEST, UCP_AM_SEND_FLAG_RNDV);
        UNTIL(last.count == way + 1);
        greet();
        if (way != DROP) EQUAL(ucp_request_check_status(sending), UCS_INPROGRESS);
        meet();
        if (way == RELEASE) ucp_am_data_release(worker, last.data);
        if (way == FETCH) {
            struct outcome got;
            ucp_request_param_t param = on_bytes(&got);
            OK(finish(ucp_am_recv_data_nbx(worker, last.data, in, LONGEST, &param)));
            CHECK(got.calls == 1 && got.length == LONGEST && matches(in, LONGEST, !rank));
        }
        OK(finish(sending));
    }
}

HANDLER(answer) {
    CHECK(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP);
    ucp_request_param_t copy = with_flags(plain, UCP_AM_SEND_FLAG_COPY_HEADER);
    void *sending = ucp_am_send_nbx(param->reply_ep, ID, header, header_length, NULL, 0, &copy);
    CHECK(!UCS_PTR_IS_ERR(sending));
    if (sending) ucp_request_free(sending);
    return UCS_OK;
}

CASE(a_handler_answers_a_peer_that_it_never_connected_to, UNCONNECTED) {
    set_handler(worker, ID, rank ? answer : note, &(ucs_status_t){UCS_OK}, 0);
    if (rank == 1) return;
    ep = connect_to_peer(worker);
    for (int i = 0; i < 1000; i++) OK(finish(send_flagged(ep, 100, NULL, 0, UCP_AM_SEND_FLAG_REPLY)));
    UNTIL(last.count == 1000);
    EQUAL(last.header_length, 100);
}

CASE(the_endpoint_to_reply_on_is_our_own, 0) {
    set_handler(worker, ID, note, &(ucs_status_t){UCS_OK}, 0);
    OK(finish(send_flagged(ep, 0, "x", 1, UCP_AM_SEND_FLAG_REPLY)));
    UNTIL(last.count);
    CHECK(last.param.reply_ep == ep);
}

HANDLER(count_up) {
    EQUAL(header_length, sizeof last.count);
    CHECK(!memcmp(header, &last.count, header_length));
    last.count++;
    return UCS_OK;
}

/* The sender runs ahead, so most of these wait in its queue after the header has changed. */
CASE(a_flood_keeps_its_order_and_its_copied_headers, 0) {
    enum { MESSAGES = 20000 };
    static void *requests[MESSAGES];
    static char data[300];
    ucp_request_param_t param = with_flags(plain, UCP_AM_SEND_FLAG_COPY_HEADER | UCP_AM_SEND_FLAG_EAGER);
    set_handler(worker, 65535 - 1, count_up, NULL, 0);
    for (int i = 0; i < MESSAGES; i++)
        requests[i] = ucp_am_send_nbx(ep, 65535 - 1, &i, sizeof i, data, i % sizeof data, &param);
    EACH(request, requests) OK(finish(*request));
    UNTIL(last.count == MESSAGES);
}

CASE(a_message_without_a_handler_is_dropped, 0) {
    ucs_status_t verdict = UCS_OK;
    set_handler(worker, ID, note, &verdict, 0);
    set_handler(worker, ID, NULL, NULL, 0);
    OK(finish(send_flagged(ep, 1, "x", 1, 0)));
    greet();
    set_handler(worker, ID, note, &verdict, 0);
    OK(finish(send_flagged(ep, 2, "x", 1, 0)));
    UNTIL(last.count);
    CHECK(last.count == 1 && last.header_length == 2);
}

CASE(data_has_the_alignment_that_the_worker_asked_for, UNCONNECTED) {
    enum { ALIGNMENT = 128 };
    ucp_worker_h first = worker;
    worker = make_worker((ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = ALIGNMENT});
    ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    char address[4096], *out = pattern(LONGEST, rank);
    OK(ucp_worker_query(worker, &own));
    tell(own.address, own.address_length);
    hear(address, sizeof address);
    ucp_worker_destroy(first);
    ep = make_ep(worker, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)address});
    set_handler(worker, ID, note, &(ucs_status_t){UCS_OK}, UCP_AM_FLAG_PERSISTENT_DATA);
    for (int i = 1; i < (int)COUNT(lengths); i++) {
        OK(finish(send_flagged(ep, i, out, lengths[i], UCP_AM_SEND_FLAG_EAGER)));
        UNTIL(last.count == i);
        EQUAL((uintptr_t)last.data % ALIGNMENT, 0);
        meet();
    }
    /* UCX aligns only what may be kept, though its header promises more. */
    if (!is_bellwire()) return;
    set_handler(worker, ID, note, &(ucs_status_t){UCS_OK}, 0);
    for (int i = 0; i < 20; i++) {
        last.count = 0;
        meet();
        OK(finish(send_flagged(ep, 0, out, 8, 0)));
        UNTIL(last.count);
        EQUAL((uintptr_t)last.data % ALIGNMENT, 0);
    }
}

static ucs_status_t note_the_older_way(void *argument, void *data, size_t length, ucp_ep_h from, unsigned flags) {
    CHECK(argument == &last && from == ep && matches(data, length, !rank));
    bool may_keep = flags & UCP_CB_PARAM_FLAG_DATA;
    last = (struct arrival){.count = last.count + 1, .length = length, .data = may_keep ? data : NULL};
    return may_keep ? UCS_INPROGRESS : UCS_OK;
}

CASE(an_older_handler_gets_whole_messages, 0) {
    char *out = pattern(LONGEST, rank);
    OK(ucp_worker_set_am_handler(worker, ID, note_the_older_way, &last, UCP_AM_FLAG_WHOLE_MSG));
    EACH(length, lengths) {
        last.count = 0;
        meet();
        OK(finish(ucp_am_send_nb(ep, ID, out, *length, ucp_dt_make_contig(1), ignore_completion, UCP_AM_SEND_REPLY)));
        UNTIL(last.count);
        EQUAL(last.length, *length);
        if (!last.data) continue;
        CHECK(matches(last.data, *length, !rank));
        ucp_am_data_release(worker, last.data);
    }
}
