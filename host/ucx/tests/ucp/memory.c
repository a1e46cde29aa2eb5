#include <sys/mman.h>

#include "rig.h"

enum { BYTES = 2 << 20 };

/* Runs `use` on rank 0, on memory that rank 1 has and on memory that its library allocates. */
static void on_each_kind(void (*use)(struct window)) {
    for (int allocates = 0; allocates < 2; allocates++) {
        struct window window = open_window(allocates ? NULL : malloc(BYTES), BYTES, allocates ? UCP_MEM_MAP_ALLOCATE : 0);
        if (rank == 0) use(window);
        close_window(window);
    }
}

static void copy_in_every_form(struct window w) {
    char *out = malloc(LONGEST), *in = malloc(LONGEST);
    EACH(length, lengths) for (int form = 0; form < 4; form++) {
        size_t n = *length;
        uint64_t at = w.address + form;
        fill(out, n, form);
        memset(in, 0, n);
        switch (form) {
        case 0:
            OK(finish(ucp_put_nbx(ep, out, n, at, w.key, &plain)));
            OK(finish(ucp_ep_flush_nbx(ep, &plain)));
            OK(finish(ucp_get_nbx(ep, in, n, at, w.key, &plain)));
            break;
        case 1:
            OK(finish(ucp_put_nb(ep, out, n, at, w.key, ignore_completion)));
            OK(finish(ucp_ep_flush_nb(ep, 0, ignore_completion)));
            OK(finish(ucp_get_nb(ep, in, n, at, w.key, ignore_completion)));
            break;
        case 2:
            CHECK(ucp_put_nbi(ep, out, n, at, w.key) >= 0);
            OK(ucp_worker_fence(worker));
            CHECK(ucp_get_nbi(ep, in, n, at, w.key) >= 0);
            OK(finish(ucp_worker_flush_nbx(worker, &plain)));
            break;
        case 3:
            OK(ucp_put(ep, out, n, at, w.key));
            OK(n % 2 ? ucp_worker_flush(worker) : ucp_ep_flush(ep));
            OK(ucp_get(ep, in, n, at, w.key));
        }
        CHECK(matches(in, n, form));
    }
}

CASE(puts_and_gets_in_every_form, 0) { on_each_kind(copy_in_every_form); }

static uint64_t apply(ucp_atomic_op_t op, uint64_t old, uint64_t operand, uint64_t replacement) {
    switch (op) {
    case UCP_ATOMIC_OP_ADD: return old + operand;
    case UCP_ATOMIC_OP_SWAP: return operand;
    case UCP_ATOMIC_OP_CSWAP: return old == operand ? replacement : old;
    case UCP_ATOMIC_OP_AND: return old & operand;
    case UCP_ATOMIC_OP_OR: return old | operand;
    default: return old ^ operand;
    }
}

/* The low half of a word comes first, so one variable serves both widths. */
static void apply_every_atomic(struct window w) {
    for (size_t width = 4; width <= 8; width += 4) {
        uint64_t model = 0, mask = UINT64_MAX >> (64 - 8 * width), at = w.address + 4 * width, found[2];
        for (unsigned step = 0; step < 8 * UCP_ATOMIC_OP_LAST; step++) {
            ucp_atomic_op_t op = step % UCP_ATOMIC_OP_LAST;
            unsigned round = step / UCP_ATOMIC_OP_LAST;
            uint64_t operand = (step + 1) * 0x9e3779b97f4a7c15 & mask, replacement = ~operand & mask, reply = replacement;
            bool fetches = round % 2 || op == UCP_ATOMIC_OP_SWAP || op == UCP_ATOMIC_OP_CSWAP;
            if (op == UCP_ATOMIC_OP_CSWAP && round % 2) operand = model;
            ucp_request_param_t param = with_type(plain, ucp_dt_make_contig(width));
            param.op_attr_mask |= fetches ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0;
            param.reply_buffer = &reply;
            if (round < 4)
                OK(finish(ucp_atomic_op_nbx(ep, op, &operand, 1, at, w.key, &param)));
            else if (fetches)
                OK(finish(ucp_atomic_fetch_nb(ep, (int)op, operand, &reply, width, at, w.key, ignore_completion)));
            else
                OK(ucp_atomic_post(ep, op == UCP_ATOMIC_OP_ADD ? 0 : op - 2, operand, width, at, w.key));
            OK(ucp_worker_fence(worker));
            if (fetches) EQUAL(reply, model);
            model = apply(op, model, operand, replacement) & mask;
        }
        OK(ucp_get(ep, found, sizeof found, at, w.key));
        CHECK(found[0] == model && found[1] == 0);
    }
}

CASE(every_atomic_in_both_widths, 0) { on_each_kind(apply_every_atomic); }

#define BLOCKING_ATOMICS(bits, at)                                       \
    do {                                                                 \
        uint##bits##_t old;                                              \
        OK(ucp_atomic_add##bits(ep, 5, at, w.key));                      \
        OK(ucp_worker_fence(worker));                                    \
        OK(ucp_atomic_fadd##bits(ep, 2, at, w.key, &old)), EQUAL(old, 5); \
        OK(ucp_atomic_swap##bits(ep, 9, at, w.key, &old)), EQUAL(old, 7); \
        OK(ucp_atomic_cswap##bits(ep, 8, 1, at, w.key, &old)), EQUAL(old, 9); \
        OK(ucp_atomic_cswap##bits(ep, 9, 3, at, w.key, &old)), EQUAL(old, 9); \
        OK(ucp_atomic_fadd##bits(ep, 0, at, w.key, &old)), EQUAL(old, 3); \
    } while (0)

static void apply_blocking_atomics(struct window w) {
    BLOCKING_ATOMICS(32, w.address + 4);
    BLOCKING_ATOMICS(64, w.address + 8);
}

CASE(the_oldest_atomics_block, 0) { on_each_kind(apply_blocking_atomics); }

CASE(a_fixed_heap_replaces_a_mapping_and_may_be_pointed_into, 0) {
    void *place = mmap(NULL, BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *pointer;
    struct window window = open_window(place, BYTES, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED);
    if (rank == 1) {
        ucp_mem_advise_params_t advice = {
            UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH | UCP_MEM_ADVISE_PARAM_FIELD_ADVICE,
            place, BYTES, UCP_MADV_WILLNEED};
        OK(ucp_mem_advise(context, window.handle, &advice));
    } else if (!strstr(getenv("UCX_TLS"), "shm")) {
        EQUAL(ucp_rkey_ptr(window.key, window.address + 100, &pointer), UCS_ERR_UNREACHABLE);
        OK(ucp_put(ep, "here", 5, window.address + 100, window.key));
        OK(ucp_ep_flush(ep));
    } else {
        OK(ucp_rkey_ptr(window.key, window.address + 100, &pointer));
        strcpy(pointer, "here");
    }
    meet();
    if (rank == 1) CHECK(!strcmp(window.memory + 100, "here"));
    close_window(window);
}

CASE(keys_have_an_order, 0) {
    struct window windows[] = {open_window(NULL, 4096, UCP_MEM_MAP_ALLOCATE), open_window(NULL, 4096, UCP_MEM_MAP_ALLOCATE)};
    int orders[3];
    for (int i = 0; rank == 0 && i < 3; i++)
        OK(ucp_rkey_compare(worker, windows[i / 2].key, windows[i % 2].key, &(ucp_rkey_compare_params_t){0}, &orders[i]));
    if (rank == 0) CHECK(orders[0] == 0 && (orders[1] < 0) == (orders[2] > 0) && (orders[1] > 0) == (orders[2] < 0));
    EACH(window, windows) close_window(*window);
}

CASE(empty_memory_has_a_key, 0) {
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH};
    ucp_mem_h memory;
    ucp_rkey_h key;
    void *packed;
    size_t length;
    char theirs[1024];
    OK(ucp_mem_map(context, &params, &memory));
    OK(ucp_rkey_pack(context, memory, &packed, &length));
    tell(packed, length);
    ucp_rkey_buffer_release(packed);
    hear(theirs, sizeof theirs);
    OK(ucp_ep_rkey_unpack(ep, theirs, &key));
    OK(finish(ucp_put_nbx(ep, NULL, 0, 0, key, &plain)));
    ucp_rkey_destroy(key);
    OK(ucp_mem_unmap(context, memory));
}

CASE(messages_may_name_the_handle_of_their_memory, 0) {
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .length = 2 * LONGEST, .flags = UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_NONBLOCK};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE};
    ucp_mem_attr_t found = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    OK(ucp_mem_map(context, &params, &param.memh));
    OK(ucp_mem_query(param.memh, &found));
    char *out = found.address, *in = out + LONGEST;
    fill(out, LONGEST, rank);
    void *sending = ucp_tag_send_nbx(ep, out, LONGEST, 1, &param);
    OK(finish(ucp_tag_recv_nbx(worker, in, LONGEST, 0, 0, &param)));
    OK(finish(sending));
    CHECK(matches(in, LONGEST, !rank));
    OK(ucp_mem_unmap(context, param.memh));
}
