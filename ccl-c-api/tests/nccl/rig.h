/* What the programs for libnccl.so.2 share. They take NVIDIA's own nccl.h, and use CUDA through its driver alone.
 * RANKS is the number of ranks. They spread over the devices, or over the first DEVICES of them. */
#pragma once

#include <nccl.h>
#define LAST_ERROR ncclGetLastError(NULL)
#include "../programs/check.h"

int cuInit(unsigned), cuDeviceGetCount(int *), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuStreamCreate(void **, unsigned), cuStreamSynchronize(void *), cuStreamQuery(void *);
int cuMemcpyAsync(void *, const void *, size_t, void *), cuEventCreate(void **, unsigned);
int cuEventElapsedTime(float *, void *, void *), cuStreamBeginCapture_v2(void *, int), cuStreamEndCapture(void *, void **);
int cuGraphInstantiateWithFlags(void **, void *, unsigned long long), cuGraphLaunch(void *, void *);
int cuGraphDestroy(void *), cuGraphExecDestroy(void *);
int cuMemHostAlloc(void **, size_t, unsigned), cuMemHostRegister_v2(void *, size_t, unsigned);

enum { N = 1001, MAX_RANKS = 8, ALL = MAX_RANKS * N, CUDA_NOT_READY = 600, STREAM_NON_BLOCKING = 1 };

/* A rank's device, stream and two buffers of ALL ints. */
typedef struct {
    int device;
    void *context, *stream;
    int *in, *out;
} Gpu;

static int host[ALL];

static inline int number(const char *variable, int otherwise) {
    return getenv(variable) ? atoi(getenv(variable)) : otherwise;
}

static inline void upload(Gpu *gpu, void *to, const void *from, size_t bytes) {
    OK(cuCtxSetCurrent(gpu->context) || cuMemcpyAsync(to, from, bytes, gpu->stream) || cuStreamSynchronize(gpu->stream));
}

/* Gives the input that rank's values, and the output some that no call would. */
static inline void fill(Gpu *gpu, int of_rank) {
    for (int i = 0; i < ALL; i++) host[i] = value(of_rank, i);
    upload(gpu, gpu->in, host, sizeof host);
    for (int i = 0; i < ALL; i++) host[i] = -7;
    upload(gpu, gpu->out, host, sizeof host);
}

static inline void download(Gpu *gpu, const int *buffer) { upload(gpu, host, buffer, sizeof host); }

static inline Gpu open_gpu(int of_rank) {
    Gpu gpu;
    int count;
    OK(cuInit(0) || cuDeviceGetCount(&count));
    gpu.device = of_rank % number("DEVICES", count);
    OK(cuDevicePrimaryCtxRetain(&gpu.context, gpu.device) || cuCtxSetCurrent(gpu.context));
    OK(cuStreamCreate(&gpu.stream, STREAM_NON_BLOCKING));
    OK(ncclMemAlloc((void **)&gpu.in, sizeof host) || ncclMemAlloc((void **)&gpu.out, sizeof host));
    fill(&gpu, of_rank);
    return gpu;
}

/* Forks, and gives every rank its device and the same `count` ids. */
static inline Gpu start(ncclUniqueId *ids, int count) {
    fork_ranks(number("RANKS", 2));
    for (int i = 0; rank == 0 && i < count; i++) OK(ncclGetUniqueId(&ids[i]));
    share(ids, count * sizeof *ids);
    return open_gpu(rank);
}

static inline Gpu join(ncclComm_t *comm) {
    ncclUniqueId id;
    Gpu gpu = start(&id, 1);
    OK(ncclCommInitRank(comm, size, id, rank));
    return gpu;
}

static inline ncclResult_t state(ncclComm_t comm) {
    ncclResult_t result;
    OK(ncclCommGetAsyncError(comm, &result));
    return result;
}

/* Gives the first state other than `current`. */
static inline ncclResult_t wait_while(ncclComm_t comm, ncclResult_t current) {
    while (state(comm) == current) usleep(1000);
    return state(comm);
}

/* Checks that the output holds the first N sums of the ranks whose bits are set, and no more. */
static inline void check_sum(Gpu *gpu, unsigned ranks) {
    download(gpu, gpu->out);
    for (int i = 0; i < N; i++) {
        int sum = 0;
        for (int peer = 0; peer < MAX_RANKS; peer++) sum += ranks >> peer & 1 ? value(peer, i) : 0;
        CHECK(host[i] == sum);
    }
    CHECK(host[N] == -7);
}

static inline unsigned everyone(void) { return (1u << size) - 1; }

/* Checks that `comm` works, and has those of the job's ranks, with this one at `place`. */
static inline void check_members(Gpu *gpu, ncclComm_t comm, unsigned ranks, int place) {
    int count, own, device;
    OK(ncclCommCount(comm, &count) || ncclCommUserRank(comm, &own) || ncclCommCuDevice(comm, &device));
    CHECK(count == __builtin_popcount(ranks) && own == place && device == gpu->device);
    fill(gpu, rank);
    OK(ncclAllReduce(gpu->in, gpu->out, N, ncclInt32, ncclSum, comm, gpu->stream));
    check_sum(gpu, ranks);
}

static inline void check_is_held(Gpu *gpu) {
    usleep(200000);
    CHECK(cuStreamQuery(gpu->stream) == CUDA_NOT_READY);
}

static inline void check_is_no_result(Gpu *gpu, int count) {
    download(gpu, gpu->out);
    for (int i = 0; i < count; i++) CHECK(host[i] == -1);
}
