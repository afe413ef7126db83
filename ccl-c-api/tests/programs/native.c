/* ccl_rs.h. */
#include <ccl_rs.h>
#define LAST_ERROR ccl_rs_last_error()
#include "check.h"

#include <pthread.h>
#include <stdatomic.h>

enum { RANKS = 3, N = 1001, ALL = RANKS * N };
static ccl_rs_comm *comm;
static int in[ALL], out[ALL + 1];

static void join(void) {
    ccl_rs_unique_id id;
    if (size == 1) fork_ranks(RANKS);
    if (rank == 0) OK(ccl_rs_unique_id_create(&id));
    share(&id, sizeof id);
    OK(ccl_rs_init_with_id(&id, rank, size, NULL, &comm));
    for (size_t i = 0; i < ALL; i++) in[i] = value(rank, i);
}

/* Makes a call blocking and then through a request. The first `count` elements of out must be as expected. */
#define BOTH(function, count, expected, ...)                                    \
    for (int started = 0; started < 2; started++) {                             \
        ccl_rs_request *request;                                                \
        memset(out, -1, sizeof out);                                            \
        OK(function(comm, __VA_ARGS__, NULL, started ? &request : NULL));       \
        if (started) OK(ccl_rs_request_wait(request, NULL));                    \
        for (int i = 0; i < (count); i++) CHECK(out[i] == (expected));          \
        CHECK(out[count] == -1);                                                \
    }

static void collectives(void) {
    join();
    const ccl_rs_dtype i32 = CCL_RS_I32;
    BOTH(ccl_rs_allreduce, N, sum_of_values(i), in, out, N, i32, CCL_RS_SUM)
    BOTH(ccl_rs_allreduce, N, value(0, i), in, out, N, i32, CCL_RS_MIN)
    BOTH(ccl_rs_allreduce, N, value(1, i), in, out, N, i32, CCL_RS_AVG)
    BOTH(ccl_rs_allreduce, N, value(0, i) ^ value(1, i) ^ value(2, i), in, out, N, i32, CCL_RS_BIT_XOR)
    BOTH(ccl_rs_reduce, rank == 1 ? N : 0, value(2, i), in, out, N, i32, CCL_RS_MAX, 1)
    BOTH(ccl_rs_reduce_scatter, N, sum_of_values(rank * N + i), in, out, N, i32, CCL_RS_SUM)
    BOTH(ccl_rs_broadcast, N, value(2, i), in, out, N, i32, 2)
    BOTH(ccl_rs_allgather, ALL, value(i / N, i % N), in, out, N, i32)
    BOTH(ccl_rs_allgather, 3 * RANKS, value(i / 3, i % 3), in, out, 1, CCL_RS_OPAQUE(12))
    BOTH(ccl_rs_gather, rank == 1 ? ALL : 0, value(i / N, i % N), in, out, N, i32, 1)
    BOTH(ccl_rs_scatter, N, value(1, rank * N + i), in, out, N, i32, 1)
    BOTH(ccl_rs_alltoall, ALL, value(i / N, rank * N + i % N), in, out, N, i32)
    const size_t by_rank[] = {0, 1, 2}, mine[] = {rank, rank, rank};
    BOTH(ccl_rs_allgatherv, 3, i ? value(2, i - 1) : value(1, 0), in, out, by_rank, i32)
    BOTH(ccl_rs_alltoallv, 3 * rank, value(i / rank, rank - 1 + i % rank), in, by_rank, out, mine, i32)
    BOTH(ccl_rs_allreduce, 0, 0, NULL, NULL, 0, i32, CCL_RS_SUM)
    OK(ccl_rs_barrier(comm, NULL, NULL));
    uint64_t calls;
    OK(ccl_rs_comm_completed_calls(comm, &calls));
    CHECK(calls == 31);
    OK(ccl_rs_comm_close(comm));
}

static void count_end(void *ends) { __atomic_add_fetch((int *)ends, 1, __ATOMIC_SEQ_CST); }

/* Rank 1 comes only once rank 0 has found it late, and nobody waits for the call. */
static void notify_and_find_late(void) {
    ccl_rs_request *request;
    int ends = 0, word = 0;
    OK(ccl_rs_comm_find_late(comm));
    if (rank == 1) OK(ccl_rs_recv(comm, &word, 1, CCL_RS_I32, 0, 9, NULL, NULL));
    OK(ccl_rs_barrier(comm, NULL, &request));
    OK(ccl_rs_request_notify(request, count_end, &ends));
    if (rank == 0 && size > 1) {
        while (ccl_rs_comm_find_late(comm) != CCL_RS_TIMEOUT || ccl_rs_last_error_rank() != 1) usleep(1000);
        CHECK(__atomic_load_n(&ends, __ATOMIC_SEQ_CST) == 0);
        OK(ccl_rs_send(comm, &word, 1, CCL_RS_I32, 1, 9, NULL, NULL));
    }
    while (__atomic_load_n(&ends, __ATOMIC_SEQ_CST) == 0) usleep(100);
    OK(ccl_rs_request_notify(request, count_end, &ends));
    CHECK(ends == 2);
    FAILS(ccl_rs_request_notify(request, NULL, NULL), CCL_RS_INVALID_ARGUMENT, "notify is null");
    OK(ccl_rs_request_wait(request, NULL));
}

static void requests_and_groups(void) {
    join();
    notify_and_find_late();
    const int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    ccl_rs_request *receiving, *sending;
    int source = -2, done = 0;
    OK(ccl_rs_recv(comm, out, N, CCL_RS_I32, CCL_RS_ANY_SOURCE, 7, NULL, &receiving));
    OK(ccl_rs_send(comm, in, N, CCL_RS_I32, next, 7, NULL, &sending));
    OK(ccl_rs_request_free(sending));
    while (!done) OK(ccl_rs_request_test(receiving, &done, &source)), usleep(100);
    CHECK(source == previous && out[N - 1] == value(previous, N - 1));
    FAILS(ccl_rs_request_wait(receiving, NULL), CCL_RS_INVALID_ARGUMENT, "request is stale");

    OK(ccl_rs_group_start());
    OK(ccl_rs_recv(comm, out, 1, CCL_RS_I32, next, 0, NULL, &receiving));
    OK(ccl_rs_group_start());
    OK(ccl_rs_send(comm, in, 1, CCL_RS_I32, previous, 0, NULL, NULL));
    for (int i = 1; i < 9; i++) OK(ccl_rs_allreduce(comm, in + i, out + i, 1, CCL_RS_I32, CCL_RS_SUM, NULL, NULL));
    OK(ccl_rs_group_end());
    FAILS(ccl_rs_request_wait(receiving, NULL), CCL_RS_INVALID_USAGE, "before its group has ended");
    OK(ccl_rs_group_end());
    for (int i = 1; i < 9; i++) CHECK(out[i] == sum_of_values(i));
    OK(ccl_rs_request_wait(receiving, &source));
    CHECK(source == next && out[0] == value(next, 0));
    OK(ccl_rs_comm_close(comm));
}

static int add_scaled(void *scale, void *total, const void *next, size_t count) {
    for (size_t i = 0; i < count; i++) ((int *)total)[i] += *(int *)scale * ((const int *)next)[i];
    return *(int *)scale == 0 ? 17 : 0;
}

static void operators(void) {
    join();
    int scales[] = {1, 10, 0};
    ccl_rs_op op;
    for (int k = 0; k < 2; k++) {
        OK(ccl_rs_op_create(CCL_RS_I32, add_scaled, &scales[k], &op));
        BOTH(ccl_rs_allreduce, N, value(0, i) + scales[k] * (value(1, i) + value(2, i)), in, out, N, CCL_RS_I32, op)
        FAILS(ccl_rs_allreduce(comm, in, out, 1, CCL_RS_F32, op, NULL, NULL), CCL_RS_INVALID_ARGUMENT, "made for i32");
        OK(ccl_rs_op_destroy(op));
    }
    FAILS(ccl_rs_op_destroy(op), CCL_RS_INVALID_ARGUMENT, "operator is stale");
    OK(ccl_rs_op_create_premul_sum(rank, &op));
    BOTH(ccl_rs_allreduce, N, value(1, i) + 2 * value(2, i), in, out, N, CCL_RS_I32, op)
    OK(ccl_rs_op_destroy(op));

    OK(ccl_rs_op_create(CCL_RS_I32, add_scaled, &scales[2], &op));
    // The failure may reach a rank that is still in its previous call.
    if (ccl_rs_barrier(comm, NULL, NULL) == CCL_RS_OK)
        FAILS(ccl_rs_allreduce(comm, in, out, N, CCL_RS_I32, op, NULL, NULL), CCL_RS_ABORTED, "returned 17");
}

static struct {
    atomic_size_t length;
    char text[1024];
} *kvs;

static int kvs_set(void *context, const char *key, const void *text, size_t length) {
    CHECK(context == kvs && *key);
    memcpy(kvs->text, text, length);
    kvs->length = length;
    return 0;
}

static int kvs_get(void *context, const char *key, void *text, size_t capacity, size_t *length) {
    CHECK(context == kvs && *key && capacity >= kvs->length);
    memcpy(text, kvs->text, *length = kvs->length);
    return 0;
}

static void store_and_split(void) {
    kvs = shared_memory(sizeof *kvs);
    const ccl_rs_store store = {sizeof store, kvs, kvs_set, kvs_get};
    fork_ranks(RANKS);
    OK(ccl_rs_init_with_store(&store, rank, size, NULL, &comm));

    ccl_rs_comm *part, *copy;
    int number;
    OK(ccl_rs_comm_split(comm, rank == 1 ? CCL_RS_NO_COLOR : 5, -rank, &part));
    CHECK((part == NULL) == (rank == 1));
    if (part) {
        OK(ccl_rs_broadcast(part, &rank, &number, 1, CCL_RS_I32, 0, NULL, NULL));
        CHECK(number == 2);
        OK(ccl_rs_comm_close(part));
    }
    OK(ccl_rs_comm_set_wire(comm, "Int8"));
    CHECK(ccl_rs_comm_set_wire(comm, NULL) == CCL_RS_INVALID_ARGUMENT);
    OK(ccl_rs_comm_duplicate(comm, &copy));
    OK(ccl_rs_comm_destroy(comm));
    OK(ccl_rs_comm_size(copy, &number));
    CHECK(number == size);
    OK(ccl_rs_comm_close(copy));
}

static void windows(void) {
    join();
    const int next = (rank + 1) % size, previous = (rank + size - 1) % size;
    ccl_rs_window *window;
    void *part;
    int done = 1;
    OK(ccl_rs_window_create(comm, N * sizeof(int), &window));
    OK(ccl_rs_window_part(window, rank, &part));
    int *const mine = part;
    OK(ccl_rs_window_put(window, in, N * sizeof(int), next, 0));
    OK(ccl_rs_window_signal(window, next));
    OK(ccl_rs_window_wait(window, previous));
    OK(ccl_rs_window_test(window, previous, &done));
    CHECK(!done && mine[N - 1] == value(previous, N - 1));
    OK(ccl_rs_allreduce(comm, mine, mine, N, CCL_RS_I32, CCL_RS_SUM, NULL, NULL));
    OK(ccl_rs_barrier(comm, NULL, NULL));
    OK(ccl_rs_window_get(window, out, (N - 1) * sizeof(int), next, sizeof(int)));
    for (int i = 1; i < N; i++) CHECK(out[i - 1] == sum_of_values(i));

    OK(ccl_rs_window_put(window, NULL, 0, next, 0));
    FAILS(ccl_rs_window_put(window, NULL, 1, next, 0), CCL_RS_INVALID_ARGUMENT, "source is null");
    FAILS(ccl_rs_window_get(window, out, SIZE_MAX, next, 2), CCL_RS_INVALID_ARGUMENT, "do not fit");
    FAILS(ccl_rs_window_signal(window, -1), CCL_RS_INVALID_ARGUMENT, "peer is -1");
    FAILS(ccl_rs_window_create(comm, 1, NULL), CCL_RS_INVALID_ARGUMENT, "window is null");
    OK(ccl_rs_comm_close(comm));
    CHECK(mine[0] == sum_of_values(0));
    OK(ccl_rs_window_destroy(window));
    FAILS(ccl_rs_window_wait(window, 0), CCL_RS_INVALID_ARGUMENT, "window is stale");
}

static void death_and_shrink(void) {
    join();
    if (rank == 1) _exit(0);
    FAILS(ccl_rs_barrier(comm, NULL, NULL), CCL_RS_RANK_LOST, "rank 1");
    CHECK(ccl_rs_last_error_rank() == 1 && ccl_rs_comm_check(comm) == CCL_RS_RANK_LOST);
    ccl_rs_comm *rest;
    int survivors[RANKS] = {-1, -1, -1};
    uint64_t last_call = 9;
    OK(ccl_rs_comm_shrink(comm, &rest, survivors, &last_call));
    CHECK(survivors[0] == 0 && survivors[1] == 2 && survivors[2] == -1 && last_call == 0);
    OK(ccl_rs_comm_destroy(comm));
    OK(ccl_rs_allreduce(rest, in, out, 1, CCL_RS_I32, CCL_RS_SUM, NULL, NULL));
    CHECK(out[0] == value(0, 0) + value(2, 0));
    OK(ccl_rs_comm_close(rest));
}

static ccl_rs_unique_id newcomers_id;

/* A thread that is the rank after the processes. */
static void *newcomer(void *unused) {
    ccl_rs_comm *own;
    int is_newcomer = 0, one = 1;
    OK(ccl_rs_init_with_id(&newcomers_id, RANKS, RANKS + 1, NULL, &own));
    OK(ccl_rs_comm_is_newcomer(own, &is_newcomer));
    OK(ccl_rs_allreduce(own, &one, &one, 1, CCL_RS_I32, CCL_RS_SUM, NULL, NULL));
    CHECK(is_newcomer == 1 && one == RANKS + 1);
    OK(ccl_rs_comm_destroy(own));
    return unused;
}

static void expect_one_newcomer(ccl_rs_comm *made, pthread_t thread) {
    int newcomers[RANKS + 1] = {-1, -1}, count = 0, is_newcomer = 1, one = 1;
    OK(ccl_rs_comm_newcomers(made, newcomers, &count));
    OK(ccl_rs_comm_is_newcomer(made, &is_newcomer));
    OK(ccl_rs_allreduce(made, &one, &one, 1, CCL_RS_I32, CCL_RS_SUM, NULL, NULL));
    CHECK(count == 1 && newcomers[0] == RANKS && newcomers[1] == -1 && is_newcomer == 0 && one == RANKS + 1);
    if (rank == 0) pthread_join(thread, NULL);
    OK(ccl_rs_barrier(comm, NULL, NULL));
}

static void grow_and_repair(void) {
    ccl_rs_comm *grown, *repaired;
    pthread_t thread = 0;
    join();
    FAILS(ccl_rs_comm_grow(comm, NULL, RANKS + 1, &grown), CCL_RS_INVALID_ARGUMENT, "no rank gave an id");
    FAILS(ccl_rs_comm_grow(comm, NULL, -1, &grown), CCL_RS_INVALID_ARGUMENT, "size");
    if (rank == 0) {
        OK(ccl_rs_unique_id_create(&newcomers_id));
        pthread_create(&thread, NULL, newcomer, NULL);
    }
    OK(ccl_rs_comm_grow(comm, rank == 0 ? &newcomers_id : NULL, RANKS + 1, &grown));
    expect_one_newcomer(grown, thread);

    if (rank == 0) {
        OK(ccl_rs_unique_id_create(&newcomers_id));
        pthread_create(&thread, NULL, newcomer, NULL);
    }
    OK(ccl_rs_broadcast(comm, &newcomers_id, &newcomers_id, sizeof newcomers_id, CCL_RS_U8, 0, NULL, NULL));
    int survivors[RANKS + 1] = {-1, -1, -1, -1};
    uint64_t last_call = 9;
    OK(ccl_rs_comm_repair(grown, &newcomers_id, &repaired, survivors, &last_call));
    CHECK(survivors[RANKS - 1] == RANKS - 1 && survivors[RANKS] == -1 && last_call == 1);
    expect_one_newcomer(repaired, thread);
    OK(ccl_rs_comm_destroy(grown));
    OK(ccl_rs_comm_destroy(repaired));
    OK(ccl_rs_comm_close(comm));
}

static void *abort_soon(void *target) {
    usleep(50000);
    OK(ccl_rs_comm_abort(target));
    return NULL;
}

static void abort_and_timeouts(void) {
    ccl_rs_comm *pair[2];
    pthread_t watchdog;
    OK(ccl_rs_init_local(2, NULL, pair));
    pthread_create(&watchdog, NULL, abort_soon, pair[0]);
    FAILS(ccl_rs_barrier(pair[0], NULL, NULL), CCL_RS_ABORTED, "rank 0");
    pthread_join(watchdog, NULL);

    OK(ccl_rs_init_local(2, NULL, pair));
    OK(ccl_rs_comm_set_timeout(pair[0], 0.05));
    FAILS(ccl_rs_barrier(pair[0], NULL, NULL), CCL_RS_TIMEOUT, "rank 1");

    ccl_rs_unique_id id;
    const char *const settings[] = {"CCL_TIMEOUT = 0.05", NULL};
    ccl_rs_options options = CCL_RS_OPTIONS_INIT;
    options.settings = settings;
    OK(ccl_rs_unique_id_create(&id));
    CHECK(ccl_rs_init_with_id(&id, 0, 2, &options, &comm) == CCL_RS_TIMEOUT && comm == NULL);
}

static void bad_input(void) {
    const ccl_rs_status bad = CCL_RS_INVALID_ARGUMENT;
    const ccl_rs_dtype i32 = CCL_RS_I32;
    ccl_rs_unique_id id = {{0}};
    ccl_rs_request *request;
    fork_ranks(RANKS);
    FAILS(ccl_rs_init(NULL, NULL), bad, "comm is null");
    FAILS(ccl_rs_init_with_id(&id, 0, 1, NULL, &comm), bad, "not a unique id");
    FAILS(ccl_rs_init_with_store(NULL, 0, 1, NULL, &comm), bad, "store is null");
    FAILS(ccl_rs_init_with_address("localhost", 0, 1, NULL, &comm), bad, "host and a port");
    FAILS(ccl_rs_init_local(0, NULL, &comm), bad, "size is 0");
    FAILS(ccl_rs_init_local(INT32_MAX, NULL, &comm), bad, "from 1 to 4096");

    const char *const misspelt[] = {"CCL_TIMOUT=1", NULL};
    struct { ccl_rs_options known; size_t future; } options = {{0, NULL, NULL}, 1};
    FAILS(ccl_rs_init(&options.known, &comm), bad, "options->size is 0");
    options.known.size = sizeof options;
    FAILS(ccl_rs_init(&options.known, &comm), CCL_RS_UNSUPPORTED, "newer version");
    options.future = 0, options.known.settings = misspelt;
    FAILS(ccl_rs_init(&options.known, &comm), CCL_RS_BAD_SETTING, "CCL_TIMEOUT");

    join();
    ccl_rs_queue queue = CCL_RS_OPENCL_QUEUE(NULL);
    FAILS(ccl_rs_barrier(NULL, NULL, NULL), bad, "communicator is null");
    FAILS(ccl_rs_barrier((ccl_rs_comm *)in, NULL, NULL), bad, "is no communicator");
    FAILS(ccl_rs_request_wait((ccl_rs_request *)comm, NULL), bad, "is no request");
    FAILS(ccl_rs_comm_rank(comm, NULL), bad, "null");
    FAILS(ccl_rs_allreduce(comm, NULL, out, 1, i32, CCL_RS_SUM, NULL, &request), bad, "input is null");
    CHECK(request == NULL);
    FAILS(ccl_rs_allreduce(comm, in, out, 1, 99, CCL_RS_SUM, NULL, NULL), bad, "dtype is 99");
    FAILS(ccl_rs_allgather(comm, in, out, 1, CCL_RS_OPAQUE(65537), NULL, NULL), bad, "1 to 65535 bytes");
    FAILS(ccl_rs_allreduce(comm, in, out, 1, i32, 99, NULL, NULL), bad, "is no operator");
    FAILS(ccl_rs_allreduce(comm, in, out, SIZE_MAX, i32, CCL_RS_SUM, NULL, NULL), bad, "overflows");
    FAILS(ccl_rs_broadcast(comm, in, out, 1, i32, -1, NULL, NULL), bad, "root is -1");
    FAILS(ccl_rs_send(comm, in, 1, i32, RANKS, 0, NULL, NULL), bad, "peer is 3");
    FAILS(ccl_rs_allgatherv(comm, in, out, NULL, i32, NULL, NULL), bad, "counts is null");
    FAILS(ccl_rs_barrier(comm, &queue, NULL), bad, "queue->handle is null");
    queue.backend = 9;
    FAILS(ccl_rs_barrier(comm, &queue, NULL), bad, "queue->backend is 9");
    FAILS(ccl_rs_op_create(i32, NULL, NULL, NULL), bad, "fold is null");
    FAILS(ccl_rs_comm_set_timeout(comm, -1), bad, "seconds is -1");
    FAILS(ccl_rs_refuse(comm, "gather", "my reason"), bad, "my reason");
    FAILS(ccl_rs_group_end(), CCL_RS_INVALID_USAGE, "unbalanced");
    FAILS(ccl_rs_range_push(NULL), bad, "name is null");
    FAILS(ccl_rs_range_pop(), CCL_RS_INVALID_USAGE, "no open range");
    CHECK(!strcmp(ccl_rs_status_name(bad), "invalid argument") && !strcmp(ccl_rs_status_name(-1), "unknown status"));
    BOTH(ccl_rs_allreduce, N, sum_of_values(i), in, out, N, i32, CCL_RS_SUM)
    OK(ccl_rs_comm_close(comm));

    ccl_rs_comm *successor;
    OK(ccl_rs_init_local(1, NULL, &successor));
    FAILS(ccl_rs_comm_destroy(comm), bad, "communicator is stale");
    FAILS(ccl_rs_barrier(comm, NULL, NULL), bad, "communicator is stale");
    OK(ccl_rs_comm_close(successor));
}

static void count_joins(int level, const char *message, void *count) {
    *(int *)count += level == CCL_RS_LOG_INFO && strstr(message, "rank 0 of 1 has joined");
}

static void log_callback(void) {
    int count = 0;
    for (int is_set = 1; is_set >= 0; is_set--) {
        ccl_rs_set_log_callback(is_set ? count_joins : NULL, &count);
        OK(ccl_rs_init(NULL, &comm));
        OK(ccl_rs_comm_close(comm));
        CHECK(count == 1);
    }
}

/* Each rank leaves with a call that can never end. */
static void exit_in_mid_call(void) {
    ccl_rs_request *request;
    join();
    OK(ccl_rs_recv(comm, out, N, CCL_RS_I32, rank, 0, NULL, &request));
    OK(ccl_rs_barrier(comm, NULL, NULL));
}

int main(int argc, char **argv) {
    SCENARIO(collectives);
    SCENARIO(requests_and_groups);
    SCENARIO(operators);
    SCENARIO(store_and_split);
    SCENARIO(windows);
    SCENARIO(death_and_shrink);
    SCENARIO(grow_and_repair);
    SCENARIO(abort_and_timeouts);
    SCENARIO(bad_input);
    SCENARIO(log_callback);
    SCENARIO(exit_in_mid_call);
    return 2;
}
