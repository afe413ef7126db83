/* What step.c needs of a contestant. Data is f32, reductions are sums, and a failure ends the process. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* `bootstrap` is BOOTSTRAP_BYTES of zeros that all ranks share, for a library that has no launcher to meet through. */
enum { BOOTSTRAP_BYTES = 8192 };
void library_start(int rank, int ranks, void *bootstrap);
void library_stop(void);
/* False if results are not meant to be right. */
bool library_communicates(void);

/* `count` is that of one rank's block. */
void library_allreduce(float *input, float *output, size_t count);
void library_reduce_scatter(float *input, float *output, size_t count);
void library_allgather(float *input, float *output, size_t count);
void library_alltoall(float *input, float *output, size_t count);
void library_broadcast(float *buffer, size_t count);
void library_barrier(void);

#ifdef __cplusplus
}
#endif
