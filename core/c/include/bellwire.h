/*
 * Bellwire for firmware written in C. Generated from core/c/src by core/c/header.
 *
 * Storage.  bw_X_bytes says how much an object needs, and bw_X_init builds it in storage of the
 *     caller's, at any alignment. The storage stays in place and untouched until bw_X_destroy has
 *     returned BW_OK. A worker or a cache grows into whatever storage it was given beyond that.
 * Handles.  One that is null, destroyed or of another kind is refused with BW_ERR_HANDLE. Any
 *     other pointer is null or valid for the call, and a null one that is needed is BW_ERR_NULL.
 * Structures.  One that begins with `size` may gain members. Zero it, which selects every default,
 *     and set `size` to its sizeof, also when the library is to fill it in. The library keeps no
 *     pointer to it.
 * Threads.  One call at a time uses an object, and a queue counts as part of its completion queue.
 *     A callback must not call the object that called it. bw_pool_put, bw_cache_invalidate and
 *     bw_worker_invalidate are free of both rules.
 * Linking.  The program supplies bw_panic. The library needs no C library and no start-up code.
 */

#ifndef BELLWIRE_H
#define BELLWIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/**
 * Rises when a release adds to this header. No release changes or removes what is here.
 */
#define BW_API_VERSION 1

/**
 * The back end that joins a worker to itself.
 */
#define BW_BACKEND_LOOPBACK 1

/**
 * The back end for a ConnectX NIC: a worker's transport, and the queues alone.
 */
#define BW_BACKEND_MLX5 2

/**
 * The element is finished and leaves its queue. Uses one of the quota.
 */
#define BW_VERDICT_DONE 1

/**
 * It made progress and stays first in its queue. Uses one of the quota.
 */
#define BW_VERDICT_MORE 2

/**
 * It stays first in its queue, which goes to the back of the rotation.
 */
#define BW_VERDICT_RESCHEDULE 3

/**
 * It stays first in its queue, which sleeps until bw_arbiter_schedule.
 */
#define BW_VERDICT_DESCHEDULE 4

/**
 * Receives and replies may land in the memory. The four rights have the values of verbs.
 */
#define BW_ACCESS_LOCAL_WRITE 1

/**
 * Peers may write.
 */
#define BW_ACCESS_REMOTE_WRITE 2

/**
 * Peers may read.
 */
#define BW_ACCESS_REMOTE_READ 4

/**
 * Peers may run atomics.
 */
#define BW_ACCESS_REMOTE_ATOMIC 8

/**
 * Gives each lease a registration of its own, with no more memory or rights than it asked for.
 */
#define BW_CACHE_NO_REUSE 1

/**
 * The longest header of an active message.
 */
#define BW_MAX_HEADER_BYTES 1024

/**
 * The send does not end before a receive has matched the message.
 */
#define BW_SEND_SYNC 1

/**
 * The most entries in a gather or scatter list.
 */
#define BW_MAX_SGES 16

/**
 * Send queues have no doorbell record.
 */
#define BW_BOARD_NO_SEND_RECORD 1

/**
 * The length of a queue's descriptor, in version 1 of its format.
 */
#define BW_DESCRIPTOR_BYTES 64

/**
 * The Q_Key of the queue pair that carries handshakes.
 */
#define BW_MLX5_QKEY 187767582

/**
 * Links are DC, and `dc_target` is set.
 */
#define BW_MLX5_DC 1

/**
 * Links do not check now and then that the peer's NIC answers.
 */
#define BW_MLX5_NO_KEEPALIVE 2

/**
 * The completion belongs to a send queue.
 */
#define BW_CQE_SEND 1

/**
 * It belongs to a receive queue. A malformed one has neither flag.
 */
#define BW_CQE_RECEIVE 2

/**
 * `immediate` is set.
 */
#define BW_CQE_IMMEDIATE 4

/**
 * A peer's write used up the receive, and left its buffer alone.
 */
#define BW_CQE_WRITE 8

/**
 * The payload is in `scattered`, and not in the buffer.
 */
#define BW_CQE_SCATTERED 16

/**
 * The first 40 bytes of a UD buffer hold a global route header.
 */
#define BW_CQE_ROUTE_HEADER 32

/**
 * The syndrome of a request that was flushed because its queue pair had failed already.
 */
#define BW_SYNDROME_FLUSHED 5

/**
 * The syndrome of a completion that makes no sense. It is the driver's own.
 */
#define BW_SYNDROME_MALFORMED 256

/**
 * Only errors and solicited receives raise the event.
 */
#define BW_ARM_SOLICITED 1

/**
 * Does nothing. Signalled, it tells when everything before it is complete.
 */
#define BW_OP_NOP 0

/**
 * Sends the inline bytes, then the list, into the peer's next receive.
 */
#define BW_OP_SEND 1

/**
 * Writes them to the peer's memory.
 */
#define BW_OP_WRITE 2

/**
 * Fills the list from the peer's memory.
 */
#define BW_OP_READ 3

/**
 * Stores `value` in a 64-bit word if that equals `compare`. The list is one entry, for the old value.
 */
#define BW_OP_COMPARE_SWAP 4

/**
 * Adds `value` to a 64-bit word, likewise.
 */
#define BW_OP_FETCH_ADD 5

/**
 * A compare-swap of only the bits in each mask. The word is as wide as the entry: 4 or 8 bytes.
 */
#define BW_OP_MASKED_COMPARE_SWAP 6

/**
 * A fetch-add of that width that drops the carry out of each bit in `value_mask`.
 */
#define BW_OP_MASKED_FETCH_ADD 7

/**
 * Asks for a completion. The queue also asks for some itself, since only they free room.
 */
#define BW_WORK_SIGNALLED 1

/**
 * Wakes a receiver that is armed with BW_ARM_SOLICITED.
 */
#define BW_WORK_SOLICITED 2

/**
 * Waits for the replies to earlier reads and atomics.
 */
#define BW_WORK_FENCE 4

/**
 * A send or a write carries `immediate`.
 */
#define BW_WORK_IMMEDIATE 8

/**
 * Leaves the doorbell to a later post, or to bw_sq_ring or bw_rq_ring.
 */
#define BW_WORK_MORE 16

/**
 * No deadline.
 */
#define BW_NEVER 18446744073709551615ull

/**
 * What a call answers. Errors are negative, and later versions may add more.
 */
enum bw_status
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    /**
     * Done.
     */
    BW_OK = 0,
    /**
     * Under way. Poll, and ask again.
     */
    BW_PENDING = 1,
    /**
     * There is nothing to report.
     */
    BW_EMPTY = 2,
    /**
     * A pointer or a callback that is needed is null.
     */
    BW_ERR_NULL = -1,
    /**
     * The handle is null, destroyed or of another kind.
     */
    BW_ERR_HANDLE = -2,
    /**
     * The endpoint, request, message, element or lease is used up, or another object's.
     */
    BW_ERR_STALE = -3,
    /**
     * A structure's `size` is not one that it has ever had.
     */
    BW_ERR_SIZE = -4,
    /**
     * An argument or an option is out of range.
     */
    BW_ERR_INVALID = -5,
    /**
     * The back end was built out, or the flag, value or member is newer than the library.
     */
    BW_ERR_UNSUPPORTED = -6,
    /**
     * The storage is smaller than the size query said.
     */
    BW_ERR_STORAGE = -7,
    /**
     * The object has used up its storage.
     */
    BW_ERR_NO_MEMORY = -8,
    /**
     * Something still depends on the object, or the element is queued already.
     */
    BW_ERR_IN_USE = -9,
    /**
     * A queue, pool, cache or device is at its limit. Try again once something is back.
     */
    BW_ERR_FULL = -10,
    /**
     * The header, inline data, list or range can never fit.
     */
    BW_ERR_TOO_LARGE = -11,
    /**
     * The buffer holds only the start of the message.
     */
    BW_ERR_TRUNCATED = -12,
    /**
     * The request was cancelled, and the peer has seen nothing of it.
     */
    BW_ERR_CANCELLED = -13,
    /**
     * Part of the sender's or the receiver's buffer could not be accessed.
     */
    BW_ERR_BUFFER = -14,
    /**
     * This worker closed the endpoint.
     */
    BW_ERR_CLOSED = -15,
    /**
     * The peer closed the endpoint.
     */
    BW_ERR_PEER_CLOSED = -16,
    /**
     * The peer died, or the way to it failed.
     */
    BW_ERR_PEER_LOST = -17,
    /**
     * The connection was never made.
     */
    BW_ERR_REFUSED = -18,
    /**
     * The peer sent something that no Bellwire would.
     */
    BW_ERR_PROTOCOL = -19,
    /**
     * No key covers the range with those rights, and none could be made.
     */
    BW_ERR_NOT_REGISTERED = -20,
    /**
     * The range overlaps a preloaded key.
     */
    BW_ERR_OVERLAP = -21,
    /**
     * The descriptor or the peer is of another version.
     */
    BW_ERR_VERSION = -22,
    /**
     * The descriptor is malformed, out of range or for another kind of queue.
     */
    BW_ERR_DESCRIPTOR = -23,
    /**
     * The queue reports to another completion queue.
     */
    BW_ERR_WRONG_CQ = -24,
    /**
     * The completion queue has no room for all that the queue can owe.
     */
    BW_ERR_CQ_TOO_SMALL = -25,
    /**
     * The queue's kind or capabilities do not allow the operation.
     */
    BW_ERR_NOT_GRANTED = -26,
    /**
     * The address is malformed, missing or of the wrong kind.
     */
    BW_ERR_ADDRESS = -27,
    /**
     * The NIC has failed a request. A queue needs a reset, and an endpoint connecting again.
     */
    BW_ERR_QUEUE_FAILED = -28,
    /**
     * The completion names nothing that this queue has outstanding.
     */
    BW_ERR_STRAY = -29,
    /**
     * The sender took the message back part way. The buffer may be partly written.
     */
    BW_ERR_WITHDRAWN = -30,
    /**
     * A failure for which this version of the header has no name.
     */
    BW_ERR_OTHER = -31,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum bw_status bw_status;
#else
typedef int32_t bw_status;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

/**
 * Queues of waiting work: in order within a queue, round-robin between queues. Queues and elements
 * are indices that the caller chooses.
 */
typedef struct bw_arbiter bw_arbiter;

/**
 * Keeps memory registrations for reuse. It deals in addresses, and never touches that memory.
 */
typedef struct bw_cache bw_cache;

/**
 * An mlx5 completion queue, to which any number of send and receive queues report.
 */
typedef struct bw_cq bw_cq;

/**
 * Equal, aligned buffers that one thread takes and any thread or interrupt returns.
 */
typedef struct bw_pool bw_pool;

/**
 * An mlx5 receive queue: a queue pair's own or a shared one, as its descriptor says.
 */
typedef struct bw_rq bw_rq;

/**
 * The send queue of an mlx5 RC or UD queue pair, or of a DC initiator.
 */
typedef struct bw_sq bw_sq;

/**
 * One thread's messaging engine. It moves only when it is polled, and calls none of your code but
 * its clock and its back end's callbacks.
 */
typedef struct bw_worker bw_worker;

/**
 * The size of an arbiter.
 */
typedef struct bw_arbiter_options {
    /**
     * The sizeof this structure.
     */
    size_t size;
    /**
     * Queues are numbered below this, which is from 1 to 2^31.
     */
    size_t queues;
    /**
     * Elements are numbered below this, which is from 1 to 2^31.
     */
    size_t elements;
    /**
     * How many times a queue is served in one turn. The default is 1.
     */
    size_t quota;
} bw_arbiter_options;

/**
 * The keys of one registration.
 */
typedef struct bw_key {
    /**
     * For this side's requests.
     */
    uint32_t lkey;
    /**
     * For peers' requests.
     */
    uint32_t rkey;
} bw_key;

/**
 * Registers whole pages with those BW_ACCESS rights, and returns BW_OK. After BW_ERR_FULL the library
 * gives up an idle registration and asks again.
 */
typedef int32_t (*bw_register_fn)(void *context,
                                  size_t start,
                                  size_t len,
                                  uint32_t access,
                                  struct bw_key *key);

/**
 * Undoes a registration.
 */
typedef void (*bw_deregister_fn)(void *context, size_t start, size_t len, struct bw_key key);

/**
 * A cache's device and limits.
 */
typedef struct bw_cache_options {
    /**
     * The sizeof this structure.
     */
    size_t size;
    /**
     * Passed to both callbacks.
     */
    void *context;
    /**
     * Without it, only preloaded keys are found.
     */
    bw_register_fn register_memory;
    /**
     * Needed if register_memory is given.
     */
    bw_deregister_fn deregister_memory;
    /**
     * The most registrations at once. The default is no limit.
     */
    size_t max_regions;
    /**
     * The most registered bytes at once. The default is no limit.
     */
    size_t max_bytes;
    /**
     * A power of two. The default is 4096.
     */
    uint32_t page_bytes;
    /**
     * BW_CACHE flags.
     */
    uint32_t flags;
} bw_cache_options;

/**
 * Keeps a key registered. It may be moved, but only one copy may be released.
 */
typedef struct bw_lease {
    /**
     * The keys of a registration that covers the request.
     */
    struct bw_key key;
    /**
     * The library's.
     */
    size_t owner;
    /**
     * The library's.
     */
    uint64_t opaque[3];
} bw_lease;

/**
 * What a cache holds and has done.
 */
typedef struct bw_cache_counters {
    /**
     * The sizeof this structure.
     */
    size_t size;
    /**
     * Registrations held now, apart from preloaded ones.
     */
    uint64_t regions;
    /**
     * Their bytes.
     */
    uint64_t bytes;
    /**
     * Requests served by a region that was there.
     */
    uint64_t hits;
    /**
     * Valid requests that were not.
     */
    uint64_t misses;
    /**
     * Idle regions given up to make room.
     */
    uint64_t evictions;
    /**
     * Regions dropped because their memory changed.
     */
    uint64_t invalidations;
} bw_cache_counters;

/**
 * A worker's connection to one peer. It means nothing to any other worker.
 */
typedef uint64_t bw_endpoint;

/**
 * An operation that has been accepted. Its buffer is the library's until its completion is taken.
 */
typedef uint64_t bw_request;

/**
 * What is known about a message apart from its bytes.
 */
typedef struct bw_envelope {
    /**
     * The sizeof this structure.
     */
    size_t size;
    /**
     * The endpoint that it came from or went to.
     */
    bw_endpoint peer;
    /**
     * Its tag, or the id of an active message.
     */
    uint64_t tag;
    /**
     * Its whole length, even if less was received.
     */
    size_t len;
    /**
     * The length of an active message's header. Only bw_active_next sets it.
     */
    size_t header_len;
    /**
     * How its request ended.
     */
    int32_t status;
    /**
     * Unused.
     */
    uint32_t reserved;
} bw_envelope;

/**
 * A message that has been set aside, until it is received or discarded.
 */
typedef uint64_t bw_message;

/**
 * How a CPU reaches its NIC. The defaults describe coherent memory and a mapped UAR.
 */
typedef struct bw_board {
    /**
     * The sizeof this structure.
     */
    size_t size;
    /**
     * Passed to each callback.
     */
    void *context;
    /**
     * Rings a doorbell in place of a store of the eight bytes at `word` to `address`.
     */
    void (*ring)(void *context, uint64_t address, const uint8_t *word);
    /**
     * Makes what this CPU has stored in a range visible to the NIC.
     */
    void (*write_back)(void *context, void *start, size_t len);
    /**
     * Makes later loads from a range see what the NIC has stored. Bytes outside it keep their values.
     */
    void (*invalidate)(void *context, void *start, size_t len);
    /**
     * BW_BOARD flags.
     */
    uint32_t flags;
    /**
     * Zero.
     */
    uint32_t reserved;
} bw_board;

/**
 * A queue that the loader has made. Its ring, record and doorbell must be as the descriptor says,
 * and idle.
 */
typedef struct bw_queue_options {
    /**
     * The sizeof this structure.
     */
    size_t size;
    /**
     * The descriptor, in the format of docs/mlx5.md.
     */
    const void *descriptor;
    /**
     * Its length.
     */
    size_t descriptor_bytes;
    /**
     * The board, which is copied. Null selects its defaults.
     */
    const struct bw_board *board;
} bw_queue_options;

/**
 * One completion. If it failed, only the members up to `vendor_code` mean anything.
 */
typedef struct bw_cqe {
    /**
     * The sizeof this structure.
     */
    size_t size;
    /**
     * BW_OK or BW_ERR_QUEUE_FAILED.
     */
    int32_t status;
    /**
     * BW_CQE flags.
     */
    uint32_t flags;
    /**
     * The queue pair or DC target that it belongs to.
     */
    uint32_t qpn;
    /**
     * The 24 bits that the control plane gave the queue pair.
     */
    uint32_t user_index;
    /**
     * Why it failed: the NIC's error syndrome, or BW_SYNDROME_MALFORMED.
     */
    uint32_t syndrome;
    /**
     * A detail of the failure for the NIC's maker.
     */
    uint32_t vendor_code;
    /**
     * How many bytes a receive, read or atomic brought, as the NIC claims.
     */
    uint32_t len;
    /**
     * What the sender gave as its immediate.
     */
    uint32_t immediate;
    /**
     * The sender's queue pair, on UD.
     */
    uint32_t source_qpn;
    /**
     * The sender's LID, on InfiniBand.
     */
    uint32_t source_lid;
    /**
     * A payload of `len` bytes that came in the completion.
     */
    uint8_t scattered[64];
} bw_cqe;

/**
 * One entry of a gather or scatter list. The memory is the NIC's until the request has completed.
 */
typedef struct bw_sge {
    /**
     * The first byte, as the NIC knows it.
     */
    uint64_t address;
    /**
     * Below 2^31.
     */
    uint32_t len;
    /**
     * The local key.
     */
    uint32_t lkey;
} bw_sge;

/**
 * Where a UD or DC request goes.
 */
typedef struct bw_destination {
    /**
     * The address vector that the vendor's driver made for the remote port (mlx5dv_ah).
     */
    uint8_t path[48];
    /**
     * The Q_Key or the DC key.
     */
    uint64_t key;
    /**
     * The number of the queue pair or the DC target.
     */
    uint64_t number;
} bw_destination;

/**
 * One request for a send queue. Members that its operation does not use are ignored.
 */
typedef struct bw_work {
    /**
     * The sizeof this structure.
     */
    size_t size;
    /**
     * A BW_OP.
     */
    uint32_t operation;
    /**
     * BW_WORK flags.
     */
    uint32_t flags;
    /**
     * Bytes that are copied into the WQE.
     */
    const void *inline_data;
    /**
     * How many.
     */
    size_t inline_bytes;
    /**
     * Memory that the NIC reads or writes.
     */
    const struct bw_sge *list;
    /**
     * How many entries, up to BW_MAX_SGES.
     */
    size_t list_len;
    /**
     * Needed on UD and DC, and null on RC.
     */
    const struct bw_destination *destination;
    /**
     * The peer's memory.
     */
    uint64_t remote_address;
    /**
     * Its key.
     */
    uint32_t rkey;
    /**
     * For the peer's completion.
     */
    uint32_t immediate;
    /**
     * What an atomic stores or adds.
     */
    uint64_t value;
    /**
     * For masked atomics.
     */
    uint64_t value_mask;
    /**
     * What a compare-swap expects.
     */
    uint64_t compare;
    /**
     * For a masked compare-swap.
     */
    uint64_t compare_mask;
} bw_work;

/**
 * What a pool hands out.
 */
typedef struct bw_pool_options {
    /**
     * The sizeof this structure.
     */
    size_t size;
    /**
     * How many elements there are, at least 1.
     */
    size_t elements;
    /**
     * The size of each, at least 1. The pool keeps two words of its own in front of it.
     */
    size_t element_bytes;
    /**
     * Their alignment, a power of two. The default is 64.
     */
    size_t align;
} bw_pool_options;

/**
 * Where a port is on its fabric. What does not apply is zero.
 */
typedef struct bw_location {
    /**
     * Its local identifier, on InfiniBand.
     */
    uint16_t lid;
    /**
     * Its Ethernet address, on RoCE.
     */
    uint8_t mac[6];
    /**
     * Its global identifier.
     */
    uint8_t gid[16];
    /**
     * The most bytes in one of its packets, if it says. Both ends of an RC link must use the same.
     */
    uint16_t mtu_bytes;
    /**
     * Zero.
     */
    uint8_t reserved[6];
} bw_location;

/**
 * Memory that the loader has registered, and that the NIC knows by the CPU's addresses.
 */
typedef struct bw_region {
    /**
     * The first byte.
     */
    void *start;
    /**
     * The size.
     */
    size_t len;
    /**
     * Its keys.
     */
    struct bw_key key;
} bw_region;

/**
 * The other end of an RC queue pair.
 */
typedef struct bw_peer_queue {
    /**
     * Its port.
     */
    struct bw_location location;
    /**
     * Its number there.
     */
    uint32_t qpn;
    /**
     * The first sequence number of our packets.
     */
    uint32_t send_psn;
    /**
     * The first of the peer's.
     */
    uint32_t receive_psn;
} bw_peer_queue;

/**
 * What the loader hands a worker: a port, and functions that set links up and end them. Queues and
 * keys last until the worker is destroyed. docs/firmware.md says what each must be like.
 */
typedef struct bw_mlx5_options {
    /**
     * The sizeof this structure.
     */
    size_t size;
    /**
     * The board, which is copied. Null selects its defaults.
     */
    const struct bw_board *board;
    /**
     * Where peers find the port.
     */
    struct bw_location location;
    /**
     * A random number, which a peer must know in order to connect. It is the DC key too.
     */
    uint64_t secret;
    /**
     * The descriptor of a completion queue with room for every other queue.
     */
    const void *completions;
    /**
     * That of the shared receive queue through which every queue pair receives.
     */
    const void *receives;
    /**
     * That of the send queue of a UD queue pair with BW_MLX5_QKEY, in its reset state.
     */
    const void *datagrams;
    /**
     * The length of each of those, and of what create_queue writes.
     */
    size_t descriptor_bytes;
    /**
     * One frame buffer for each entry of `receives`, and at least one more. The NIC may write it.
     */
    struct bw_region buffers;
    /**
     * Memory for long messages, which the NIC may write and peers may read. A message that lies
     * elsewhere is registered, or failing that is copied through frames.
     */
    const struct bw_region *preloaded;
    /**
     * How many such regions there are.
     */
    size_t preloaded_len;
    /**
     * BW_MLX5 flags.
     */
    uint32_t flags;
    /**
     * The number of a working DC target.
     */
    uint32_t dc_target;
    /**
     * The size of a frame buffer: a multiple of 64 from 1,152 to 1 MiB. The default is 8,256.
     */
    uint32_t buffer_bytes;
    /**
     * How many frames a peer may send ahead of our polling, at least 2. The default is 64.
     */
    uint16_t window;
    /**
     * How many DC initiators to make. The default is 8.
     */
    uint16_t initiators;
    /**
     * How long a handshake may take. The default is a minute.
     */
    uint32_t timeout_ms;
    /**
     * How often a link checks its peer. The default is five seconds.
     */
    uint32_t keepalive_ms;
    /**
     * Passed to each function below. Those that answer return BW_OK or any error.
     */
    void *context;
    /**
     * Makes an RC queue pair or a DC initiator in its reset state, and describes its send queue.
     * BW_ERR_FULL says that there are no more.
     */
    int32_t (*create_queue)(void *context, void *descriptor);
    /**
     * Stores the 48-byte address vector for another port, as the vendor's driver makes it.
     */
    int32_t (*find_path)(void *context, const struct bw_location *to, uint8_t *path);
    /**
     * Takes a queue pair from reset to ready. `peer` is null unless it is RC.
     */
    int32_t (*connect_queue)(void *context, uint32_t qpn, const struct bw_peer_queue *peer);
    /**
     * Stops a queue pair, waits until every receive that it has begun has its completion, and
     * returns it to reset.
     */
    void (*reset_queue)(void *context, uint32_t qpn);
    /**
     * How many events the completion queue has raised since the last call. A worker that never
     * sleeps needs none.
     */
    uint32_t (*take_events)(void *context);
    /**
     * A worker that is being destroyed has frames on their way. Waits a moment and returns true, or
     * returns false to give them up, as happens without this function.
     */
    bool (*linger)(void *context);
    /**
     * Optional. Report memory that changes afterwards to bw_worker_invalidate.
     */
    bw_register_fn register_memory;
    /**
     * Needed if register_memory is given.
     */
    bw_deregister_fn deregister_memory;
} bw_mlx5_options;

/**
 * A worker's back end, clock and limits. A limit outside its range counts as the nearest inside.
 */
typedef struct bw_worker_options {
    /**
     * The sizeof this structure.
     */
    size_t size;
    /**
     * A BW_BACKEND.
     */
    uint32_t backend;
    /**
     * How many messages one peer may leave unreceived: from 256, which is the default, to 2^24.
     */
    uint32_t credit_messages;
    /**
     * How many bytes they may take: from 128 KiB, which is the default, to 1 GiB.
     */
    size_t credit_bytes;
    /**
     * While the worker is waiting for a message, peers may pass their credit until unreceived
     * messages take this much in all. The default is half the storage.
     */
    size_t unexpected_limit;
    /**
     * A longer tagged message stays at the sender until its receive is posted. The default is
     * 16 KiB, and the most is 64 KiB.
     */
    size_t rendezvous_threshold;
    /**
     * Passed to the clock.
     */
    void *context;
    /**
     * Nanoseconds since any fixed moment. It never goes back.
     */
    uint64_t (*now_ns)(void *context);
    /**
     * Needed by BW_BACKEND_MLX5.
     */
    const struct bw_mlx5_options *mlx5;
} bw_worker_options;

/**
 * An endpoint that has ended without our closing it.
 */
typedef struct bw_failure {
    /**
     * The sizeof this structure.
     */
    size_t size;
    /**
     * The endpoint, or BW_NO_ENDPOINT if none has.
     */
    bw_endpoint endpoint;
    /**
     * Why.
     */
    int32_t status;
    /**
     * Unused.
     */
    uint32_t reserved;
} bw_failure;

/**
 * No endpoint. A receive or a probe takes it to mean any.
 */
#define BW_NO_ENDPOINT 18446744073709551615ull

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The BW_API_VERSION of the library.
 */
uint32_t bw_api_version(void);

/**
 * Whether the library was built with a back end. If not, its calls answer BW_ERR_UNSUPPORTED.
 */
bool bw_has_backend(uint32_t backend);

/**
 * The program supplies this. The library calls it if it finds a bug in itself, with the place
 * in its source; `file` has no terminator. It must not return.
 */
extern void bw_panic(const char *file, size_t file_len, uint32_t line);

/**
 * The storage that an arbiter needs.
 */
bw_status bw_arbiter_bytes(const struct bw_arbiter_options *options, size_t *bytes);

/**
 * Makes an arbiter.
 */
bw_status bw_arbiter_init(void *storage,
                          size_t storage_bytes,
                          const struct bw_arbiter_options *options,
                          struct bw_arbiter **arbiter);

/**
 * Ends an arbiter, whatever it holds.
 */
bw_status bw_arbiter_destroy(struct bw_arbiter *arbiter);

/**
 * Appends an element to a queue, or answers BW_ERR_IN_USE if it is in one already.
 */
bw_status bw_arbiter_push(struct bw_arbiter *arbiter, uint32_t queue, uint32_t element);

/**
 * Shows whose turn it is, or answers BW_EMPTY. `queue` may be null.
 */
bw_status bw_arbiter_peek(const struct bw_arbiter *arbiter, uint32_t *queue, uint32_t *element);

/**
 * Applies a BW_VERDICT to what bw_arbiter_peek shows now, or answers BW_EMPTY.
 */
bw_status bw_arbiter_settle(struct bw_arbiter *arbiter, uint32_t verdict);

/**
 * Keeps a queue out of the rotation, even if it is pushed to, until bw_arbiter_schedule.
 */
bw_status bw_arbiter_deschedule(struct bw_arbiter *arbiter, uint32_t queue);

/**
 * Lets a descheduled queue back in, at the end of the rotation. Any other keeps its place.
 */
bw_status bw_arbiter_schedule(struct bw_arbiter *arbiter, uint32_t queue);

/**
 * Takes an element out of its queue, or answers BW_EMPTY if it is in none.
 */
bw_status bw_arbiter_remove(struct bw_arbiter *arbiter, uint32_t element);

/**
 * Takes the first element out of a queue, whoever's turn it is, or answers BW_EMPTY.
 */
bw_status bw_arbiter_pop(struct bw_arbiter *arbiter, uint32_t queue, uint32_t *element);

/**
 * The storage that an empty cache needs. Its tables grow into the rest, and it evicts when that
 * runs out.
 */
bw_status bw_cache_bytes(const struct bw_cache_options *options, size_t *bytes);

/**
 * Makes a cache.
 */
bw_status bw_cache_init(void *storage,
                        size_t storage_bytes,
                        const struct bw_cache_options *options,
                        struct bw_cache **cache);

/**
 * Ends a cache, and deregisters all that it registered, leased or not.
 */
bw_status bw_cache_destroy(struct bw_cache *cache);

/**
 * Adds a key that the loader registered. It is never merged, evicted, invalidated or deregistered.
 */
bw_status bw_cache_preload(struct bw_cache *cache,
                           size_t start,
                           size_t len,
                           uint32_t access,
                           struct bw_key key);

/**
 * Leases a registration that covers a range with at least those BW_ACCESS rights.
 */
bw_status bw_cache_acquire(struct bw_cache *cache,
                           size_t start,
                           size_t len,
                           uint32_t access,
                           struct bw_lease *lease);

/**
 * Ends a lease. BW_ERR_STALE says that it has ended already, or is another cache's.
 */
bw_status bw_cache_release(struct bw_cache *cache, struct bw_lease *lease);

/**
 * Reports that a range is no longer the pages that it was. Any thread or interrupt handler may
 * call this, even one that has interrupted the cache.
 */
bw_status bw_cache_invalidate(struct bw_cache *cache, size_t start, size_t len);

/**
 * Deregisters what has been invalidated and is not leased. bw_cache_acquire does this too.
 */
bw_status bw_cache_poll(struct bw_cache *cache);

/**
 * Fills in a cache's counters.
 */
bw_status bw_cache_query(const struct bw_cache *cache, struct bw_cache_counters *counters);

/**
 * Sends a tagged message. BW_OK says that the send has ended already, and BW_PENDING that there is a
 * request. Messages to one peer are matched in order. `flags` are BW_SEND flags.
 */
bw_status bw_tag_send(struct bw_worker *worker,
                      bw_endpoint to,
                      uint64_t tag,
                      const void *data,
                      size_t len,
                      uint32_t flags,
                      bw_request *request);

/**
 * Starts to receive the oldest message whose tag agrees with `tag` in every bit of `mask`, and
 * answers BW_PENDING. `from` may be BW_NO_ENDPOINT.
 */
bw_status bw_tag_recv(struct bw_worker *worker,
                      bw_endpoint from,
                      uint64_t tag,
                      uint64_t mask,
                      void *buffer,
                      size_t capacity,
                      bw_request *request);

/**
 * Describes the waiting message that such a receive would get, or answers BW_EMPTY. Unless `message`
 * is null, it is also set aside for bw_message_recv or bw_message_discard.
 */
bw_status bw_tag_probe(struct bw_worker *worker,
                       bw_endpoint from,
                       uint64_t tag,
                       uint64_t mask,
                       struct bw_envelope *envelope,
                       bw_message *message);

/**
 * Sends an active message, and answers as bw_tag_send does. The header is copied.
 */
bw_status bw_active_send(struct bw_worker *worker,
                         bw_endpoint to,
                         uint16_t id,
                         const void *header,
                         size_t header_len,
                         const void *data,
                         size_t len,
                         bw_request *request);

/**
 * Takes the oldest active message, or answers BW_EMPTY. It copies as much of the header as fits, and
 * sets the payload aside for bw_message_recv or bw_message_discard.
 */
bw_status bw_active_next(struct bw_worker *worker,
                         void *header,
                         size_t header_capacity,
                         struct bw_envelope *envelope,
                         bw_message *message);

/**
 * Starts to receive a message that has been set aside, and answers BW_PENDING.
 */
bw_status bw_message_recv(struct bw_worker *worker,
                          bw_message message,
                          void *buffer,
                          size_t capacity,
                          bw_request *request);

/**
 * Drops a message that has been set aside. Its sender succeeds.
 */
bw_status bw_message_discard(struct bw_worker *worker, bw_message message);

/**
 * Takes a request's completion, or answers BW_PENDING. BW_OK says only that it has ended: how is in
 * the envelope's status. It does not poll.
 */
bw_status bw_request_take(struct bw_worker *worker,
                          bw_request request,
                          struct bw_envelope *envelope);

/**
 * Takes the oldest completion of any request, or answers BW_EMPTY. It does not poll.
 */
bw_status bw_request_next(struct bw_worker *worker,
                          bw_request *request,
                          struct bw_envelope *envelope);

/**
 * Ends a request with BW_ERR_CANCELLED if no peer knows of it yet, or else answers BW_PENDING. Its
 * completion must be taken either way.
 */
bw_status bw_request_cancel(struct bw_worker *worker, bw_request request);

/**
 * The storage that a completion queue needs, apart from its ring.
 */
bw_status bw_cq_bytes(const struct bw_queue_options *options, size_t *bytes);

/**
 * Takes over an empty completion queue.
 */
bw_status bw_cq_init(void *storage,
                     size_t storage_bytes,
                     const struct bw_queue_options *options,
                     struct bw_cq **cq);

/**
 * Lets go of a completion queue, or answers BW_ERR_IN_USE while a queue reports to it.
 */
bw_status bw_cq_destroy(struct bw_cq *cq);

/**
 * Takes the next completion, or answers BW_EMPTY. Whatever its status, call bw_sq_complete or
 * bw_rq_complete on the queue that it belongs to, before any other use of the completion queue.
 */
bw_status bw_cq_poll(struct bw_cq *cq, struct bw_cqe *cqe);

/**
 * Asks for one event, at the first completion that has not been polled, even if that is here
 * already. `flags` are BW_ARM flags.
 */
bw_status bw_cq_arm(struct bw_cq *cq, uint32_t flags);

/**
 * Counts an event that the queue has raised. Until then the NIC ignores bw_cq_arm.
 */
bw_status bw_cq_acknowledge_event(struct bw_cq *cq);

/**
 * The storage that a receive queue needs, apart from its ring.
 */
bw_status bw_rq_bytes(const struct bw_queue_options *options, size_t *bytes);

/**
 * Takes over a receive queue, and reserves an entry of `cq` for each receive that it can hold.
 */
bw_status bw_rq_init(void *storage,
                     size_t storage_bytes,
                     const struct bw_queue_options *options,
                     struct bw_cq *cq,
                     struct bw_rq **rq);

/**
 * Lets go of a receive queue whose queue pairs have been reset or destroyed. Purge a shared one of
 * each of them first.
 */
bw_status bw_rq_destroy(struct bw_rq *rq);

/**
 * Posts a receive. `flags` is 0 or BW_WORK_MORE. Its slot, which may be null, can index a table.
 */
bw_status bw_rq_post(struct bw_rq *rq,
                     const struct bw_sge *list,
                     size_t list_len,
                     uint32_t flags,
                     uint16_t *slot);

/**
 * Announces all that was posted with BW_WORK_MORE.
 */
bw_status bw_rq_ring(struct bw_rq *rq);

/**
 * Ends the receive that bw_cq_poll has just reported, and gives its slot. BW_EMPTY says that no
 * completion is waiting for its queue.
 */
bw_status bw_rq_complete(struct bw_rq *rq, uint16_t *slot);

/**
 * As bw_sq_reset, for a queue pair's own receive queue. Every buffer is the caller's again.
 */
bw_status bw_rq_reset(struct bw_rq *rq);

/**
 * Purges the receives that a shared queue has completed for a queue pair that has been reset or
 * destroyed, and tells `freed`, which may be null, the slot of each.
 */
bw_status bw_rq_purge(struct bw_rq *rq,
                      uint32_t qpn,
                      void (*freed)(void *context, uint16_t slot),
                      void *context);

/**
 * The storage that a send queue needs, apart from its ring.
 */
bw_status bw_sq_bytes(const struct bw_queue_options *options, size_t *bytes);

/**
 * Takes over a send queue, and reserves an entry of `cq` for each of its blocks.
 */
bw_status bw_sq_init(void *storage,
                     size_t storage_bytes,
                     const struct bw_queue_options *options,
                     struct bw_cq *cq,
                     struct bw_sq **sq);

/**
 * Lets go of a send queue whose queue pair has been reset or destroyed, and purges its completions.
 */
bw_status bw_sq_destroy(struct bw_sq *sq);

/**
 * Posts a request. Its ticket, which may be null, is its first block's counter, modulo 65,536.
 */
bw_status bw_sq_post(struct bw_sq *sq, const struct bw_work *work, uint16_t *ticket);

/**
 * Rings the doorbell once for all that was posted with BW_WORK_MORE.
 */
bw_status bw_sq_ring(struct bw_sq *sq);

/**
 * Ends the request that bw_cq_poll has just reported, and gives its ticket. Those before it have
 * succeeded. BW_EMPTY says that no completion is waiting for its queue.
 */
bw_status bw_sq_complete(struct bw_sq *sq, uint16_t *ticket);

/**
 * Starts again from counter zero. Outstanding requests end with no completion. Call it once the
 * control plane has reset the queue pair, and before it connects it again.
 */
bw_status bw_sq_reset(struct bw_sq *sq);

/**
 * How much of its storage any object has used. That never falls, so a trial run tells how much a
 * worker or a cache needs.
 */
bw_status bw_used_bytes(const void *handle, size_t *bytes);

/**
 * The storage that a pool needs.
 */
bw_status bw_pool_bytes(const struct bw_pool_options *options, size_t *bytes);

/**
 * Makes a pool. Its elements lie in the storage, so one key can cover them all.
 */
bw_status bw_pool_init(void *storage,
                       size_t storage_bytes,
                       const struct bw_pool_options *options,
                       struct bw_pool **pool);

/**
 * Ends a pool, or answers BW_ERR_IN_USE while an element is out.
 */
bw_status bw_pool_destroy(struct bw_pool *pool);

/**
 * Takes an element, or answers BW_ERR_FULL if all are out.
 */
bw_status bw_pool_get(struct bw_pool *pool, void **element);

/**
 * Returns an element, from any thread or interrupt handler, without a lock. BW_ERR_STALE says that
 * it is back already, or is not this pool's.
 */
bw_status bw_pool_put(struct bw_pool *pool, void *element);

/**
 * The name of a status as it is spelt here, or "unknown".
 */
const char *bw_status_name(int32_t status);

/**
 * Enough storage for a worker with one peer and a few requests. More of either, and messages that
 * come before their receive, take more: docs/firmware.md has a budget.
 */
bw_status bw_worker_bytes(const struct bw_worker_options *options, size_t *bytes);

/**
 * Makes a worker.
 */
bw_status bw_worker_init(void *storage,
                         size_t storage_bytes,
                         const struct bw_worker_options *options,
                         struct bw_worker **worker);

/**
 * Closes every endpoint and ends the worker. BW_PENDING says that a peer or the NIC can still touch
 * a buffer: poll, and call this again. Requests that are left end with no completion.
 */
bw_status bw_worker_destroy(struct bw_worker *worker);

/**
 * Does a bounded amount of work, or answers BW_EMPTY if there was none. Each endpoint that fails is
 * reported once in `failure`, which may be null; its requests end with the same status.
 */
bw_status bw_worker_poll(struct bw_worker *worker, struct bw_failure *failure);

/**
 * Prepares to sleep, or answers BW_PENDING if there is work to poll for. After BW_OK, make no call
 * until the NIC interrupts or the clock reaches `deadline_ns`, which may be BW_NEVER.
 */
bw_status bw_worker_arm(struct bw_worker *worker, uint64_t *deadline_ns);

/**
 * Copies out what peers connect to, and stores its length. If that exceeds `capacity`, it stores only
 * the length and answers BW_ERR_TRUNCATED.
 */
bw_status bw_worker_address(const struct bw_worker *worker,
                            void *address,
                            size_t capacity,
                            size_t *len);

/**
 * As bw_cache_invalidate, for memory that the worker may have registered.
 */
bw_status bw_worker_invalidate(struct bw_worker *worker, size_t start, size_t len);

/**
 * The endpoint that leads to an address. There is one for each peer, and sends need not wait for
 * its handshake.
 */
bw_status bw_endpoint_connect(struct bw_worker *worker,
                              const void *address,
                              size_t address_bytes,
                              bw_endpoint *endpoint);

/**
 * Ends an endpoint for both sides. What has been sent still arrives, and its other requests end with
 * BW_ERR_CLOSED. One that has failed needs no closing, but may have it.
 */
bw_status bw_endpoint_close(struct bw_worker *worker,
                            bw_endpoint endpoint);

/**
 * Answers why an endpoint has ended, or else BW_OK, with how many operations are under way with its
 * peer in `pending`, which may be null.
 */
bw_status bw_endpoint_query(const struct bw_worker *worker,
                            bw_endpoint endpoint,
                            uint32_t *pending);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BELLWIRE_H */
