// Times a collective of MPI on float32 as `rsrun bench` times its own, for collectives.py.
//
// Arguments: the collective, the smallest and largest size, timed calls, and calls before those. It prints each size
// with the microseconds of a call, averaged over the ranks.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static float *input, *output;

static void all_reduce(int count, int ranks) {
    MPI_Allreduce(MPI_IN_PLACE, input, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void broadcast(int count, int ranks) {
    MPI_Bcast(input, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
}

static void all_gather(int count, int ranks) {
    MPI_Allgather(input, count / ranks, MPI_FLOAT, output, count / ranks, MPI_FLOAT, MPI_COMM_WORLD);
}

static void reduce_scatter(int count, int ranks) {
    MPI_Reduce_scatter_block(input, output, count / ranks, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void alltoall(int count, int ranks) {
    MPI_Alltoall(input, count / ranks, MPI_FLOAT, output, count / ranks, MPI_FLOAT, MPI_COMM_WORLD);
}

// Not a collective: all ranks copy at once, which shows what the memory can do.
static void copy(int count, int ranks) {
    memcpy(output, input, count * sizeof(float));
}

#define NAMED(function) {#function, function}
static const struct {
    const char *name;
    void (*call)(int, int);
} SUBJECTS[] = {NAMED(all_reduce), NAMED(broadcast), NAMED(all_gather), NAMED(reduce_scatter), NAMED(alltoall), NAMED(copy)};

int main(int argc, char **argv) {
    void (*call)(int, int) = NULL;
    for (size_t index = 0; argc == 6 && index < sizeof SUBJECTS / sizeof *SUBJECTS; index++) {
        if (strcmp(argv[1], SUBJECTS[index].name) == 0) call = SUBJECTS[index].call;
    }
    if (!call) return fputs("usage: collectives_mpi COLLECTIVE SMALLEST LARGEST CALLS WARM_UPS\n", stderr), 2;
    long smallest = atol(argv[2]), largest = atol(argv[3]), calls = atol(argv[4]), warm_ups = atol(argv[5]);

    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    input = aligned_alloc(4096, largest);
    output = aligned_alloc(4096, largest);
    for (long size = smallest; size <= largest; size *= 2) {
        int count = size / sizeof(float);
        for (int index = 0; index < count; index++) input[index] = output[index] = 1 + index % 4;
        for (long done = 0; done < warm_ups; done++) call(count, ranks);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (long done = 0; done < calls; done++) call(count, ranks);
        double microseconds = (MPI_Wtime() - start) * 1e6 / calls / ranks;
        MPI_Allreduce(MPI_IN_PLACE, &microseconds, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        if (rank == 0) printf("%ld %f\n", size, microseconds);
    }
    return MPI_Finalize();
}
