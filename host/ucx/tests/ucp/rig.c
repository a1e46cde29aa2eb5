#include "rig.h"

#include <errno.h>
#include <sched.h>
#include <sys/socket.h>

int rank;
ucp_context_h context;
ucp_worker_h worker;
ucp_ep_h ep;
struct failure failure;
const ucp_request_param_t plain;

static int line, options;
static char peer_address[4096];

static void sent(void *request, ucs_status_t status, void *data) {
    struct outcome *outcome = data;
    EQUAL(((struct area *)request)->stamp, STAMP);
    outcome->calls++;
    outcome->status = status;
}

static void got_bytes(void *request, ucs_status_t status, size_t length, void *data) {
    ((struct outcome *)data)->length = length;
    sent(request, status, data);
}

static void got_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *data) {
    bool has_info = status == UCS_OK || status == UCS_ERR_MESSAGE_TRUNCATED;
    if (has_info) ((struct outcome *)data)->tag = info->sender_tag;
    got_bytes(request, status, has_info ? info->length : 0, data);
}

#define REPORTING(name, member, callback)                                                    \
    ucp_request_param_t name(struct outcome *outcome) {                                      \
        *outcome = (struct outcome){0};                                                      \
        return (ucp_request_param_t){                                                        \
            .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |       \
                            UCP_OP_ATTR_FLAG_NO_IMM_CMPL,                                    \
            .cb.member = callback,                                                           \
            .user_data = outcome};                                                           \
    }
REPORTING(on_send, send, sent)
REPORTING(on_tag, recv, got_tag)
REPORTING(on_bytes, recv_stream, got_bytes)

ucp_request_param_t with_flags(ucp_request_param_t param, uint32_t flags) {
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    param.flags = flags;
    return param;
}

ucp_request_param_t with_type(ucp_request_param_t param, ucp_datatype_t type) {
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    param.datatype = type;
    return param;
}

void ignore_completion(void *request, ucs_status_t status) {}

bool is_bellwire(void) {
    char text[4096] = {0};
    FILE *file = fmemopen(text, sizeof text - 1, "w");
    CHECK(file);
    ucp_context_print_info(context, file);
    fclose(file);
    return strstr(text, "on Bellwire");
}

void progress(void) {
    if (!worker || !ucp_worker_progress(worker)) sched_yield();
}

ucs_status_t finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_RAW_STATUS(request);
    ucs_status_t status;
    UNTIL((status = ucp_request_check_status(request)) != UCS_INPROGRESS);
    ucp_request_free(request);
    return status;
}

void tell(const void *bytes, size_t length) { EQUAL(send(line, bytes, length, MSG_NOSIGNAL), length); }

size_t hear(void *bytes, size_t room) {
    ssize_t length;
    UNTIL((length = recv(line, bytes, room, MSG_DONTWAIT)) >= 0 || errno != EAGAIN);
    if (length <= 0) fail(__FILE__, __LINE__, "the other rank has ended");
    return length;
}

void meet(void) {
    char byte = 0;
    tell(&byte, 1);
    hear(&byte, 1);
}

void meet_idly(void) {
    char byte = 0;
    tell(&byte, 1);
    EQUAL(recv(line, &byte, 1, 0), 1);
}

ucp_worker_h make_worker(ucp_worker_params_t params) {
    ucp_worker_h made;
    OK(ucp_worker_create(context, &params, &made));
    return made;
}

static void on_failure(void *argument, ucp_ep_h failed, ucs_status_t status) {
    CHECK(argument == &failure);
    failure = (struct failure){failure.calls + 1, failed, status};
}

ucp_ep_h make_ep(ucp_worker_h from, ucp_ep_params_t params) {
    ucp_ep_h made;
    if (options & FAILURES) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler = (ucp_err_handler_t){on_failure, &failure};
    }
    /* An endpoint has one slot for the handler's argument and the user's data. */
    params.field_mask |= UCP_EP_PARAM_FIELD_USER_DATA;
    params.user_data = &failure;
    OK(ucp_ep_create(from, &params, &made));
    return made;
}

ucp_ep_h connect_to_peer(ucp_worker_h from) {
    return make_ep(from, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                           .address = (ucp_address_t *)(peer_address + 1)});
}

ucs_status_t close_ep(uint32_t flags) {
    ucp_request_param_t param = with_flags(plain, flags);
    ucp_ep_h closing = ep;
    ep = NULL;
    return finish(ucp_ep_close_nbx(closing, &param));
}

void greet(void) {
    const ucp_tag_t tag = 0x6772656574;
    int theirs;
    OK(finish(ucp_tag_send_nbx(ep, &rank, sizeof rank, tag, &plain)));
    OK(finish(ucp_tag_recv_nbx(worker, &theirs, sizeof theirs, tag, ALL_TAG_BITS, &plain)));
    EQUAL(theirs, !rank);
}

struct window open_window(void *memory, size_t length, unsigned flags) {
    struct window window = {0};
    if (rank == 0) {
        char key[1024];
        hear(&window.address, sizeof window.address);
        hear(key + 1, sizeof key - 1);
        OK(ucp_ep_rkey_unpack(ep, key + 1, &window.key));
        return window;
    }
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = memory, .length = length, .flags = flags};
    ucp_mem_attr_t found = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH |
                                          UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_map(context, &params, &window.handle));
    OK(ucp_mem_query(window.handle, &found));
    CHECK(found.length >= length && found.mem_type == UCS_MEMORY_TYPE_HOST);
    window.memory = memory ? memory : found.address;
    window.address = (uintptr_t)window.memory;
    memset(window.memory, 0, length);

    void *key;
    size_t key_length;
    OK(ucp_rkey_pack(context, window.handle, &key, &key_length));
    tell(&window.address, sizeof window.address);
    tell(key, key_length);
    ucp_rkey_buffer_release(key);
    return window;
}

void close_window(struct window window) {
    if (rank == 0) ucp_rkey_destroy(window.key);
    meet();
    if (rank == 1) OK(ucp_mem_unmap(context, window.handle));
}

static void stamp(void *request) { ((struct area *)request)->stamp = STAMP; }

/* Fails unless the endpoint has a transport whose name contains $EXPECTED_TRANSPORT, if that is set. */
static void check_transport(void) {
    const char *expected = getenv("EXPECTED_TRANSPORT");
    ucp_transport_entry_t entries[16];
    ucp_ep_attr_t found = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                           .transports = {entries, COUNT(entries), sizeof *entries}};
    OK(ucp_ep_query(ep, &found));
    CHECK(found.transports.num_entries > 0 && entries[0].device_name);
    if (expected && !strstr(entries[0].transport_name, expected))
        fail(__FILE__, __LINE__, "the transport is %s", entries[0].transport_name);
}

void run_rank(int side, int socket, void (*body)(void), int chosen) {
    rank = side, line = socket, options = chosen;
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA |
                    UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | (options & WAKEUP ? UCP_FEATURE_WAKEUP : 0),
        .request_size = sizeof(struct area),
        .request_init = stamp};
    OK(ucp_init(&params, NULL, &context));
    check_libraries();
    worker = make_worker((ucp_worker_params_t){
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_CLIENT_ID,
        .thread_mode = options & THREADS ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE,
        .client_id = 1000 + rank});

    ucp_worker_attr_t own = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(worker, &own));
    tell(own.address, own.address_length);
    ucp_worker_release_address(worker, own.address);
    /* Addresses need no alignment. */
    hear(peer_address + 1, sizeof peer_address - 1);
    if (!(options & UNCONNECTED)) {
        ep = connect_to_peer(worker);
        check_transport();
    }

    body();

    if (!(options & KILLED)) meet();
    if (ep && options & FAILURES) OK(close_ep(UCP_EP_CLOSE_FLAG_FORCE));
    if (ep) OK(close_ep(0));
    if (!(options & KILLED)) meet();
    if (worker) ucp_worker_destroy(worker);
    ucp_cleanup(context);
}
