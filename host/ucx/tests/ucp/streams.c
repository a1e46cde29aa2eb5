#include "rig.h"

static void put_bytes(const void *bytes, size_t length) {
    OK(finish(ucp_stream_send_nbx(ep, bytes, length, &plain)));
}

static size_t take_bytes(void *bytes, size_t count, ucp_request_param_t param) {
    size_t length;
    void *request = ucp_stream_recv_nbx(ep, bytes, count, &length, &param);
    if (UCS_PTR_IS_PTR(request)) UNTIL(ucp_stream_recv_request_test(request, &length) != UCS_INPROGRESS);
    OK(finish(request));
    return length;
}

CASE(bytes_keep_their_order_however_they_are_cut, 0) {
    size_t total = 0, done = 0;
    EACH(length, lengths) total += *length;
    char *out = pattern(total, rank), *in = calloc(total, 1);
    void *requests[COUNT(lengths)];
    EACH(length, lengths) {
        requests[length - lengths] = ucp_stream_send_nbx(ep, out + done, *length, &plain);
        done += *length;
    }
    for (size_t room = 1, left = total; left; room = room * 3 % 100003) {
        size_t wanted = room < left ? room : left;
        ucp_request_param_t param = with_flags(plain, room % 2 ? UCP_STREAM_RECV_FLAG_WAITALL : 0);
        size_t length = take_bytes(in + total - left, wanted, param);
        CHECK(room % 2 ? length == wanted : 0 < length && length <= wanted);
        left -= length;
    }
    EACH(request, requests) OK(finish(*request));
    CHECK(matches(in, total, !rank));
}

CASE(receives_are_filled_in_turn, 0) {
    char in[11] = {0};
    struct outcome first, second;
    ucp_request_param_t params[] = {with_flags(on_bytes(&first), UCP_STREAM_RECV_FLAG_WAITALL), on_bytes(&second)};
    void *requests[] = {ucp_stream_recv_nbx(ep, in, 4, &(size_t){0}, &params[0]),
                        ucp_stream_recv_nbx(ep, in + 4, 6, &(size_t){0}, &params[1])};
    put_bytes("ab", 2);
    greet();
    CHECK(first.calls == 0 && second.calls == 0);
    meet();
    put_bytes("cde", 3);
    EACH(request, requests) OK(finish(*request));
    CHECK(first.calls == 1 && first.length == 4 && second.calls == 1 && second.length == 1);
    CHECK(!strcmp(in, "abcde"));
}

CASE(a_receive_ends_on_a_whole_element, 0) {
    char *out = pattern(16, rank), in[64];
    ucp_request_param_t words = with_type(plain, ucp_dt_make_contig(8));
    size_t length;
    put_bytes(out, 3);
    greet();
    void *request = ucp_stream_recv_nbx(ep, in, sizeof in / 8, &length, &words);
    EQUAL(UCS_PTR_STATUS(request), UCS_INPROGRESS);
    meet();
    put_bytes(out + 3, 13);
    UNTIL(ucp_stream_recv_request_test(request, &length) != UCS_INPROGRESS);
    OK(finish(request));
    CHECK(length == 8 || length == 16);
    if (length == 8) EQUAL(take_bytes(in + 8, 7, words), 8);
    CHECK(matches(in, 16, !rank));
}

CASE(bytes_can_be_borrowed_in_place, 0) {
    char *out = pattern(LONGEST, rank), *in = malloc(LONGEST);
    size_t length, done = 0;
    CHECK(ucp_stream_recv_data_nb(ep, &length) == NULL);
    meet();
    void *sending = ucp_stream_send_nbx(ep, out, LONGEST, &plain), *first;
    UNTIL((first = ucp_stream_recv_data_nb(ep, &done)));
    size_t first_length = done;
    while (done < LONGEST) {
        void *data;
        UNTIL((data = ucp_stream_recv_data_nb(ep, &length)));
        CHECK(UCS_PTR_IS_PTR(data) && length > 0 && done + length <= LONGEST);
        memcpy(in + done, data, length);
        ucp_stream_data_release(ep, data);
        done += length;
    }
    memcpy(in, first, first_length);
    ucp_stream_data_release(ep, first);
    OK(finish(sending));
    CHECK(matches(in, LONGEST, !rank));
}

CASE(a_poll_names_the_endpoints_that_have_bytes, 0) {
    ucp_stream_poll_ep_t ready[4];
    ssize_t count;
    char in[8];
    for (int round = 0; round < 3; round++) {
        EQUAL(ucp_stream_worker_poll(worker, ready, COUNT(ready), 0), 0);
        meet();
        put_bytes("x", 1);
        UNTIL((count = ucp_stream_worker_poll(worker, ready, COUNT(ready), 0)));
        CHECK(count == 1 && ready[0].ep == ep && ready[0].user_data == &failure);
        EQUAL(take_bytes(in, sizeof in, plain), 1);
    }
}

CASE(each_pair_of_endpoints_has_its_own_stream, 0) {
    ucp_ep_h first = ep, second = connect_to_peer(worker);
    char in[8];
    put_bytes("1", 1);
    ep = second;
    put_bytes("2", 1);
    CHECK(take_bytes(in, sizeof in, plain) == 1 && in[0] == '2');
    meet();
    OK(close_ep(0));
    ep = first;
    CHECK(take_bytes(in, sizeof in, plain) == 1 && in[0] == '1');
}

CASE(bytes_wait_for_an_endpoint_that_is_made_later, UNCONNECTED) {
    char in[8] = {0};
    if (rank == 1) meet();
    ep = connect_to_peer(worker);
    if (rank == 1) EQUAL(take_bytes(in, sizeof in, plain), 5);
    if (rank == 1) CHECK(!strcmp(in, "early"));
    if (rank == 0) put_bytes("early", 5), meet();
}

static size_t reported;

static void report(void *request, ucs_status_t status, size_t length) {
    OK(status);
    reported = length;
}

CASE(the_older_calls_count_in_elements, 0) {
    int out[3] = {rank, 7, 8}, in[3];
    ucp_datatype_t type = ucp_dt_make_contig(sizeof(int));
    void *receiving = ucp_stream_recv_nb(ep, in, 3, type, report, &(size_t){0}, UCP_STREAM_RECV_FLAG_WAITALL);
    meet();
    OK(finish(ucp_stream_send_nb(ep, out, 3, type, ignore_completion, 0)));
    OK(finish(receiving));
    CHECK(reported == sizeof in && in[0] == !rank && in[2] == 8);
}
