#include <pthread.h>

#include "cases.h"

enum { THREADS = 4, ROUNDS = 30, LONG = 80000, SHARED_TAG = THREADS };

static MPI_Win window;
/* Open MPI crashes, on UCX too, if a thread flushes a window that another is starting to use, or
 * used before it exited. So they take turns, and outlive the window. */
static pthread_mutex_t window_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t gate;

struct thread {
    pthread_t handle;
    MPI_Comm own;
    int index;
    long taken;
};

static void *work(void *argument) {
    struct thread *self = argument;
    char *out = pattern(LONG, rank * THREADS + self->index), *in = malloc(LONG);
    for (int round = 0; round < ROUNDS; round++) {
        int length = round % 5 ? round : LONG, tag = self->index;
        memset(in, 0, length);
        MPI_Sendrecv(out, length, MPI_BYTE, next, tag, in, LONG, MPI_BYTE, previous, tag, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK(matches(in, length, previous * THREADS + self->index));

        if (round % 10) continue;
        long number = round * THREADS + self->index, one = 1;
        pthread_mutex_lock(&window_lock);
        MPI_Accumulate(&one, 1, MPI_LONG, next, 0, 1, MPI_LONG, MPI_SUM, window);
        MPI_Win_flush(next, window);
        pthread_mutex_unlock(&window_lock);
        MPI_Allreduce(MPI_IN_PLACE, &number, 1, MPI_LONG, MPI_SUM, self->own);
        EQUAL(number, (round * THREADS + self->index) * size);
    }
    /* The threads compete for these, and each must be taken once. Mixed with the rounds above, a
     * thread that took another's message could leave the ring waiting for itself. */
    for (int round = 0; round < ROUNDS; round++) {
        long number = round * THREADS + self->index, taken;
        MPI_Request request;
        MPI_Message message;
        MPI_Isend(&number, 1, MPI_LONG, next, SHARED_TAG, WORLD, &request);
        MPI_Mprobe(MPI_ANY_SOURCE, SHARED_TAG, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(&taken, 1, MPI_LONG, &message, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        self->taken += taken;
    }
    free(out), free(in);
    pthread_barrier_wait(&gate);
    pthread_barrier_wait(&gate);
    return NULL;
}

void threads(void) {
    struct thread all[THREADS] = {0};
    long counter = 0, taken = 0, sent = THREADS * ROUNDS;
    MPI_Win_create(&counter, sizeof counter, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    EACH(thread, all) {
        thread->index = thread - all;
        MPI_Comm_dup(WORLD, &thread->own);
    }
    EQUAL(pthread_barrier_init(&gate, NULL, THREADS + 1), 0);
    EACH(thread, all) EQUAL(pthread_create(&thread->handle, NULL, work, thread), 0);
    pthread_barrier_wait(&gate);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    pthread_barrier_wait(&gate);
    EACH(thread, all) {
        EQUAL(pthread_join(thread->handle, NULL), 0);
        taken += thread->taken;
    }
    EACH(thread, all) MPI_Comm_free(&thread->own);
    EQUAL(taken, sent * (sent - 1) / 2);
    EQUAL(counter, sent / 10);
}
