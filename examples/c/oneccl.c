/* oneCCL's C API. Two processes meet through a unique id alone, so this needs no launcher.
 *
 *   source PREFIX/env/vars.sh; cc oneccl.c -lccl -o oneccl && ./oneccl
 */
#include <oneapi/ccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* The library has printed the cause. */
static void check(onecclResult_t result) {
    if (result != onecclSuccess) exit(1);
}

int main(void) {
    int pipe_ends[2], status = 0;
    if (pipe(pipe_ends) != 0) return 1;
    pid_t child = fork();
    if (child < 0) return 1;
    int rank = child == 0;

    onecclUniqueId id;
    if (rank == 0) check(onecclGetUniqueId(&id));
    ssize_t moved = rank == 0 ? write(pipe_ends[1], &id, sizeof id) : read(pipe_ends[0], &id, sizeof id);
    if (moved != sizeof id) return 1;

    onecclComm_t comm;
    float value = (float)rank + 3;
    check(onecclCommInitRank(&comm, 2, id, rank));
    check(onecclAllReduce(&value, &value, 1, onecclFloat32, onecclAvg, comm, NULL));
    printf("rank %d of 2: %g\n", rank, value);
    check(onecclCommFinalize(comm));
    check(onecclCommDestroy(comm));

    if (rank == 0) wait(&status);
    return status != 0;
}
