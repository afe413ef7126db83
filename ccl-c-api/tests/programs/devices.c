/* ccl_rs.h on the caller's own queue and device memory, as 2 ranks. It is built for one of OPENCL, CUDA and
 * LEVEL_ZERO, each of which gives open_device, upload and download. Only download waits. */
#include <ccl_rs.h>
#define LAST_ERROR ccl_rs_last_error()
#include "check.h"

enum { N = 1001, THIRD = N * sizeof(int) };
static int host[3 * N];
static void *buffer;

#if defined OPENCL
#define CL_TARGET_OPENCL_VERSION 200
#include <CL/cl.h>

static cl_command_queue commands;

static ccl_rs_queue open_device(void) {
    cl_platform_id platform;
    cl_device_id device;
    OK(clGetPlatformIDs(1, &platform, NULL));
    OK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    commands = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    buffer = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof host, NULL, NULL);
    return (ccl_rs_queue)CCL_RS_OPENCL_QUEUE(commands);
}

static void upload(void) { OK(clEnqueueWriteBuffer(commands, buffer, CL_FALSE, 0, sizeof host, host, 0, NULL, NULL)); }
static void download(void) { OK(clEnqueueReadBuffer(commands, buffer, CL_TRUE, 0, sizeof host, host, 0, NULL, NULL)); }

#elif defined CUDA
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuStreamCreate(void **, unsigned);
int cuMemAlloc_v2(void **, size_t), cuMemcpyAsync(void *, void *, size_t, void *), cuStreamSynchronize(void *);

static void *stream;

static ccl_rs_queue open_device(void) {
    void *context;
    OK(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context));
    OK(cuStreamCreate(&stream, 0) || cuMemAlloc_v2(&buffer, sizeof host));
    return (ccl_rs_queue)CCL_RS_CUDA_QUEUE(stream);
}

static void upload(void) { OK(cuMemcpyAsync(buffer, host, sizeof host, stream)); }
static void download(void) { OK(cuMemcpyAsync(host, buffer, sizeof host, stream) || cuStreamSynchronize(stream)); }

#elif defined LEVEL_ZERO
typedef struct {
    int type;
    void *next;
    unsigned fields[5];
} descriptor;

int zeInit(int), zeDriverGet(unsigned *, void **), zeDeviceGet(void *, unsigned *, void **);
int zeContextCreate(void *, descriptor *, void **), zeCommandListCreateImmediate(void *, void *, descriptor *, void **);
int zeMemAllocDevice(void *, descriptor *, size_t, size_t, void *, void **), zeCommandListReset(void *);
int zeCommandListAppendMemoryCopy(void *, void *, void *, size_t, void *, unsigned, void *);
int zeCommandListHostSynchronize(void *, uint64_t);

static void *list;

static ccl_rs_queue open_device(void) {
    descriptor of_context = {0xd, NULL, {0}}, asynchronous = {0xe, NULL, {0, 0, 0, 2, 0}}, of_memory = {0x15, NULL, {0}};
    void *driver, *device, *context;
    unsigned one = 1;
    OK(zeInit(1) || zeDriverGet(&one, &driver) || zeDeviceGet(driver, &one, &device));
    OK(zeContextCreate(driver, &of_context, &context));
    OK(zeCommandListCreateImmediate(context, device, &asynchronous, &list) || zeCommandListReset(list));
    OK(zeMemAllocDevice(context, &of_memory, sizeof host, 64, device, &buffer));
    return (ccl_rs_queue)CCL_RS_LEVEL_ZERO_QUEUE(context, device, list);
}

static void upload(void) { OK(zeCommandListAppendMemoryCopy(list, buffer, host, sizeof host, NULL, 0, NULL)); }

static void download(void) {
    OK(zeCommandListAppendMemoryCopy(list, host, buffer, sizeof host, NULL, 0, NULL));
    OK(zeCommandListHostSynchronize(list, UINT64_MAX));
}
#endif

#ifndef OPENCL
/* Each rank's part is its second third, so that it starts inside an allocation. Rank 1's is one element shorter. */
static void windows(ccl_rs_comm *comm, const ccl_rs_queue *queue) {
    ccl_rs_device_window *made, *registered;
    char *own = (char *)buffer + THIRD;
    void *part;
    int peer = 1 - rank, done;
    for (int i = 0; i < 3 * N; i++) host[i] = value(rank, i);
    upload();
    OK(ccl_rs_device_window_create(comm, THIRD, queue, &made));
    OK(ccl_rs_device_window_register(comm, own, THIRD - rank * sizeof(int), queue, &registered));
    OK(ccl_rs_device_window_part(registered, rank, &part));
    CHECK(part == own);
    CHECK(ccl_rs_device_window_put(registered, buffer, THIRD, 1, 0, queue) == CCL_RS_INVALID_ARGUMENT);
    CHECK(ccl_rs_device_window_signal(made, peer, NULL) == CCL_RS_INVALID_ARGUMENT);
    OK(ccl_rs_device_window_test(made, peer, queue, &done));
    CHECK(!done);

    // The first third goes to the peer's new part, and comes back into the last. The second is swapped in part.
    OK(ccl_rs_barrier(comm, queue, NULL));
    OK(ccl_rs_device_window_put(made, buffer, THIRD, peer, 0, queue));
    OK(ccl_rs_device_window_put(registered, buffer, 2 * sizeof(int), peer, sizeof(int), queue));
    OK(ccl_rs_device_window_signal(made, peer, queue) || ccl_rs_device_window_wait(made, peer, queue));
    OK(ccl_rs_device_window_get(made, own + THIRD, THIRD, rank, 0, queue));
    download();
    for (int i = 0; i < N; i++) {
        CHECK(host[N + i] == (i == 1 || i == 2 ? value(peer, i - 1) : value(rank, N + i)));
        CHECK(host[2 * N + i] == value(peer, i));
    }
    OK(ccl_rs_device_window_destroy(made) || ccl_rs_device_window_destroy(registered));
}
#endif

int main(void) {
    ccl_rs_comm *comm;
    ccl_rs_request *request;
    OK(ccl_rs_init(NULL, &comm) || ccl_rs_comm_rank(comm, &rank) || ccl_rs_comm_size(comm, &size));
    ccl_rs_queue queue = open_device();
    for (int i = 0; i < 3 * N; i++) host[i] = value(rank, i);
    upload();

    // The sum of the first third goes to the second, and from there to the other rank's last.
    queue.output_offset = THIRD;
    OK(ccl_rs_allreduce(comm, buffer, buffer, N, CCL_RS_I32, CCL_RS_SUM, &queue, NULL));
    queue.input_offset = THIRD, queue.output_offset = 2 * THIRD;
    OK(ccl_rs_group_start());
    OK(ccl_rs_send(comm, buffer, N, CCL_RS_I32, 1 - rank, 0, &queue, NULL));
    OK(ccl_rs_recv(comm, buffer, N, CCL_RS_I32, 1 - rank, 0, &queue, &request));
    OK(ccl_rs_group_end());
    download();
    OK(ccl_rs_request_wait(request, NULL));
    for (int i = 0; i < 3 * N; i++) CHECK(host[i] == (i < N ? value(rank, i) : sum_of_values(i % N)));

    // The counts of a v call are copied.
    size_t counts[] = {N, 1};
    queue.input_offset = 0, queue.output_offset = THIRD;
    OK(ccl_rs_allgatherv(comm, buffer, buffer, counts, CCL_RS_I32, &queue, NULL));
    counts[0] = counts[1] = 0;
    download();
    for (int i = 0; i <= N; i++) CHECK(host[N + i] == value(i / N, i % N));

    CHECK(ccl_rs_allreduce(comm, buffer, buffer, 1 << 28, CCL_RS_I32, CCL_RS_SUM, &queue, NULL) == CCL_RS_INVALID_ARGUMENT);
    OK(ccl_rs_barrier(comm, &queue, &request) || ccl_rs_request_wait(request, NULL));

#ifndef OPENCL
    queue.output_offset = 0;
    windows(comm, &queue);
#endif

    // A mismatch frees the queue. It comes from the request, the query and the next call.
    ccl_rs_comm *other;
    OK(ccl_rs_comm_duplicate(comm, &other));
    ccl_rs_status status = ccl_rs_allreduce(other, buffer, buffer, N - rank, CCL_RS_I32, CCL_RS_SUM, &queue, &request);
    download();
    FAILS(status ? status : ccl_rs_request_wait(request, NULL), CCL_RS_MISMATCH, "1000");
    FAILS(ccl_rs_comm_check(other), CCL_RS_MISMATCH, "1001");
    FAILS(ccl_rs_barrier(other, &queue, NULL), CCL_RS_MISMATCH, "rank 1");
    OK(ccl_rs_comm_close(comm));
    return 0;
}
