/* Ping-pong and windows of messages through MPI, on two ranks: `mpi SECONDS CASE...`, where a case is
 * tag_lat/BYTES or tag_bw/BYTES, and may end in :WARM_UP_BYTES.
 * A launch is slow, so one runs many cases and times the hand-overs itself.
 * It prints "result CASE FIGURE HAND_OVER_BEFORE HAND_OVER_AFTER" for each, and "library PATH".
 *
 * With -DWITNESS it also prints "sent BYTES": how much the MPI library has handed to libucp. */
#include "pair.h"
#include "stamp.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <mpi.h>

enum { DATA, CREDIT, NOTHING, WINDOW = 64, WINDOW_BYTES = 4 << 20 };

static struct { _Alignas(128) _Atomic uint64_t value; } *lines;
static uint64_t *buffers[WINDOW];
static size_t bytes, window;

#ifdef WITNESS
static size_t sent_bytes;

/* The loader prefers a program's own definition. All the messages here are of MPI_BYTE. */
void *ucp_tag_send_nbx(void *ep, const void *buffer, size_t count, uint64_t tag, const void *param) {
    sent_bytes += count;
    return ((__typeof__(ucp_tag_send_nbx) *)dlsym(RTLD_NEXT, __func__))(ep, buffer, count, tag, param);
}
#endif

static void idle(void) { MPI_Iprobe(!rank, NOTHING, MPI_COMM_WORLD, &(int){0}, MPI_STATUS_IGNORE); }

/* The same memory on both ranks, with no help from the library that is measured. */
static void *share(size_t length) {
    int owner[2] = {getpid(), memfd_create("mpi", 0)};
    CHECK(ftruncate(owner[1], length) == 0);
    MPI_Bcast(owner, 2, MPI_INT, 0, MPI_COMM_WORLD);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", owner[0], owner[1]);
    void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void hand_over_step(void) {
    while (rank == 1 && lines[0].value != step) {}
    atomic_store_explicit(&lines[rank].value, step, memory_order_release);
    while (rank == 0 && lines[1].value != step) {}
}

/* As limit/two_line_lat/8. */
static double hand_over_ns(void) {
    phase(hand_over_step, 64, 0.0005);
    return phase(hand_over_step, 64, 0.002) / 2;
}

static void ping_pong_step(void) {
    for (int sender = 0; sender < 2; sender++) {
        if (rank == sender) {
            stamp_words(buffers[0], bytes, 2 * step + sender);
            MPI_Send(buffers[0], bytes, MPI_BYTE, !rank, DATA, MPI_COMM_WORLD);
        } else {
            MPI_Recv(buffers[1], bytes, MPI_BYTE, !rank, DATA, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            check_words(buffers[1], bytes, 2 * step + sender);
        }
    }
}

/* The receiver posts a window, and then lets the sender begin. */
static void window_step(void) {
    MPI_Request requests[WINDOW];
    if (rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, CREDIT, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (size_t i = 0; i < window; i++) {
        if (rank == 0) stamp_words(buffers[i], bytes, step * window + i);
        if (rank == 0) MPI_Isend(buffers[i], bytes, MPI_BYTE, 1, DATA, MPI_COMM_WORLD, &requests[i]);
        else MPI_Irecv(buffers[i], bytes, MPI_BYTE, 0, DATA, MPI_COMM_WORLD, &requests[i]);
    }
    if (rank == 1) MPI_Send(NULL, 0, MPI_BYTE, 0, CREDIT, MPI_COMM_WORLD);
    MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
    for (size_t i = 0; rank == 1 && i < window; i++) check_words(buffers[i], bytes, step * window + i);
}

static double run(const char *name) {
    size_t warm_up_bytes = 0;
    bool is_latency = sscanf(name, "tag_lat/%zu:%zu", &bytes, &warm_up_bytes) > 0;
    CHECK((is_latency || sscanf(name, "tag_bw/%zu:%zu", &bytes, &warm_up_bytes) > 0) && bytes && bytes % 8 == 0);
    for (window = is_latency ? 2 : WINDOW; window > 2 && window * bytes > WINDOW_BYTES;) window /= 2;
    for (size_t i = 0; i < window; i++) {
        CHECK((buffers[i] = malloc(bytes)));
        memset(buffers[i], 0xa5, bytes);
    }
    warm_steps = warm_up_bytes / (window * bytes);
    double figure = is_latency ? measure(ping_pong_step, bytes > 4096 ? 4 : 64) / 2
                               : window * bytes / measure(window_step, 4);
    for (size_t i = 0; i < window; i++) free(buffers[i]);
    return figure;
}

int main(int argc, char **argv) {
    int ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(ranks == 2 && argc > 2);
    seconds = atof(argv[1]);
    pin();
    shared = share(sizeof *shared);
    lines = share(2 * sizeof *lines);

    double after = hand_over_ns();
    for (int i = 2; i < argc; i++) {
        double before = after, figure = run(argv[i]);
        after = hand_over_ns();
        if (rank == 0) printf("result %s %.6g %.6g %.6g\n", argv[i], figure, before, after);
    }
    Dl_info library;
    if (rank == 0 && dladdr(dlsym(RTLD_DEFAULT, "ucp_worker_progress"), &library))
        printf("library %s\n", library.dli_fname);
#ifdef WITNESS
    if (rank == 0) printf("sent %zu\n", sent_bytes);
#endif
    return MPI_Finalize();
}
