#include "cases.h"

/* What `from` has for `to`. */
static int term(int from, int to, int place) { return from * 1000 + to * 10 + place % 7; }

static int sum_of_first(int ranks, int to, int place) {
    int sum = 0;
    for (int from = 0; from < ranks; from++) sum += term(from, to, place);
    return sum;
}

#define EXPECT(count, value) for (int i = 0; i < (count); i++) EQUAL(in[i], value)

static void exercise(MPI_Comm comm, int n) {
    int me, ranks;
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &ranks);
    int root = n % ranks, *out = malloc(n * ranks * sizeof *out), *in = calloc(n * ranks, sizeof *in);
    for (int i = 0; i < n * ranks; i++) out[i] = term(me, i / n, i % n);

    MPI_Bcast(me == root ? out : in, n, MPI_INT, root, comm);
    if (me != root) EXPECT(n, term(root, 0, i));
    MPI_Gather(out, n, MPI_INT, in, n, MPI_INT, root, comm);
    if (me == root) EXPECT(n * ranks, term(i / n, 0, i % n));
    MPI_Scatter(out, n, MPI_INT, in, n, MPI_INT, root, comm);
    EXPECT(n, term(root, me, i));
    MPI_Allgather(out, n, MPI_INT, in, n, MPI_INT, comm);
    EXPECT(n * ranks, term(i / n, 0, i % n));
    MPI_Reduce(out, in, n, MPI_INT, MPI_MAX, root, comm);
    if (me == root) EXPECT(n, term(ranks - 1, 0, i));
    MPI_Allreduce(out, in, n, MPI_INT, MPI_SUM, comm);
    EXPECT(n, sum_of_first(ranks, 0, i));
    MPI_Alltoall(out, n, MPI_INT, in, n, MPI_INT, comm);
    EXPECT(n * ranks, term(i / n, me, i % n));
    MPI_Reduce_scatter_block(out, in, n, MPI_INT, MPI_SUM, comm);
    EXPECT(n, sum_of_first(ranks, me, i));
    MPI_Scan(out, in, n, MPI_INT, MPI_SUM, comm);
    EXPECT(n, sum_of_first(me + 1, 0, i));

    MPI_Request requests[3];
    MPI_Ialltoall(out, n, MPI_INT, in, n, MPI_INT, comm, &requests[0]);
    MPI_Ibarrier(comm, &requests[1]);
    int total;
    MPI_Iallreduce(&me, &total, 1, MPI_INT, MPI_SUM, comm, &requests[2]);
    MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    EXPECT(n * ranks, term(i / n, me, i % n));
    EQUAL(total, ranks * (ranks - 1) / 2);
    free(out), free(in);
}

void collectives(void) {
    MPI_Comm part;
    MPI_Comm_split(WORLD, rank % 3 == 2, -rank, &part);
    for (int n = 1; n < 100000; n *= 199) {
        exercise(WORLD, n);
        exercise(part, n);
    }
    MPI_Comm_free(&part);
}
