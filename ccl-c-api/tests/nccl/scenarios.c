/* NCCL's API, as its users call it. */
#include "rig.h"
#include <signal.h>
#include <stdint.h>

/* Makes a call on fresh buffers, and checks the first `count` elements of `buffer`, as a function of i. */
#define GIVES(call, buffer, count, expected)                              \
    do {                                                                  \
        fill(&gpu, rank);                                                 \
        OK(call);                                                         \
        download(&gpu, buffer);                                           \
        for (int i = 0; i < (count); i++) CHECK(host[i] == (expected));   \
        CHECK(buffer != gpu.out || host[count] == -7);                    \
    } while (0)

static void collectives(void) {
    ncclComm_t comm;
    Gpu gpu = join(&comm);
    int *in = gpu.in, *out = gpu.out, root = size - 1, is_root = rank == root;
    void *stream = gpu.stream;

    GIVES(ncclAllReduce(in, out, N, ncclInt32, ncclSum, comm, stream), out, N, sum_of_values(i));
    GIVES(ncclAllReduce(in, in, N, ncclInt32, ncclMax, comm, stream), in, N, value(size - 1, i));
    GIVES(ncclAllReduce(in, out, N, ncclInt32, ncclMin, comm, stream), out, N, value(0, i));
    GIVES(ncclAllReduce(in, out, N, ncclInt32, ncclAvg, comm, stream), out, N, sum_of_values(i) / size);
    GIVES(ncclAllReduce(NULL, NULL, 0, ncclInt32, ncclProd, comm, stream), out, 0, 0);
    GIVES(ncclReduce(in, is_root ? out : NULL, N, ncclInt32, ncclSum, root, comm, stream), out, is_root * N, sum_of_values(i));
    GIVES(ncclReduceScatter(in, out, N, ncclInt32, ncclSum, comm, stream), out, N, sum_of_values(rank * N + i));
    GIVES(ncclBroadcast(is_root ? in : NULL, out, N, ncclInt32, root, comm, stream), out, N, value(root, i));
    GIVES(ncclBcast(in, N, ncclInt32, root, comm, stream), in, N, value(root, i));
    GIVES(ncclAllGather(in, out, N, ncclInt32, comm, stream), out, size * N, value(i / N, i % N));
    GIVES(ncclAllGather(in + rank * N, in, N, ncclInt32, comm, stream), in, size * N, value(i / N, i));
    GIVES(ncclAlltoAll(in, out, N, ncclInt32, comm, stream), out, size * N, value(i / N, rank * N + i % N));
    GIVES(ncclGather(in, out, N, ncclInt32, root, comm, stream), out, is_root * size * N, value(i / N, i % N));
    GIVES(ncclScatter(in, out, N, ncclInt32, root, comm, stream), out, N, value(root, rank * N + i));
    // The default stream is that of the communicator's device, whichever is current.
    GIVES(cuCtxSetCurrent(NULL) || ncclAllReduce(in, out, N, ncclInt32, ncclSum, comm, NULL) ||
              cuCtxSetCurrent(gpu.context) || cuStreamSynchronize(NULL),
          out, N, sum_of_values(i));

    fill(&gpu, rank);
    OK(ncclGroupStart());
    for (int peer = 0; peer < size; peer++) {
        OK(ncclGroupStart() || ncclRecv(out + peer * N, N, ncclInt32, peer, comm, stream));
        OK(ncclSend(in + peer * N, N, ncclInt32, peer, comm, stream) || ncclGroupEnd());
    }
    OK(ncclGroupEnd());
    download(&gpu, out);
    for (int i = 0; i < size * N; i++) CHECK(host[i] == value(i / N, rank * N + i % N));

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 32, 0)
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    float milliseconds;
    OK(cuEventCreate(&config.launchCompletionEvent, 0));
    GIVES(ncclReduceConfig(in, out, N, ncclInt32, ncclMin, root, comm, stream, &config), out, is_root * N, value(0, i));
    OK(cuEventElapsedTime(&milliseconds, config.launchCompletionEvent, config.launchCompletionEvent));
    GIVES(ncclScatterConfig(in, out, N, ncclInt32, root, comm, stream, NULL), out, N, value(root, rank * N + i));
#endif

    void *graph, *executable;
    OK(cuStreamBeginCapture_v2(stream, 0) || ncclAllReduce(in, out, N, ncclInt32, ncclSum, comm, stream));
    OK(ncclGroupStart() || ncclSend(out, N, ncclInt32, (rank + 1) % size, comm, stream));
    OK(ncclRecv(out + N, N, ncclInt32, (rank + root) % size, comm, stream) || ncclGroupEnd());
    OK(cuStreamEndCapture(stream, &graph) || cuGraphInstantiateWithFlags(&executable, graph, 0));
    for (int replay = 0; replay < 3; replay++) GIVES(cuGraphLaunch(executable, stream), out, 2 * N, sum_of_values(i % N));
    OK(cuGraphExecDestroy(executable) || cuGraphDestroy(graph));
    OK(ncclCommFinalize(comm) || ncclCommDestroy(comm) || ncclMemFree(in) || ncclMemFree(out));
}

/* The bits of a whole number that the type holds exactly. */
static uint64_t encode(ncclDataType_t type, uint64_t whole) {
    static const int fraction_bits[] = {10, 23, 52, 7, 3, 2}, bias[] = {15, 127, 1023, 127, 7, 15};
    if (type < ncclFloat16) return whole;
    int exponent = 63 - __builtin_clzll(whole), bits = fraction_bits[type - ncclFloat16];
    return ((uint64_t)(exponent + bias[type - ncclFloat16] - 1) << bits) + (whole << bits >> exponent);
}

static void check_reduces(Gpu *gpu, ncclComm_t comm, ncclDataType_t type, ncclRedOp_t op, uint64_t own, uint64_t expected) {
    uint64_t bits = encode(type, own), result = 0, zero = 0;
    upload(gpu, gpu->in, &bits, sizeof bits);
    upload(gpu, gpu->out, &zero, sizeof zero);
    OK(ncclAllReduce(gpu->in, gpu->out, 1, type, op, comm, gpu->stream));
    upload(gpu, &result, gpu->out, sizeof result);
    CHECK(result == encode(type, expected));
}

static void types(void) {
    ncclComm_t comm;
    Gpu gpu = join(&comm);
    for (ncclDataType_t type = 0; type < ncclNumTypes; type++) {
        check_reduces(&gpu, comm, type, ncclSum, rank == 0 ? 2 : 1, size + 1);
        check_reduces(&gpu, comm, type, ncclProd, rank < 2 ? 2 + rank : 1, 6);
        check_reduces(&gpu, comm, type, ncclAvg, rank == 0 ? size + 2 : 2, 3);
        // Each rank has a factor of its own. One on the device is read only when the call runs.
        uint64_t factor = encode(type, rank == 1 ? 3 : 1);
        ncclRedOp_t on_host, on_device;
        OK(ncclRedOpCreatePreMulSum(&on_host, &factor, type, ncclScalarHostImmediate, comm));
        OK(ncclRedOpCreatePreMulSum(&on_device, gpu.in + 2, type, ncclScalarDevice, comm));
        upload(&gpu, gpu.in + 2, &factor, sizeof factor);
        check_reduces(&gpu, comm, type, on_host, 2, 2 * size + 4);
        check_reduces(&gpu, comm, type, on_device, 2, 2 * size + 4);
        OK(ncclRedOpDestroy(on_host, comm) || ncclRedOpDestroy(on_device, comm));
    }
    // The sum of an average wraps: to -2 in a signed type, and to 2 less than its range in an unsigned one.
    for (ncclDataType_t type = ncclInt8; type <= ncclUint64; type++) {
        uint64_t ones = ~0ull >> (type <= ncclUint8 ? 56 : type <= ncclUint32 ? 32 : 0), is_signed = type % 2 == 0;
        uint64_t largest = ones >> is_signed, average = is_signed ? -2 / size & ones : (ones - 1) / size;
        check_reduces(&gpu, comm, type, ncclAvg, rank < 2 ? largest : 0, average);
    }
    OK(ncclCommDestroy(comm));
}

ncclResult_t ncclDevCommCreate(ncclComm_t, const void *, void *);

/* The test cuts this out of nccl_device/host.h, whose rest needs the CUDA toolkit. */
#ifdef PROPERTIES
typedef int ncclGinType_t, ncclGinConnectionType_t;
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
#include PROPERTIES
ncclResult_t ncclCommQueryProperties(ncclComm_t, ncclCommProperties_t *);
#endif

static void pinned_memory(void) {
    ncclComm_t comm;
    Gpu gpu = join(&comm);
    int *registered = aligned_alloc(4096, 1 << 16);
    OK(cuMemHostAlloc((void **)&gpu.in, sizeof host, 0) || cuMemHostRegister_v2(registered, 1 << 16, 0));
    int *in = gpu.in, *out = gpu.out = registered, next = (rank + 1) % size, previous = (rank + size - 1) % size;

    GIVES(ncclAllReduce(in, out, N, ncclInt32, ncclSum, comm, gpu.stream) || cuStreamSynchronize(gpu.stream), out, N, sum_of_values(i));
    GIVES(ncclAllGather(out, in, 1, ncclInt32, comm, gpu.stream) || cuStreamSynchronize(gpu.stream), in, size, -7);
    GIVES(ncclGroupStart() || ncclSend(in, N, ncclInt32, next, comm, gpu.stream) ||
              ncclRecv(out, N, ncclInt32, previous, comm, gpu.stream) || ncclGroupEnd() || cuStreamSynchronize(gpu.stream),
          out, N, value(previous, i));
    FAILS(ncclBcast(in, 1 << 28, ncclInt32, 0, comm, gpu.stream), ncclInvalidArgument, "past its allocation");
    OK(ncclCommDestroy(comm));
}

static void refusals(void) {
    ncclComm_t comm, other;
    Gpu gpu = join(&comm);
    int *in = gpu.in, *out = gpu.out;
    FAILS(ncclAllReduce(in, out, N, ncclNumTypes, ncclSum, comm, NULL), ncclInvalidArgument, "no ncclDataType_t");
    FAILS(ncclAllReduce(in, out, N, ncclInt32, ncclNumOps, comm, NULL), ncclInvalidArgument, "redop 5");
    FAILS(ncclAllReduce(host, out, N, ncclInt32, ncclSum, comm, NULL), ncclInvalidArgument, "not CUDA device memory");
    FAILS(ncclBcast(in, N, ncclInt32, size, comm, NULL), ncclInvalidArgument, "root is");
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "unbalanced");
    FAILS(ncclDevCommCreate(comm, NULL, NULL), ncclInvalidUsage, "device API");
    FAILS(ncclMemFree(host), ncclInvalidArgument, "not from ncclMemAlloc");
    FAILS(ncclCommShrink(comm, &rank, 1, &other, NULL, 0), ncclInvalidArgument, "only other ranks");
    ncclUniqueId id = {{0}};
    ncclConfig_t config = {0};
    FAILS(ncclCommInitRank(&other, 1, id, 0), ncclInvalidArgument, "not a unique id");
    OK(ncclGetUniqueId(&id));
    FAILS(ncclCommInitRank(&other, 1, id, 1), ncclInvalidArgument, "rank is 1");
    FAILS(ncclCommInitRankConfig(&other, 1, id, 0, &config), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");

    // No call of a group runs if one is refused, or if the group is only simulated.
    OK(ncclGroupStart() || ncclAllReduce(in, out, N, ncclInt32, ncclSum, comm, gpu.stream));
    FAILS(ncclSend(in, N, ncclInt32, 0, NULL, gpu.stream), ncclInvalidArgument, "communicator is null");
    FAILS(ncclGroupEnd(), ncclInvalidArgument, "communicator is null");
    OK(ncclGroupStart() || ncclAllReduce(in, out, N, ncclInt32, ncclSum, comm, gpu.stream));
    FAILS(ncclGroupSimulateEnd(NULL), ncclInvalidUsage, "estimate");
    download(&gpu, out);
    CHECK(host[0] == -7);

#ifdef PROPERTIES
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    properties.deviceApiSupport = properties.hostRmaSupport = properties.cftSupport = true;
    OK(ncclCommQueryProperties(comm, &properties));
    CHECK(properties.rank == rank && properties.nRanks == size && properties.cudaDev == gpu.device);
    CHECK(!properties.deviceApiSupport && !properties.hostRmaSupport && !properties.cftSupport);
    CHECK(properties.nLsaTeams == size && properties.commHash != 0 && properties.size == sizeof properties);
#endif

    void *registration;
    ncclWindow_t window;
    OK(ncclCommRegister(comm, in, sizeof host, &registration));
    OK(ncclCommWindowRegister(comm, out, sizeof host, &window, NCCL_WIN_COLL_SYMMETRIC));
    check_members(&gpu, comm, everyone(), rank);
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 0)
    void *address;
    CHECK(ncclWinGetUserPtr(comm, window, &address) == ncclSuccess && address == out);
#endif
    OK(ncclCommDeregister(comm, registration) || ncclCommWindowDeregister(comm, window));
    FAILS(ncclCommDeregister(comm, registration), ncclInvalidArgument, "not registered");
    OK(ncclCommDestroy(comm) || ncclCommDestroy(NULL) || ncclCommAbort(NULL));
    FAILS(ncclCommDestroy(comm), ncclInvalidArgument, "destroyed already");
}

static void without_blocking(void) {
    ncclUniqueId ids[3];
    ncclComm_t comm, lonely, halves[2];
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    int *has_returned = shared_memory(sizeof(int));
    Gpu gpu = start(ids, 3);

    // The others come only once rank 0 is back from its call.
    while (rank > 0 && !__atomic_load_n(has_returned, __ATOMIC_SEQ_CST)) usleep(1000);
    ncclResult_t result = ncclCommInitRankScalable(&comm, size, rank, 2, ids, &config);
    if (rank == 0) {
        CHECK(result == ncclInProgress && state(comm) == ncclInProgress);
        FAILS(ncclBcast(gpu.in, N, ncclInt32, 0, comm, NULL), ncclInvalidUsage, "not ready");
        CHECK(ncclCommInitRankConfig(&lonely, 2, ids[2], 0, &config) == ncclInProgress);
        usleep(100000);
        OK(ncclCommAbort(lonely));
        __atomic_store_n(has_returned, 1, __ATOMIC_SEQ_CST);
    }
    OK(wait_while(comm, ncclInProgress));
    check_members(&gpu, comm, everyone(), rank);

    OK(ncclGroupStart() || ncclCommSplit(comm, rank % 2, -rank, &halves[0], NULL));
    OK(ncclCommSplit(comm, rank == 0 ? NCCL_SPLIT_NOCOLOR : 5, 0, &halves[1], NULL));
    result = ncclGroupEnd();
    CHECK(result == ncclSuccess || result == ncclInProgress);
    OK(wait_while(comm, ncclInProgress));
    check_members(&gpu, halves[0], everyone() & 0x55 << rank % 2, (size - 1 - rank) / 2);
    rank == 0 ? CHECK(halves[1] == NULL) : check_members(&gpu, halves[1], everyone() - 1, rank - 1);
    result = ncclCommFinalize(comm);
    CHECK(result == ncclSuccess || result == ncclInProgress);
    OK(wait_while(comm, ncclInProgress) || ncclCommDestroy(comm) || ncclCommDestroy(halves[0]) || ncclCommDestroy(halves[1]));
}

static void one_thread(void) {
    size = number("RANKS", 2);
    Gpu gpus[MAX_RANKS];
    ncclComm_t comms[3][MAX_RANKS];
    int devices[MAX_RANKS];
    ncclUniqueId id;
    for (int r = 0; r < size; r++) gpus[r] = open_gpu(r), devices[r] = gpus[r].device;
    OK(ncclCommInitAll(comms[0], size, devices) || ncclGetUniqueId(&id) || ncclGroupStart());
    for (int r = 0; r < size; r++) OK(cuCtxSetCurrent(gpus[r].context) || ncclCommInitRank(&comms[1][r], size, id, r));
    OK(ncclGroupEnd() || ncclGroupStart());
    for (int r = 0; r < size; r++) OK(ncclCommSplit(comms[1][r], 0, 0, &comms[2][r], NULL));
    OK(ncclGroupEnd());
    for (int c = 0; c < 3; c++) {
        for (int r = 0; r < size; r++) fill(&gpus[r], r);
        OK(ncclGroupStart());
        for (int r = 0; r < size; r++) OK(ncclAllReduce(gpus[r].in, gpus[r].out, N, ncclInt32, ncclSum, comms[c][r], gpus[r].stream));
        OK(ncclGroupEnd());
        for (int r = 0; r < size; r++) check_sum(&gpus[r], everyone());
    }
    // An abort does not wait for the calls of another communicator, which would never end.
    for (int c = 0; c < 2; c++) OK(ncclAllReduce(gpus[c].in, gpus[c].out, N, ncclInt32, ncclSum, comms[c][c], gpus[c].stream));
    for (int r = 0; r < size; r++) OK(ncclCommAbort(comms[0][r]));
    for (int r = 0; r < size; r++) OK(ncclCommRevoke(comms[1][r], NCCL_REVOKE_DEFAULT) || state(comms[1][r]));
    check_is_no_result(&gpus[1], N);
    FAILS(ncclBcast(gpus[0].in, N, ncclInt32, 0, comms[1][0], NULL), ncclInvalidUsage, "revoked");
    for (int r = 0; r < size; r++) OK(ncclCommDestroy(comms[1][r]));
    for (int r = 0; r < size; r++) OK(ncclCommFinalize(comms[2][r]) || ncclCommDestroy(comms[2][r]));
}

static void shrink_and_grow(void) {
    ncclUniqueId ids[2];
    ncclComm_t comm, shrunk = NULL, again = NULL;
    Gpu gpu = start(ids, 2);
    int last = size - 1;
    OK(ncclCommInitRank(&comm, size, ids[0], rank));
    // The excluded rank lives, and the old communicator goes on working.
    if (rank != last) {
        OK(ncclCommShrink(comm, &last, 1, &shrunk, NULL, NCCL_SHRINK_DEFAULT));
        OK(ncclCommShrink(comm, &last, 1, &again, NULL, NCCL_SHRINK_DEFAULT));
        check_members(&gpu, again, everyone() >> 1, rank);
    }
    check_members(&gpu, comm, everyone(), rank);
    // Programs also end with an abort, which must not fail a slower rank.
    if (rank == last) OK(ncclCommAbort(comm));
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 0)
    ncclComm_t grown;
    OK(ncclCommGrow(shrunk, size, rank == 0 || rank == last ? &ids[1] : NULL, rank == last ? rank : -1, &grown, NULL));
    check_members(&gpu, grown, everyone(), rank);
    OK(ncclCommDestroy(grown));
#endif
    if (rank != last) OK(state(comm) || ncclCommFinalize(comm) || ncclCommDestroy(comm));
    OK(ncclCommDestroy(shrunk) || ncclCommDestroy(again));
}

static void killed(void) {
    ncclComm_t comm, shrunk;
    int *queued = shared_memory(sizeof(int)), victim = 1, status;
    Gpu gpu = join(&comm);
    check_members(&gpu, comm, everyone(), rank);
    while (rank == victim && __atomic_load_n(queued, __ATOMIC_SEQ_CST) < size - 1) usleep(1000);
    if (rank == victim) raise(SIGKILL);
    ncclResult_t result = ncclAllReduce(gpu.in, gpu.out, N, ncclInt32, ncclSum, comm, gpu.stream);
    __atomic_fetch_add(queued, 1, __ATOMIC_SEQ_CST);
    OK(result);
    FAILS(wait_while(comm, ncclSuccess), ncclRemoteError, "rank 1 ");
    if (rank == 0) CHECK(wait(&status) > 0 && WTERMSIG(status) == SIGKILL);
    check_is_held(&gpu);
    OK(ncclCommShrink(comm, &victim, 1, &shrunk, NULL, NCCL_SHRINK_ABORT) || state(comm));
    check_is_no_result(&gpu, N);
    OK(ncclCommDestroy(comm));
    check_members(&gpu, shrunk, everyone() - 2, rank - (rank > victim));
    OK(ncclCommDestroy(shrunk));
}

/* Gives whether this rank's call was queued. A late rank learns of the mismatch from the call itself. */
static int disagree(Gpu *gpu, ncclComm_t comm) {
    ncclResult_t result = ncclAllReduce(gpu->in, gpu->out, N - (rank == 1), ncclInt32, ncclSum, comm, gpu->stream);
    CHECK(result == ncclSuccess || (result == ncclInvalidUsage && size > 2));
    return result == ncclSuccess;
}

static void mismatch(void) {
    ncclComm_t comm;
    Gpu gpu = join(&comm);
    int is_queued = disagree(&gpu, comm);
    FAILS(wait_while(comm, ncclSuccess), ncclInvalidUsage, "1000 on rank 1");
    FAILS(ncclBcast(gpu.in, N, ncclInt32, 0, comm, gpu.stream), ncclInvalidUsage, "1000 on rank 1");
    if (is_queued) check_is_held(&gpu);
    OK(ncclCommAbort(comm));
    if (is_queued) check_is_no_result(&gpu, N - 1);
}

/* On 2 ranks. Rank 1 never asks for the error, and is ended. Rank 0 has asked, so it may take its time. */
static void never_asked(void) {
    ncclComm_t comm;
    int status;
    Gpu gpu = join(&comm);
    disagree(&gpu, comm);
    if (rank == 1) cuStreamSynchronize(gpu.stream), _exit(0);
    CHECK(wait_while(comm, ncclSuccess) == ncclInvalidUsage);
    CHECK(wait(&status) > 0 && WEXITSTATUS(status) == 1);
    sleep(1);
    check_is_held(&gpu);
    OK(ncclCommAbort(comm));
}

// Older headers lack the name.
#if NCCL_VERSION_CODE < NCCL_VERSION(2, 32, 0)
#define ncclTimeout 8
#endif

/* On 2 ranks, with CCL_TIMEOUT. A program that never polls gets the error of its last call from the destroy. */
static void late(void) {
    ncclUniqueId id;
    ncclComm_t comm;
    int *steps = shared_memory(sizeof(int));
    Gpu gpu = start(&id, 1);
    __atomic_fetch_add(steps, 1, __ATOMIC_SEQ_CST);
    while (__atomic_load_n(steps, __ATOMIC_SEQ_CST) < 2) usleep(1000);
    OK(ncclCommInitRank(&comm, size, id, rank));
    if (rank == 0) {
        OK(ncclAllReduce(gpu.in, gpu.out, N, ncclInt32, ncclSum, comm, gpu.stream));
        FAILS(ncclCommDestroy(comm), ncclTimeout, "rank 1");
        check_is_no_result(&gpu, N);
        __atomic_fetch_add(steps, 1, __ATOMIC_SEQ_CST);
    }
    while (__atomic_load_n(steps, __ATOMIC_SEQ_CST) < 3) usleep(1000);
}

__attribute__((weak)) ncclResult_t ncclCommSetWire(ncclComm_t, const char *);

/* On 2 ranks that share no memory. */
static void narrow_wire(void) {
    ncclComm_t comm;
    Gpu gpu = join(&comm);
    static float values[ALL];
    FAILS(ncclCommSetWire(comm, "f4"), ncclInvalidArgument, "f4");
    for (int is_narrow = 0; is_narrow < 2; is_narrow++) {
        for (int i = 0; i < ALL; i++) values[i] = 1 + 0x1p-12;
        upload(&gpu, gpu.in, values, sizeof values);
        OK(ncclCommSetWire(comm, is_narrow ? "bf16" : "exact"));
        OK(ncclAllReduce(gpu.in, gpu.out, ALL, ncclFloat32, ncclSum, comm, gpu.stream));
        upload(&gpu, values, gpu.out, sizeof values);
        for (int i = 0; i < ALL; i++) CHECK(values[i] == (is_narrow ? 2 : 2 + 0x1p-11));
    }
    OK(ncclCommDestroy(comm));
}

static void one_sum(void) {
    ncclComm_t comm;
    Gpu gpu = join(&comm);
    check_members(&gpu, comm, everyone(), rank);
    OK(ncclCommDestroy(comm));
}

int main(int argc, char **argv) {
    SCENARIO(collectives);
    SCENARIO(types);
    SCENARIO(pinned_memory);
    SCENARIO(refusals);
    SCENARIO(without_blocking);
    SCENARIO(one_thread);
    SCENARIO(shrink_and_grow);
    SCENARIO(killed);
    SCENARIO(mismatch);
    SCENARIO(never_asked);
    SCENARIO(late);
    SCENARIO(narrow_wire);
    SCENARIO(one_sum);
    return 2;
}
