/* Prints the seconds of one MPI_Allreduce of floats, in place, for each size in bytes that it is given. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static double mean_seconds(float *values, int length, int calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (int call = 0; call < calls; call++)
        MPI_Allreduce(MPI_IN_PLACE, values, length, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    double seconds = (MPI_Wtime() - began) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int n = 1; n < argc; n++) {
        size_t bytes = strtoull(argv[n], NULL, 10);
        float *values = memset(malloc(bytes), 0, bytes);
        int length = (int)(bytes / sizeof(float));
        int calls = 1 + (int)(0.2 / mean_seconds(values, length, 3));
        double seconds = mean_seconds(values, length, calls);
        if (rank == 0) printf("%.9f\n", seconds);
        free(values);
    }
    return MPI_Finalize();
}
