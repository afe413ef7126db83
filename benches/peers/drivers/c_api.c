/* ccl-rs as a program written for oneCCL's C API sees it, through libccl.so.2. */
#include "library.h"

#include <oneapi/ccl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static onecclComm_t world;

static void check(onecclResult_t result) {
    if (result == onecclSuccess) return;
    fprintf(stderr, "%s: %s\n", onecclGetErrorString(result), onecclGetLastError(world));
    exit(1);
}

void library_start(int rank, int ranks, void *bootstrap) {
    struct {
        atomic_bool ready;
        onecclUniqueId id;
    } *root = bootstrap;
    _Static_assert(sizeof *root <= BOOTSTRAP_BYTES, "the memory holds an id");
    if (rank == 0) {
        check(onecclGetUniqueId(&root->id));
        root->ready = true;
    }
    while (!root->ready) usleep(100);
    check(onecclCommInitRank(&world, ranks, root->id, rank));
}

void library_stop(void) {
    check(onecclCommFinalize(world));
    check(onecclCommDestroy(world));
}

bool library_communicates(void) { return true; }

/* This API has no barrier. */
void library_barrier(void) {
    float token = 0;
    library_allreduce(&token, &token, 1);
}

void library_allreduce(float *input, float *output, size_t count) {
    check(onecclAllReduce(input, output, count, onecclFloat32, onecclSum, world, NULL));
}

void library_reduce_scatter(float *input, float *output, size_t count) {
    check(onecclReduceScatter(input, output, count, onecclFloat32, onecclSum, world, NULL));
}

void library_allgather(float *input, float *output, size_t count) {
    check(onecclAllGather(input, output, count, onecclFloat32, world, NULL));
}

void library_alltoall(float *input, float *output, size_t count) {
    check(onecclAllToAll(input, output, count, onecclFloat32, world, NULL));
}

void library_broadcast(float *buffer, size_t count) {
    check(onecclBroadcast(buffer, buffer, count, onecclFloat32, 0, world, NULL));
}
