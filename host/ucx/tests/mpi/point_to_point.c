#include "cases.h"

static int count_of(const MPI_Status *status, MPI_Datatype type) {
    int count;
    MPI_Get_count(status, type, &count);
    return count;
}

/* To a neighbour and to ourselves, with the receive posted before and after the message comes. */
static void every_length(void) {
    __typeof__(MPI_Isend) *const modes[] = {MPI_Isend, MPI_Issend};
    char *out = pattern(LONGEST, rank), *in = malloc(LONGEST);
    EACH(length, lengths) for (int way = 0; way < 8; way++) {
        int to = way & 1 ? rank : next, from = way & 1 ? rank : previous, is_early = way & 2;
        MPI_Request requests[2];
        MPI_Status statuses[2];
        memset(in, 0, *length);
        if (is_early) MPI_Irecv(in, LONGEST, MPI_BYTE, from, way, WORLD, &requests[0]);
        modes[way / 4](out, *length, MPI_BYTE, to, way, WORLD, &requests[1]);
        if (!is_early) {
            MPI_Probe(from, way, WORLD, &statuses[0]);
            EQUAL(count_of(&statuses[0], MPI_BYTE), *length);
            MPI_Irecv(in, LONGEST, MPI_BYTE, from, way, WORLD, &requests[0]);
        }
        MPI_Waitall(2, requests, statuses);
        EQUAL(count_of(&statuses[0], MPI_BYTE), *length);
        CHECK(matches(in, *length, from));
    }
    free(out), free(in);
}

static void a_synchronous_send_waits_for_its_receive(void) {
    MPI_Request request;
    int word, is_done;
    MPI_Issend(&rank, 1, MPI_INT, next, 1, WORLD, &request);
    MPI_Barrier(WORLD);
    MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
    CHECK(!is_done);
    MPI_Barrier(WORLD);
    MPI_Recv(&word, 1, MPI_INT, previous, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EQUAL(word, previous);
}

/* Short and long messages take different paths, and must not pass each other. */
static void wildcards_keep_each_senders_order(void) {
    enum { MESSAGES = 12, LONG = 100000 };
    char *bytes = pattern(LONG, rank);
    int *expected = calloc(size, sizeof *expected);
    MPI_Request requests[MESSAGES];
    for (int i = 0; rank != 0 && i < MESSAGES; i++)
        MPI_Isend(bytes, i % 3 ? 4 : LONG, MPI_BYTE, 0, i, WORLD, &requests[i]);
    if (rank != 0) MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; rank == 0 && i < MESSAGES * (size - 1); i++) {
        MPI_Status status;
        MPI_Recv(bytes, LONG, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        EQUAL(status.MPI_TAG, expected[status.MPI_SOURCE]++);
        CHECK(matches(bytes, count_of(&status, MPI_BYTE), status.MPI_SOURCE));
    }
    free(bytes), free(expected);
}

static void the_last_of_a_flood_can_be_taken_first(void) {
    enum { MESSAGES = 3000 };
    static int words[MESSAGES];
    static MPI_Request requests[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        words[i] = i;
        MPI_Isend(&words[i], 1, MPI_INT, next, i == MESSAGES - 1, WORLD, &requests[i]);
    }
    for (int i = -1, word; i < MESSAGES - 1; i++) {
        MPI_Recv(&word, 1, MPI_INT, previous, i < 0, WORLD, MPI_STATUS_IGNORE);
        EQUAL(word, i < 0 ? MESSAGES - 1 : i);
    }
    MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
}

static void a_matched_probe_keeps_its_message(void) {
    char *out = pattern(LONGEST, rank), *in = malloc(LONGEST);
    EACH(length, lengths) {
        MPI_Request requests[2];
        MPI_Message message;
        MPI_Status status;
        int word;
        MPI_Isend(out, *length, MPI_BYTE, next, 2, WORLD, &requests[0]);
        MPI_Isend(&rank, 1, MPI_INT, next, 2, WORLD, &requests[1]);
        MPI_Mprobe(previous, 2, WORLD, &message, &status);
        EQUAL(count_of(&status, MPI_BYTE), *length);
        MPI_Recv(&word, 1, MPI_INT, previous, 2, WORLD, MPI_STATUS_IGNORE);
        EQUAL(word, previous);
        memset(in, 0, *length);
        MPI_Mrecv(in, *length, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        CHECK(matches(in, *length, previous));
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    }
    free(out), free(in);
}

static void a_cancelled_receive_takes_nothing(void) {
    MPI_Request request;
    MPI_Status status;
    int untouched = -1, word, is_cancelled;
    MPI_Irecv(&untouched, 1, MPI_INT, previous, 3, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &is_cancelled);
    CHECK(is_cancelled);
    MPI_Barrier(WORLD);
    MPI_Sendrecv(&rank, 1, MPI_INT, next, 3, &word, 1, MPI_INT, previous, 3, WORLD, &status);
    EQUAL(word, previous);
    EQUAL(untouched, -1);
}

static void truncation_is_the_receivers_error(void) {
    char *out = pattern(LONGEST, rank), *in = calloc(LONGEST, 1);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    EACH(length, lengths) {
        MPI_Request request;
        int class;
        if (*length < 2) continue;
        MPI_Isend(out, *length, MPI_BYTE, next, 4, WORLD, &request);
        MPI_Error_class(MPI_Recv(in, *length / 2, MPI_BYTE, previous, 4, WORLD, MPI_STATUS_IGNORE), &class);
        EQUAL(class, MPI_ERR_TRUNCATE);
        EQUAL(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_SUCCESS);
        for (size_t i = *length / 2; i < *length; i++) EQUAL(in[i], 0);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    free(out), free(in);
}

/* Each side has its own stride, and frees its type while the transfer is under way. */
static void strided(int count, int out_stride, int in_stride) {
    double *out = calloc(count * out_stride, sizeof *out), *in = calloc(count * in_stride, sizeof *in);
    MPI_Datatype types[2];
    MPI_Request requests[2];
    for (int i = 0; i < count; i++) out[i * out_stride] = rank + i + 0.5;
    MPI_Type_vector(count, 1, out_stride, MPI_DOUBLE, &types[0]);
    MPI_Type_vector(count, 1, in_stride, MPI_DOUBLE, &types[1]);
    EACH(type, types) MPI_Type_commit(type);
    MPI_Isend(out, 1, types[0], next, 5, WORLD, &requests[0]);
    MPI_Irecv(in, 1, types[1], previous, 5, WORLD, &requests[1]);
    EACH(type, types) MPI_Type_free(type);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < count * in_stride; i++)
        CHECK(in[i] == (i % in_stride ? 0 : previous + i / in_stride + 0.5));
    free(out), free(in);
}

static void persistent_requests_start_again(void) {
    MPI_Request requests[2];
    int out, in;
    MPI_Send_init(&out, 1, MPI_INT, next, 6, WORLD, &requests[0]);
    MPI_Recv_init(&in, 1, MPI_INT, previous, 6, WORLD, &requests[1]);
    for (int i = 0; i < 20; i++) {
        out = i * size + rank;
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        EQUAL(in, i * size + previous);
    }
    EACH(request, requests) MPI_Request_free(request);
}

static void buffered_and_freed_sends_arrive(void) {
    int room = LONGEST + MPI_BSEND_OVERHEAD;
    char *out = pattern(LONGEST, rank), *in = malloc(LONGEST), *buffer = malloc(room);
    MPI_Request request;
    MPI_Buffer_attach(buffer, room);
    MPI_Bsend(out, LONGEST, MPI_BYTE, next, 7, WORLD);
    MPI_Isend(out, LONGEST, MPI_BYTE, next, 7, WORLD, &request);
    MPI_Request_free(&request);
    for (int i = 0; i < 2; i++) {
        memset(in, 0, LONGEST);
        MPI_Recv(in, LONGEST, MPI_BYTE, previous, 7, WORLD, MPI_STATUS_IGNORE);
        CHECK(matches(in, LONGEST, previous));
    }
    MPI_Buffer_detach(&buffer, &room);
    MPI_Barrier(WORLD);
    free(out), free(in), free(buffer);
}

void point_to_point(void) {
    every_length();
    a_synchronous_send_waits_for_its_receive();
    wildcards_keep_each_senders_order();
    MPI_Barrier(WORLD);
    the_last_of_a_flood_can_be_taken_first();
    a_matched_probe_keeps_its_message();
    a_cancelled_receive_takes_nothing();
    truncation_is_the_receivers_error();
    for (int count = 3; count < 100000; count *= 30) {
        strided(count, 3, 1);
        strided(count, 1, 2);
        strided(count, 2, 3);
    }
    persistent_requests_start_again();
    buffered_and_freed_sends_arrive();
}
