/* The collective tests of `bellwire perf`, through MPI: mpi TEST BYTES SECONDS CALLS.
 * With CALLS above 0 it times that many. It prints the mean nanoseconds of a call. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static enum { BARRIER, BCAST, ALLREDUCE, ALLTOALL } test;
static const char *const names[] = {"barrier", "bcast", "allreduce", "alltoall"};
static int rank, size, parts;
static long len, serial;
static double *input, *output;

static void require(int condition, const char *otherwise) {
    if (condition) return;
    fprintf(stderr, "rank %d: %s\n", rank, otherwise);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static double stamp(int of_rank, long at) { return serial + of_rank + at; }

/* Rewrites and checks every `stride`th item of each part. */
static inline void call(long stride) {
    if (test == BARRIER) {
        MPI_Barrier(MPI_COMM_WORLD);
        return;
    }
    serial++;
    double *given = test == BCAST ? output : input;
    for (int part = 0; part < parts && (test != BCAST || rank == 0); part++)
        for (long at = part * len; at < (part + 1) * len; at += stride) given[at] = stamp(rank, at);
    if (test == BCAST) MPI_Bcast(output, len, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    else if (test == ALLREDUCE) MPI_Allreduce(input, output, len, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    else MPI_Alltoall(input, len, MPI_DOUBLE, output, len, MPI_DOUBLE, MPI_COMM_WORLD);
    for (int part = 0; part < parts; part++)
        for (long at = part * len; at < (part + 1) * len; at += stride) {
            double expected = test == BCAST       ? stamp(0, at)
                              : test == ALLREDUCE ? (stamp(0, at) + stamp(size - 1, at)) * size / 2
                                                  : stamp(part, at + (rank - part) * len);
            require(output[at] == expected, "wrong items");
        }
}

/* Makes as many calls as rank 0 says. Returns their mean time, until all ranks have finished. */
static double phase(long calls) {
    calls = calls < 1 ? 1 : calls;
    MPI_Bcast(&calls, 1, MPI_LONG, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long left = calls; left; left--) call(len > 1 ? len - 1 : 1);
    MPI_Barrier(MPI_COMM_WORLD);
    return (MPI_Wtime() - start) / calls;
}

/* Gives each rank a CPU of its own, if there are enough. */
static void pin(void) {
    cpu_set_t allowed, chosen;
    require(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "no CPUs");
    if (size > CPU_COUNT(&allowed)) return;
    CPU_ZERO(&chosen);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == rank) CPU_SET(cpu, &chosen);
    require(sched_setaffinity(0, sizeof chosen, &chosen) == 0, "cannot pin");
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(argc == 5, "usage: mpi TEST BYTES SECONDS CALLS");
    while (strcmp(names[test], argv[1])) require(++test <= ALLTOALL, "no such test");
    len = atol(argv[2]) / 8, parts = test == ALLTOALL ? size : 1;
    double seconds = atof(argv[3]);
    long calls = atol(argv[4]);
    pin();
    input = malloc(8 * len * parts + 8), output = malloc(8 * len * parts + 8);
    require(input && output, "no memory");
    for (long at = 0; at < len * parts; at++) input[at] = output[at] = 1;

    double call_s = phase(10);
    for (int round = 0; round < 3; round++) call_s = phase(seconds / 9 / call_s);
    call_s = phase(calls ? calls : seconds / call_s);
    call(1);
    if (rank == 0) printf("result %f\n", call_s * 1e9);
    return MPI_Finalize();
}
