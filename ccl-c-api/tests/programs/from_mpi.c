/* A communicator from one of MPI's. It runs under mpirun, as 3 ranks. */
#include <ccl_rs.h>
#include <mpi.h>
#define LAST_ERROR ccl_rs_last_error()
#include "check.h"

int main(void) {
    MPI_Comm others;
    ccl_rs_comm *comm;
    int total, own;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, rank > 0, -rank, &others);
    OK(ccl_rs_init_with_mpi(MPI_Comm_c2f(others), NULL, &comm));
    MPI_Comm_free(&others);
    OK(ccl_rs_comm_rank(comm, &own));
    OK(ccl_rs_allreduce(comm, &rank, &total, 1, CCL_RS_I32, CCL_RS_SUM, NULL, NULL));
    CHECK(own == (rank == 1) && total == (rank ? 3 : 0));
    OK(ccl_rs_comm_close(comm));
    return MPI_Finalize();
}
