/* The loader prefers a program's own definitions, so the client's calls come through these. */
#include "witness.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdatomic.h>
#include <ucp/api/ucp.h>

static atomic_int seen;

int traffic_seen(void) { return atomic_exchange(&seen, 0); }

#define FIND_NEXT(name)                                         \
    static __typeof__(name) *next_##name;                       \
    __attribute__((constructor)) static void find_##name(void) { \
        next_##name = (__typeof__(name) *)dlsym(RTLD_NEXT, #name); \
    }

#define WATCH(kind, result, name, parameters, ...) \
    FIND_NEXT(name)                                \
    result name parameters {                       \
        seen |= kind;                              \
        return next_##name(__VA_ARGS__);           \
    }

#define FROM ucp_ep_h ep, const void *buffer, size_t count
#define INTO ucp_ep_h ep, void *buffer, size_t count
#define REMOTE uint64_t address, ucp_rkey_h key
#define PARAM const ucp_request_param_t *param
#define CALLBACK ucp_send_callback_t callback

WATCH(TAGGED, void *, ucp_tag_send_nbx, (FROM, ucp_tag_t tag, PARAM), ep, buffer, count, tag, param)
WATCH(TAGGED, void *, ucp_tag_send_nb, (FROM, ucp_datatype_t type, ucp_tag_t tag, CALLBACK),
      ep, buffer, count, type, tag, callback)
WATCH(ACTIVE, void *, ucp_am_send_nbx,
      (ucp_ep_h ep, unsigned id, const void *head, size_t length, const void *buffer, size_t count, PARAM),
      ep, id, head, length, buffer, count, param)
WATCH(ACTIVE, void *, ucp_am_send_nb,
      (ucp_ep_h ep, uint16_t id, const void *buffer, size_t count, ucp_datatype_t type, CALLBACK, unsigned flags),
      ep, id, buffer, count, type, callback, flags)
WATCH(COPIES, void *, ucp_put_nbx, (FROM, REMOTE, PARAM), ep, buffer, count, address, key, param)
WATCH(COPIES, void *, ucp_get_nbx, (INTO, REMOTE, PARAM), ep, buffer, count, address, key, param)
WATCH(COPIES, ucs_status_t, ucp_put_nbi, (FROM, REMOTE), ep, buffer, count, address, key)
WATCH(COPIES, ucs_status_t, ucp_get_nbi, (INTO, REMOTE), ep, buffer, count, address, key)
WATCH(ATOMICS, void *, ucp_atomic_op_nbx,
      (ucp_ep_h ep, ucp_atomic_op_t op, const void *buffer, size_t count, REMOTE, PARAM),
      ep, op, buffer, count, address, key, param)
WATCH(ATOMICS, void *, ucp_atomic_fetch_nb,
      (ucp_ep_h ep, ucp_atomic_fetch_op_t op, uint64_t value, void *old, size_t width, REMOTE, CALLBACK),
      ep, op, value, old, width, address, key, callback)

/* The clients spin, so with more ranks than cores each step would take a time slice. */
FIND_NEXT(ucp_worker_progress)
unsigned ucp_worker_progress(ucp_worker_h worker) {
    static _Thread_local unsigned idle;
    unsigned events = next_ucp_worker_progress(worker);
    if (!events && ++idle % 8 == 0) sched_yield();
    return events;
}
