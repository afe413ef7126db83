/* Prints what an allreduce of 1 KiB costs through libnccl.so.2 and through ccl_rs.h, which take turns in one process. */
#include "rig.h"
#include <ccl_rs.h>
#include <time.h>

enum { COUNT = 256, CALLS = 200, MAX_TURNS = 101 };

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int compare(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median(double *times, int count) {
    qsort(times, count, sizeof *times, compare);
    return times[count / 2];
}

int main(void) {
    ncclComm_t theirs;
    ccl_rs_comm *ours;
    ccl_rs_unique_id id;
    Gpu gpu = join(&theirs);
    ccl_rs_queue queue = CCL_RS_CUDA_QUEUE(gpu.stream);
    if (rank == 0) OK(ccl_rs_unique_id_create(&id));
    share(&id, sizeof id);
    OK(ccl_rs_init_with_id(&id, rank, size, NULL, &ours));

    int turns = number("TURNS", MAX_TURNS);
    double queued[2][MAX_TURNS], ended[2][MAX_TURNS];
    CHECK(turns <= MAX_TURNS);
    for (int turn = 0; turn < 2 * turns; turn++) {
        int is_nccl = turn % 2;
        fill(&gpu, rank);
        double start = microseconds();
        for (int call = 0; call < CALLS; call++) {
            if (is_nccl) OK(ncclAllReduce(gpu.in, gpu.out, COUNT, ncclInt32, ncclSum, theirs, gpu.stream));
            else OK(ccl_rs_allreduce(ours, gpu.in, gpu.out, COUNT, CCL_RS_I32, CCL_RS_SUM, &queue, NULL));
        }
        queued[is_nccl][turn / 2] = (microseconds() - start) / CALLS;
        OK(cuStreamSynchronize(gpu.stream));
        ended[is_nccl][turn / 2] = (microseconds() - start) / CALLS;
        download(&gpu, gpu.out);
        for (int i = 0; i < COUNT; i++) CHECK(host[i] == sum_of_values(i));
    }
    for (int is_nccl = 0; is_nccl < 2; is_nccl++)
        printf("rank %d of %d, %-16s %.2f us to queue, %.2f us in all\n", rank, size,
               is_nccl ? "ncclAllReduce:" : "ccl_rs_allreduce:", median(queued[is_nccl], turns), median(ended[is_nccl], turns));
    OK(ncclCommDestroy(theirs) || ccl_rs_comm_close(ours));
    return finish();
}
