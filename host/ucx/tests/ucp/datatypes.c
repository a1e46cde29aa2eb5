#include "rig.h"

/* A generic type that keeps its bytes backwards, and packs them in whole triples where it can. */
struct cursor {
    char *bytes;
    size_t length;
};

static int open_cursors;

static void *start(void *context, void *buffer, size_t count) {
    struct cursor *cursor = malloc(sizeof *cursor);
    CHECK(context == &open_cursors);
    open_cursors++;
    *cursor = (struct cursor){buffer, count};
    return cursor;
}

static void *start_pack(void *context, const void *buffer, size_t count) {
    return start(context, (void *)buffer, count);
}

static size_t packed_size(void *state) { return ((struct cursor *)state)->length; }

static size_t pack(void *state, size_t offset, void *into, size_t room) {
    struct cursor *cursor = state;
    size_t left = cursor->length - offset, length = left <= room ? left : room - room % 3;
    for (size_t i = 0; i < length; i++) ((char *)into)[i] = cursor->bytes[left - 1 - i];
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t length) {
    struct cursor *cursor = state;
    CHECK(offset + length <= cursor->length);
    for (size_t i = 0; i < length; i++) cursor->bytes[cursor->length - 1 - offset - i] = ((char *)from)[i];
    return UCS_OK;
}

static void end(void *state) {
    open_cursors--;
    free(state);
}

enum shape { CONTIGUOUS, PIECES, BACKWARDS, SHAPES };

struct described {
    void *buffer;
    size_t count;
    ucp_request_param_t param;
    ucp_dt_iov_t pieces[4];
};

static void describe(struct described *it, enum shape shape, char *bytes, size_t length) {
    static const ucp_generic_dt_ops_t ops = {start_pack, start, packed_size, pack, unpack, end};
    size_t cut = length / (3 + rank);
    *it = (struct described){bytes, length, plain, {{bytes, cut}, {NULL, 0}, {bytes + cut, length - cut}}};
    if (shape == PIECES) {
        it->buffer = it->pieces, it->count = COUNT(it->pieces);
        it->param = with_type(plain, ucp_dt_make_iov());
    } else if (shape == BACKWARDS) {
        it->param = with_type(plain, 0);
        OK(ucp_dt_create_generic(&ops, &open_cursors, &it->param.datatype));
    }
}

static void reverse(char *bytes, size_t length) {
    for (size_t i = 0; i < length / 2; i++) {
        char byte = bytes[i];
        bytes[i] = bytes[length - 1 - i], bytes[length - 1 - i] = byte;
    }
}

static void every_pair_of_shapes(void (*exchange)(struct described *out, struct described *in), size_t least) {
    char *out = pattern(LONGEST, rank), *in = malloc(LONGEST);
    EACH(length, lengths) for (int pair = 0; *length >= least && pair < SHAPES * SHAPES; pair++) {
        struct described sides[2];
        describe(&sides[0], pair / SHAPES, out, *length);
        describe(&sides[1], pair % SHAPES, memset(in, 0, *length), *length);
        exchange(&sides[0], &sides[1]);
        if ((pair / SHAPES == BACKWARDS) != (pair % SHAPES == BACKWARDS)) reverse(in, *length);
        CHECK(matches(in, *length, !rank));
        EQUAL(open_cursors, 0);
        EACH(side, sides) if (side->param.op_attr_mask) ucp_dt_destroy(side->param.datatype);
    }
}

static void by_tag(struct described *out, struct described *in) {
    void *sending = ucp_tag_send_nbx(ep, out->buffer, out->count, 1, &out->param);
    OK(finish(ucp_tag_recv_nbx(worker, in->buffer, in->count, 0, 0, &in->param)));
    OK(finish(sending));
}

CASE(tagged_messages_take_any_shape, 0) { every_pair_of_shapes(by_tag, 0); }

static void by_stream(struct described *out, struct described *in) {
    ucp_request_param_t whole = with_flags(in->param, UCP_STREAM_RECV_FLAG_WAITALL);
    void *sending = ucp_stream_send_nbx(ep, out->buffer, out->count, &out->param);
    OK(finish(ucp_stream_recv_nbx(ep, in->buffer, in->count, &(size_t){0}, &whole)));
    OK(finish(sending));
}

CASE(streams_take_any_shape, 0) { every_pair_of_shapes(by_stream, 1); }

static void *offered;

static ucs_status_t keep(void *argument, const void *header, size_t header_length, void *data,
                         size_t length, const ucp_am_recv_param_t *param) {
    offered = data;
    return UCS_INPROGRESS;
}

static void by_active_message(struct described *out, struct described *in) {
    offered = NULL;
    meet();
    void *sending = ucp_am_send_nbx(ep, 0, "head", 4, out->buffer, out->count, &out->param);
    UNTIL(offered);
    OK(finish(ucp_am_recv_data_nbx(worker, offered, in->buffer, in->count, &in->param)));
    OK(finish(sending));
}

CASE(active_messages_take_any_shape, 0) {
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .cb = keep, .flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA};
    OK(ucp_worker_set_am_recv_handler(worker, &handler));
    every_pair_of_shapes(by_active_message, 1);
}

CASE(a_type_knows_its_packed_size, UNCONNECTED) {
    char bytes[100];
    for (enum shape shape = 0; shape < SHAPES; shape++) {
        struct described it;
        describe(&it, shape, bytes, sizeof bytes);
        ucp_datatype_attr_t attr = {
            .field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE | UCP_DATATYPE_ATTR_FIELD_BUFFER | UCP_DATATYPE_ATTR_FIELD_COUNT,
            .buffer = it.buffer, .count = shape == CONTIGUOUS ? 25 : it.count};
        OK(ucp_dt_query(shape == CONTIGUOUS ? ucp_dt_make_contig(4) : it.param.datatype, &attr));
        CHECK(attr.packed_size == sizeof bytes && open_cursors == 0);
    }
}
