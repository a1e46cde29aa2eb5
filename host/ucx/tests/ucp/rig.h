/* Each case runs in two new processes, which have a socket between them. */
#pragma once

#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#include "../check.h"

enum options {
    /* Endpoints handle a peer's failure. */
    FAILURES = 1,
    WAKEUP = 2,
    THREADS = 4,
    /* The case makes its own endpoints. */
    UNCONNECTED = 8,
    /* Rank 1 must end by SIGKILL. */
    KILLED = 16,
};

#define CASE(name, options)                                          \
    static void name(void);                                          \
    __attribute__((constructor)) static void register_##name(void) { \
        add_case(__FILE_NAME__, #name, name, options);               \
    }                                                                \
    static void name(void)

void add_case(const char *file, const char *name, void (*body)(void), int options);
void run_rank(int side, int socket, void (*body)(void), int options);

#define OK(call) EQUAL(call, UCS_OK)
#define ALL_TAG_BITS UINT64_MAX

/* Our area in each of the library's requests. */
struct area {
    uint64_t stamp;
};
#define STAMP 0x5717a3b2c1d0e9f8

extern int rank;
extern ucp_context_h context;
extern ucp_worker_h worker;
extern ucp_ep_h ep;

/* What an endpoint's error handler has been told. */
extern struct failure {
    int calls;
    ucp_ep_h ep;
    ucs_status_t status;
} failure;

/* What an operation's callback has been told. */
struct outcome {
    int calls;
    ucs_status_t status;
    size_t length;
    ucp_tag_t tag;
};

/* Parameters with a callback that fills `outcome`, and which is called even if there is no wait. */
ucp_request_param_t on_send(struct outcome *outcome);
ucp_request_param_t on_tag(struct outcome *outcome);
ucp_request_param_t on_bytes(struct outcome *outcome);
extern const ucp_request_param_t plain;
ucp_request_param_t with_flags(ucp_request_param_t param, uint32_t flags);
ucp_request_param_t with_type(ucp_request_param_t param, ucp_datatype_t type);
void ignore_completion(void *request, ucs_status_t status);

bool is_bellwire(void);

void progress(void);
#define UNTIL(condition) while (!(condition)) progress()
/* Waits for whatever an operation returned, and frees it. */
ucs_status_t finish(ucs_status_ptr_t request);

/* Through the socket. The worker makes progress meanwhile. */
void tell(const void *bytes, size_t length);
size_t hear(void *bytes, size_t room);
void meet(void);
/* The same, without progress. */
void meet_idly(void);

ucp_worker_h make_worker(ucp_worker_params_t params);
/* Adds our error handler if the case handles failures. */
ucp_ep_h make_ep(ucp_worker_h from, ucp_ep_params_t params);
ucp_ep_h connect_to_peer(ucp_worker_h from);
/* Closes `ep`. */
ucs_status_t close_ep(uint32_t flags);
/* A short message each way. */
void greet(void);

/* Memory of rank 1, as either rank sees it. Only rank 1 has `memory`, and only rank 0 `key`. */
struct window {
    ucp_mem_h handle;
    char *memory;
    uint64_t address;
    ucp_rkey_h key;
};
struct window open_window(void *memory, size_t length, unsigned flags);
void close_window(struct window window);
