/* Any MPI. Its default error handler ends the job. */
#include "library.h"

#include <mpi.h>

void library_start(int rank, int ranks, void *bootstrap) {
    (void)rank, (void)ranks, (void)bootstrap;
    MPI_Init(NULL, NULL);
}

void library_stop(void) { MPI_Finalize(); }
bool library_communicates(void) { return true; }
void library_barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

void library_allreduce(float *input, float *output, size_t count) {
    MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

void library_reduce_scatter(float *input, float *output, size_t count) {
    MPI_Reduce_scatter_block(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

void library_allgather(float *input, float *output, size_t count) {
    MPI_Allgather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD);
}

void library_alltoall(float *input, float *output, size_t count) {
    MPI_Alltoall(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD);
}

void library_broadcast(float *buffer, size_t count) { MPI_Bcast(buffer, count, MPI_FLOAT, 0, MPI_COMM_WORLD); }
