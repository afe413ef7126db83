/* The copies that no library can avoid: each rank writes its result once, and hears from nobody. */
#include "library.h"

#include <string.h>

static int my_rank, size;

void library_start(int rank, int ranks, void *bootstrap) {
    (void)bootstrap;
    my_rank = rank;
    size = ranks;
}

void library_stop(void) {}
bool library_communicates(void) { return false; }
void library_barrier(void) {}

void library_allreduce(float *input, float *output, size_t count) { memcpy(output, input, count * sizeof *input); }

void library_reduce_scatter(float *input, float *output, size_t count) {
    library_allreduce(input + my_rank * count, output, count);
}

void library_allgather(float *input, float *output, size_t count) {
    for (int r = 0; r < size; r++) library_allreduce(input, output + r * count, count);
}

void library_alltoall(float *input, float *output, size_t count) { library_allreduce(input, output, size * count); }

void library_broadcast(float *buffer, size_t count) {
    if (my_rank != 0) memset(buffer, 1, count * sizeof *buffer);
}
