/* Runs a file of calls through MPI, and writes each rank's outputs. `open_mpi.rs` has the format. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum kind {
    BARRIER, BROADCAST, GATHER, GATHERV, SCATTER, SCATTERV, ALLGATHER, ALLGATHERV, ALLTOALL,
    ALLTOALLV, REDUCE, ALLREDUCE, REDUCE_SCATTER, REDUCE_SCATTERV, SCAN, EXSCAN,
};
enum { MAX_RANKS = 17 };

struct list { int len; uint64_t *words; };
struct ranges { int starts[MAX_RANKS], lens[MAX_RANKS]; };
struct part { struct list input, output; struct ranges inputs, outputs; };

static FILE *calls;

static void require(int condition, const char *otherwise) {
    if (condition) return;
    fprintf(stderr, "reference: %s\n", otherwise);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static int number(void) {
    uint64_t word;
    require(fread(&word, 8, 1, calls) == 1, "the file ends early");
    return (int)word;
}

/* Reads a list if it is ours, and otherwise skips it. */
static struct list list(int is_ours) {
    struct list list = {number(), NULL};
    if (!is_ours) {
        fseek(calls, 8L * list.len, SEEK_CUR);
        return list;
    }
    list.words = malloc(8L * list.len + 8);
    require(list.words && fread(list.words, 8, list.len, calls) == (size_t)list.len, "no list");
    return list;
}

static struct ranges ranges(void) {
    struct ranges ranges = {0};
    for (int rank = 0, count = number(); rank < count; rank++) {
        ranges.starts[rank] = number();
        ranges.lens[rank] = number();
    }
    return ranges;
}

static void compose(void *left, void *right, int *len, MPI_Datatype *type) {
    (void)type;
    uint32_t *first = left, *then = right;
    for (int at = 0; at < 2 * *len; at += 2) {
        then[at + 1] += first[at + 1] * then[at];
        then[at] *= first[at];
    }
}

static void run(enum kind kind, MPI_Comm comm, int root, int in_place, MPI_Op op, MPI_Datatype type,
                struct part *part) {
    int rank, size, peers, is_inter, width;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    MPI_Comm_test_inter(comm, &is_inter);
    (is_inter ? MPI_Comm_remote_size : MPI_Comm_size)(comm, &peers);
    MPI_Type_size(type, &width);
    int is_root = is_inter ? root == MPI_ROOT : root == rank;
    int got = part->output.len * 8 / width, given = in_place ? got : part->input.len;
    void *out = part->output.words, *in = in_place ? out : part->input.words;
    /* Where only the root may say "in place", and where all may. */
    void *root_in = in_place && is_root ? MPI_IN_PLACE : in, *all_in = in_place ? MPI_IN_PLACE : in;
    void *root_out = in_place && is_root ? MPI_IN_PLACE : out;
    int *in_lens = part->inputs.lens, *in_starts = part->inputs.starts;
    int *out_lens = part->outputs.lens, *out_starts = part->outputs.starts;
    switch (kind) {
    case BARRIER: MPI_Barrier(comm); break;
    case BROADCAST: MPI_Bcast(out, got, type, root, comm); break;
    case GATHER: MPI_Gather(root_in, given, type, out, got / peers, type, root, comm); break;
    case GATHERV: MPI_Gatherv(root_in, given, type, out, out_lens, out_starts, type, root, comm); break;
    case SCATTER: MPI_Scatter(in, given / peers, type, root_out, got, type, root, comm); break;
    case SCATTERV: MPI_Scatterv(in, in_lens, in_starts, type, root_out, got, type, root, comm); break;
    case ALLGATHER: MPI_Allgather(all_in, given, type, out, got / peers, type, comm); break;
    case ALLGATHERV: MPI_Allgatherv(all_in, given, type, out, out_lens, out_starts, type, comm); break;
    case ALLTOALL: MPI_Alltoall(all_in, given / peers, type, out, got / peers, type, comm); break;
    case ALLTOALLV:
        MPI_Alltoallv(all_in, in_lens, in_starts, type, out, out_lens, out_starts, type, comm);
        break;
    case REDUCE: MPI_Reduce(root_in, is_root ? out : NULL, given, type, op, root, comm); break;
    case ALLREDUCE: MPI_Allreduce(all_in, out, got, type, op, comm); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(all_in, out, given / size, type, op, comm); break;
    case REDUCE_SCATTERV: MPI_Reduce_scatter(all_in, out, in_lens, type, op, comm); break;
    case SCAN: MPI_Scan(all_in, out, got, type, op, comm); break;
    case EXSCAN: MPI_Exscan(all_in, out, got, type, op, comm); break;
    }
}

/* The first `first` ranks of the world, facing the next `second` unless that is 0. */
static MPI_Comm communicator(int rank, int first, int second) {
    MPI_Comm side, both;
    int is_second = rank >= first;
    MPI_Comm_split(MPI_COMM_WORLD, rank < first + second ? is_second : MPI_UNDEFINED, rank, &side);
    if (side == MPI_COMM_NULL || second == 0) return side;
    MPI_Intercomm_create(side, 0, MPI_COMM_WORLD, is_second ? 0 : first, 0, &both);
    return both;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    char name[32];
    snprintf(name, sizeof name, "outputs.%d", rank);
    FILE *outputs = fopen(name, "w");
    require((calls = fopen("calls", "r")) && outputs, "cannot open the files");

    MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR,
                    MPI_LAND, MPI_LOR, MPI_LXOR, MPI_OP_NULL};
    MPI_Datatype types[] = {MPI_INT8_T, MPI_UINT16_T, MPI_INT32_T, MPI_UINT64_T};
    MPI_Op_create(compose, 0, &ops[10]);

    for (int first; (first = number());) {
        int second = number(), members = first + second;
        MPI_Comm comm = communicator(rank, first, second);
        for (int count = number(); count--;) {
            int kind = number(), root = number(), in_place = number(), op = number(), type = number();
            struct part ours = {0};
            for (int member = 0; member < members; member++) {
                struct part part;
                part.input = list(member == rank), part.output = list(member == rank);
                part.inputs = ranges(), part.outputs = ranges();
                if (member == rank) ours = part;
            }
            if (rank >= members) continue;
            if (second && (root < first) == (rank < first)) root = root == rank ? MPI_ROOT : MPI_PROC_NULL;
            else if (second && root >= first) root -= first;
            run(kind, comm, root, in_place, ops[op], types[type], &ours);
            fwrite(ours.output.words, 8, ours.output.len, outputs);
            free(ours.input.words), free(ours.output.words);
        }
    }
    require(fclose(outputs) == 0, "cannot write the outputs");
    return MPI_Finalize();
}
