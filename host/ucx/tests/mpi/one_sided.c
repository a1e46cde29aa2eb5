#include "cases.h"

enum { BYTES = LONGEST + 5, ROUNDS = 10 };

/* `base` is where the next rank's memory starts in the window, and `first` rank 0's. */
struct window {
    MPI_Win win;
    void *memory;
    MPI_Aint base, first;
};

static void clear(struct window w) {
    MPI_Barrier(WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, w.win);
    memset(w.memory, 0, BYTES);
    MPI_Win_unlock(rank, w.win);
    MPI_Barrier(WORLD);
}

static void copies_between_fences(struct window w) {
    char *out = malloc(LONGEST), *in = malloc(LONGEST);
    MPI_Win_fence(MPI_MODE_NOPRECEDE, w.win);
    EACH(length, lengths) {
        fill(out, *length, rank + *length);
        MPI_Put(out, *length, MPI_BYTE, next, w.base + 1, *length, MPI_BYTE, w.win);
        MPI_Win_fence(0, w.win);
        CHECK(matches((char *)w.memory + 1, *length, previous + *length));
        MPI_Get(in, *length, MPI_BYTE, next, w.base + 1, *length, MPI_BYTE, w.win);
        MPI_Win_fence(0, w.win);
        CHECK(matches(in, *length, rank + *length));
    }
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w.win);
    free(out), free(in);
}

static void a_strided_put_between_neighbours(struct window w) {
    int words[100], *memory = w.memory;
    MPI_Datatype every_other;
    MPI_Group world, origin, target;
    for (int i = 0; i < 100; i++) words[i] = rank + i + 1;
    MPI_Type_vector(100, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &previous, &origin);
    MPI_Group_incl(world, 1, &next, &target);
    MPI_Win_post(origin, 0, w.win);
    MPI_Win_start(target, 0, w.win);
    MPI_Put(words, 100, MPI_INT, next, w.base, 1, every_other, w.win);
    MPI_Win_complete(w.win);
    MPI_Win_wait(w.win);
    for (int i = 0; i < 200; i++) EQUAL(memory[i], i % 2 ? 0 : previous + i / 2 + 1);
    MPI_Group_free(&world), MPI_Group_free(&origin), MPI_Group_free(&target);
    MPI_Type_free(&every_other);
}

static void a_lock_excludes(struct window w) {
    long count;
    for (int i = 0; i < ROUNDS; i++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
        MPI_Get(&count, 1, MPI_LONG, 0, w.first, 1, MPI_LONG, w.win);
        MPI_Win_flush(0, w.win);
        count++;
        MPI_Put(&count, 1, MPI_LONG, 0, w.first, 1, MPI_LONG, w.win);
        MPI_Win_unlock(0, w.win);
    }
    MPI_Barrier(WORLD);
    MPI_Request request;
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, w.win);
    MPI_Rget(&count, 1, MPI_LONG, 0, w.first, 1, MPI_LONG, w.win, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EQUAL(count, ROUNDS * size);
    MPI_Win_unlock(0, w.win);
}

static void atomics_lose_nothing(struct window w) {
    enum { TICKETS = 0, WINNER = 8, SUMS = 16, LENGTH = 500 };
    long one = 1, ticket, tickets = 0, all = ROUNDS * size;
    int claim = rank + 1, nobody = 0, holder;
    double terms[LENGTH], sums[LENGTH];
    for (int i = 0; i < LENGTH; i++) terms[i] = i;
    MPI_Win_lock_all(0, w.win);
    for (int i = 0; i < ROUNDS; i++) {
        MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, w.first + TICKETS, MPI_SUM, w.win);
        MPI_Win_flush(0, w.win);
        tickets += ticket;
    }
    MPI_Compare_and_swap(&claim, &nobody, &holder, MPI_INT, 0, w.first + WINNER, w.win);
    MPI_Accumulate(terms, LENGTH, MPI_DOUBLE, 0, w.first + SUMS, LENGTH, MPI_DOUBLE, MPI_SUM, w.win);
    MPI_Win_flush_all(w.win);

    long totals[] = {tickets, holder == nobody};
    MPI_Allreduce(MPI_IN_PLACE, totals, 2, MPI_LONG, MPI_SUM, WORLD);
    EQUAL(totals[0], all * (all - 1) / 2);
    EQUAL(totals[1], 1);
    MPI_Get_accumulate(NULL, 0, MPI_DOUBLE, sums, LENGTH, MPI_DOUBLE, 0, w.first + SUMS, LENGTH,
                       MPI_DOUBLE, MPI_NO_OP, w.win);
    MPI_Win_unlock_all(w.win);
    for (int i = 0; i < LENGTH; i++) CHECK(sums[i] == i * size);
}

static void exercise(struct window w) {
    void (*const cases[])(struct window) = {
        copies_between_fences, a_strided_put_between_neighbours, a_lock_excludes, atomics_lose_nothing};
    EACH(run, cases) {
        clear(w);
        (*run)(w);
    }
    MPI_Barrier(WORLD);
}

void one_sided(void) {
    struct window w = {0};
    MPI_Win_allocate(BYTES, 1, MPI_INFO_NULL, WORLD, &w.memory, &w.win);
    exercise(w);
    MPI_Win_free(&w.win);

    w.memory = malloc(BYTES);
    MPI_Win_create(w.memory, BYTES, 1, MPI_INFO_NULL, WORLD, &w.win);
    exercise(w);
    MPI_Win_free(&w.win);

    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &w.win);
    MPI_Win_attach(w.win, w.memory, BYTES);
    MPI_Get_address(w.memory, &w.first);
    MPI_Sendrecv(&w.first, 1, MPI_AINT, previous, 0, &w.base, 1, MPI_AINT, next, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Bcast(&w.first, 1, MPI_AINT, 0, WORLD);
    exercise(w);
    MPI_Win_detach(w.win, w.memory);
    MPI_Win_free(&w.win);
    free(w.memory);
}
