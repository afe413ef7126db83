/* oneapi/ccl.h, where it goes beyond what same_results.cpp can compare with Intel's library. */
#include <oneapi/ccl.h>
#define LAST_ERROR onecclGetLastError(NULL)
#include "check.h"
#include "hurried_clock.h"

#include <pthread.h>

enum { RANKS = 3, N = 1001, ALL = RANKS * N };
static const onecclDataType_t i32 = onecclInt32;
static onecclComm_t comm;
static int in[ALL], out[ALL];

static void join(void) {
    onecclUniqueId id;
    onecclConfig_t zeroed = {0};
    if (size == 1) fork_ranks(RANKS);
    if (rank == 0) OK(onecclGetUniqueId(&id));
    share(&id, sizeof id);
    OK(onecclCommInitRankConfig(&comm, size, id, rank, &zeroed));
    for (size_t i = 0; i < ALL; i++) in[i] = value(rank, i);
}

static void newer_calls(void) {
    join();
    OK(onecclScatter(in, out, N, i32, 1, comm, NULL));
    for (int i = 0; i < N; i++) CHECK(out[i] == value(1, rank * N + i));

    const size_t by_rank[] = {0, 1, 2}, mine[] = {rank, rank, rank};
    OK(onecclAllToAllV(in, by_rank, out, mine, i32, comm, NULL));
    for (int i = 0; i < 3 * rank; i++) CHECK(out[i] == value(i / rank, rank - 1 + i % rank));

    // As PyTorch does: sends to itself, and an operator that is destroyed while its call is still kept.
    onecclRedOp_t op;
    int factor = -rank, total;
    OK(onecclRedOpCreatePreMulSum(&op, &factor, i32, onecclScalarHostImmediate, comm));
    OK(onecclGroupStart());
    for (int peer = 0; peer < size; peer++) {
        OK(onecclSend(in + peer * N, N, i32, peer, comm, NULL));
        OK(onecclRecv(out + peer * N, N, i32, peer, comm, NULL));
    }
    OK(onecclAllReduce(in, &total, 1, i32, op, comm, NULL));
    OK(onecclRedOpDestroy(op, comm));
    OK(onecclGroupEnd());
    for (int i = 0; i < ALL; i++) CHECK(out[i] == value(i / N, rank * N + i % N));
    CHECK(total == -value(1, 0) - 2 * value(2, 0));

    uint16_t half = 0x3F00, bits = rank ? 0x4000 : 0x3F80;
    OK(onecclRedOpCreatePreMulSum(&op, &half, onecclBfloat16, onecclScalarHostImmediate, comm));
    OK(onecclAllReduce(&bits, &bits, 1, onecclBfloat16, op, comm, NULL));
    CHECK(bits == 0x4020); // (1 + 2 + 2) / 2

    onecclComm_t part;
    OK(onecclCommSplit(comm, rank ? 0 : ONECCL_SPLIT_NOCOLOR, 0, &part, NULL));
    CHECK((part == NULL) == (rank == 0));
    if (part) OK(onecclCommUserRank(part, &total)), CHECK(total == rank - 1);

    void *memory, *registration;
    OK(onecclMemAlloc(&memory, sizeof in));
    OK(onecclCommRegister(comm, memory, sizeof in, &registration));
    OK(onecclBroadcast(in, memory, ALL, i32, 0, comm, NULL));
    CHECK(((int *)memory)[ALL - 1] == value(0, ALL - 1));
    OK(onecclCommDeregister(comm, registration));
    OK(onecclCommDeregister(comm, NULL));
    OK(onecclMemFree(memory));
    OK(onecclCommGetAsyncError(comm));
    OK(onecclCommFinalize(comm));
    // Like PyTorch, this destroys nothing.
}

static int *part_of(onecclWindow_t window, int peer) {
    void *part;
    OK(onecclGetPeerDevicePointer(window, 0, peer, &part));
    return part;
}

/* Two windows overlap in one allocation, and the second starts at another place on each rank. */
static void windows(void) {
    const onecclResult_t bad = onecclInvalidArgument;
    onecclWindow_t whole, inner;
    int *memory;
    void *address;
    join();
    OK(onecclMemAlloc((void **)&memory, sizeof in));
    memcpy(memory, in, sizeof in);
    FAILS(onecclCommWindowRegister(comm, memory, sizeof in + (rank == 1), &whole, 0), bad, rank == 1 ? "past the end" : "rank 1");
    OK(onecclCommWindowRegister(comm, memory, sizeof in, &whole, ONECCL_WINDOW_COLL_SYMMETRIC));
    OK(onecclCommWindowRegister(comm, memory + N + rank, RANKS * sizeof(int), &inner, ONECCL_WINDOW_DEFAULT));
    for (int peer = 0; peer < size; peer++) {
        CHECK(part_of(whole, peer)[ALL - 1] == value(peer, ALL - 1));
        part_of(inner, peer)[rank] = -rank;
    }
    OK(onecclAllReduce(in, out, 1, i32, onecclSum, comm, NULL));
    for (int peer = 0; peer < size; peer++) CHECK(memory[N + rank + peer] == -peer && part_of(whole, peer)[N + peer + 1] == -1);

    OK(onecclGetLocalDevicePointer(inner, 4, &address));
    CHECK(address == memory + N + rank + 1);
    OK(onecclGetLsaDevicePointer(whole, 8, 2, &address));
    CHECK(address == part_of(whole, 2) + 2);
    FAILS(onecclGetPeerDevicePointer(inner, 12, 0, &address), bad, "registered 12 bytes");
    FAILS(onecclGetPeerDevicePointer(inner, 0, 3, &address), bad, "peer is 3");
    FAILS(onecclGetLsaDevicePointer(inner, 0, 3, &address), bad, "has 3 ranks");
    OK(onecclCommWindowDeregister(comm, inner));
    FAILS(onecclGetLocalDevicePointer(inner, 0, &address), bad, "stale");
    CHECK(address == NULL);
    OK(onecclCommWindowDeregister(comm, whole));
    OK(onecclMemFree(memory));
}

/* As PyTorch's XCCL backend does. */
static void float_for_a_bfloat16(void) {
    onecclRedOp_t op;
    float factor = 0.5f;
    OK(onecclCommInitAll(&comm, 1, NULL));
    OK(onecclRedOpCreatePreMulSum(&op, &factor, onecclBfloat16, onecclScalarHostImmediate, comm));
}

static void one_thread_drives_all(void) {
    onecclComm_t comms[RANKS];
    int values[RANKS] = {1, 20, 300};
    void *memory[RANKS];
    onecclWindow_t all_windows[RANKS];
    OK(onecclCommInitAll(comms, RANKS, NULL));
    OK(onecclGroupStart());
    for (int at = 0; at < RANKS; at++) OK(onecclAllReduce(values + at, values + at, 1, i32, onecclSum, comms[at], NULL));
    for (int at = 0; at < RANKS; at++) {
        OK(onecclMemAlloc(memory + at, sizeof(int)));
        *(int *)memory[at] = at;
        OK(onecclCommWindowRegister(comms[at], memory[at], sizeof(int), all_windows + at, ONECCL_WINDOW_DEFAULT));
    }
    OK(onecclGroupEnd());
    for (int at = 0; at < RANKS; at++) {
        CHECK(values[at] == 321 && *part_of(all_windows[at], 2) == 2);
        OK(onecclCommFinalize(comms[at]));
        OK(onecclCommDestroy(comms[at]));
    }
}

static void *abort_soon(void *target) {
    usleep(200000);
    OK(onecclCommAbort(target));
    return NULL;
}

static void watchdog_aborts(void) {
    onecclComm_t pair[2];
    pthread_t watchdog;
    OK(onecclCommInitAll(pair, 2, NULL));
    pthread_create(&watchdog, NULL, abort_soon, pair[0]);
    CHECK(onecclAllReduce(in, out, N, i32, onecclSum, pair[0], NULL) != onecclSuccess);
    pthread_join(watchdog, NULL);
    CHECK(strstr(onecclGetLastError(pair[1]), "aborted"));
    FAILS(onecclCommGetAsyncError(pair[1]), onecclError, "rank 0");
    OK(onecclCommDestroy(pair[0]));
    FAILS(onecclCommDestroy(pair[0]), onecclInvalidArgument, "stale");
}

static void bad_input(void) {
    const onecclResult_t bad = onecclInvalidArgument;
    onecclUniqueId id = {0};
    void *memory;
    fork_ranks(RANKS);
    FAILS(onecclGetUniqueId(NULL), bad, "uniqueId is null");
    FAILS(onecclCommInitRank(&comm, 1, id, 0), bad, "not a unique id");
    OK(onecclGetUniqueId(&id));
    FAILS(onecclCommInitRank(&comm, 2, id, 2), bad, "rank is 2");
    FAILS(onecclCommInitRank(&comm, 2, id, -1), bad, "rank is -1");
    FAILS(onecclCommInitRank(&comm, 0, id, 0), bad, "size is 0");
    FAILS(onecclMemFree(in), bad, "onecclMemAlloc");
    CHECK(onecclMemAlloc(&memory, SIZE_MAX) != onecclSuccess);
    CHECK(*onecclGetErrorString((onecclResult_t)99));

    join();
    FAILS(onecclAllReduce(in, out, 1, i32, onecclSum, NULL, NULL), bad, "communicator is null");
    FAILS(onecclAllReduce(in, NULL, 1, i32, onecclSum, comm, NULL), bad, "output is null");
    FAILS(onecclAllReduce(in, out, 1, (onecclDataType_t)10, onecclSum, comm, NULL), bad, "datatype is 10");
    FAILS(onecclAllReduce(in, out, 1, i32, onecclNumOps, comm, NULL), bad, "redop 5");
    FAILS(onecclReduce(in, out, 1, i32, onecclSum, RANKS, comm, NULL), bad, "root is 3");
    FAILS(onecclRecv(out, 1, i32, -1, comm, NULL), bad, "peer is -1");
    FAILS(onecclAllToAllV(in, NULL, out, NULL, i32, comm, NULL), bad, "send_counts is null");
    FAILS(onecclRedOpDestroy(onecclSum, comm), bad, "redop 0");
    FAILS(onecclCommSplit(comm, -2, 0, (onecclComm_t *)&memory, NULL), bad, "color is -2");
    FAILS(onecclCommDeregister(comm, in), bad, "not registered");
    FAILS(onecclGroupEnd(), onecclInvalidUsage, "unbalanced");
    FAILS(onecclCommWindowRegister(comm, in, 4, &memory, ONECCL_WINDOW_DEFAULT), bad, "onecclMemAlloc");
    FAILS(onecclDevCommCreate(comm, NULL, NULL), onecclNotImplemented, "device-side");

    out[0] = -1;
    OK(onecclGroupStart());
    FAILS(onecclBroadcast(in, out, 1, i32, -1, comm, NULL), bad, "root is -1");
    OK(onecclAllReduce(in, out, 1, i32, onecclSum, comm, NULL));
    OK(onecclCommDestroy(comm));
    FAILS(onecclGroupEnd(), bad, "root is -1");
    CHECK(out[0] == -1);
    FAILS(onecclCommDestroy(comm), bad, "stale");
    FAILS(onecclAllReduce(in, out, 1, i32, onecclSum, comm, NULL), bad, "stale");
    OK(onecclGroupStart());
}

/* Rank 1's second call looks just like the others' first. */
static void refusal_keeps_calls_apart(void) {
    join();
    if (rank == 1) CHECK(onecclAllReduce(in, out, 1, (onecclDataType_t)77, onecclSum, comm, NULL) != onecclSuccess);
    FAILS(onecclAllReduce(in, out, 1, i32, onecclSum, comm, NULL), onecclInvalidUsage, "rank 1");
}

/* Rank 0 never calls, so this ends only by a timeout. */
static void late_rank(void) {
    onecclComm_t pair[2];
    OK(onecclCommInitAll(pair, 2, NULL));
    hurried = 1;
    FAILS(onecclBroadcast(in, out, 1, i32, 0, pair[1], NULL), onecclError, "rank 0");
}

int main(int argc, char **argv) {
    SCENARIO(newer_calls);
    SCENARIO(windows);
    SCENARIO(float_for_a_bfloat16);
    SCENARIO(one_thread_drives_all);
    SCENARIO(watchdog_aborts);
    SCENARIO(bad_input);
    SCENARIO(refusal_keeps_calls_apart);
    SCENARIO(late_rank);
    return 2;
}
