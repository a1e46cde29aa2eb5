/* MPI on two or more ranks. With the argument `threads`, under MPI_THREAD_MULTIPLE. */
#include <stdio.h>

#include "../witness.h"
#include "cases.h"

int rank, size, next, previous;

/* Each rank must have started one of these kinds of traffic. */
static void run(const char *name, void (*cases)(void), int kinds) {
    MPI_Barrier(WORLD);
    traffic_seen();
    cases();
    if (!(traffic_seen() & kinds)) fail(__FILE__, __LINE__, "%s went round UCP", name);
    MPI_Barrier(WORLD);
    if (rank == 0) printf("%s passed on %d ranks\n", name, size), fflush(stdout);
}

int main(int count, char **arguments) {
    bool is_threaded = count > 1 && !strcmp(arguments[1], "threads");
    int wanted = is_threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided;
    MPI_Init_thread(&count, &arguments, wanted, &provided);
    CHECK(provided >= wanted);
    check_libraries();
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(size >= 2);
    next = (rank + 1) % size;
    previous = (rank + size - 1) % size;

    run("point-to-point", point_to_point, TAGGED);
    run("one-sided", one_sided, COPIES | ATOMICS | ACTIVE);
    run("collectives", collectives, TAGGED);
    if (is_threaded) run("threads", threads, TAGGED);
    return MPI_Finalize();
}
