/* The loop that times every contestant: rewrite the input, run the collective, read the result.
 *
 * usage: driver SHARED_FILE CORE CORE COLLECTIVE REPEATS MILLISECONDS BYTES...
 * For each repeat rank 0 prints: sample BYTES STEP_NS CROSSING_BEFORE_NS CROSSING_AFTER_NS
 */
#define _GNU_SOURCE
#include "library.h"

#include <fcntl.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define INLINE static inline __attribute__((always_inline))

enum { MAX_RANKS = 64, PAGE = 4096 };
enum collective { ALLREDUCE, REDUCE_SCATTER, ALLGATHER, ALLTOALL, BROADCAST, COLLECTIVES };
static const char *const NAMES[] = {"allreduce", "reduce_scatter", "allgather", "alltoall", "broadcast"};

static struct shared {
    _Alignas(128) atomic_long arrivals;
    _Alignas(128) atomic_long ball;
    _Alignas(128) double times[MAX_RANKS];
    _Alignas(128) char bootstrap[BOOTSTRAP_BYTES];
} *shared;

static int rank, ranks;
static enum collective collective;
static float *input, *output;
static size_t count;
static unsigned steps_done;

static _Noreturn void fail(const char *what) {
    fprintf(stderr, "rank %d: %s\n", rank, what);
    _exit(1);
}

static double now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

/* Values are small whole numbers, so that sums are exact in any order. A timed step gives all elements of a block
 * one value, which costs no more than the stores and loads; with `slope` they differ by position too. */
INLINE float element(int base, int slope, size_t index) { return (float)(base + slope * (int)(index % 4093)); }

INLINE void write_block(float *block, int base, int slope) {
    for (size_t i = 0, n = count; i < n; i++) block[i] = element(base, slope, i);
}

INLINE uint32_t bits(float value) {
    uint32_t word;
    memcpy(&word, &value, sizeof word);
    return word;
}

INLINE uint32_t block_differs(const float *block, int base, int slope) {
    uint32_t difference = 0;
    for (size_t i = 0, n = count; i < n; i++) difference |= bits(block[i]) ^ bits(element(base, slope, i));
    return difference;
}

/* Rank r's block b holds `first + r + MAX_RANKS * b`. Returns non-zero if the result is wrong. */
INLINE uint32_t step(int slope) {
    int first = 1 + (int)(steps_done++ % 1024), mine = first + rank, sum = ranks * first + ranks * (ranks - 1) / 2;
    uint32_t wrong = 0;
    switch (collective) {
    case ALLREDUCE:
        write_block(input, mine, slope);
        library_allreduce(input, output, count);
        return block_differs(output, sum, slope * ranks);
    case REDUCE_SCATTER:
        for (int b = 0; b < ranks; b++) write_block(input + b * count, mine + MAX_RANKS * b, slope);
        library_reduce_scatter(input, output, count);
        return block_differs(output, sum + ranks * MAX_RANKS * rank, slope * ranks);
    case ALLGATHER:
        write_block(input, mine, slope);
        library_allgather(input, output, count);
        for (int r = 0; r < ranks; r++) wrong |= block_differs(output + r * count, first + r, slope);
        return wrong;
    case ALLTOALL:
        for (int b = 0; b < ranks; b++) write_block(input + b * count, mine + MAX_RANKS * b, slope);
        library_alltoall(input, output, count);
        for (int r = 0; r < ranks; r++) wrong |= block_differs(output + r * count, first + r + MAX_RANKS * rank, slope);
        return wrong;
    default:
        if (rank == 0) write_block(output, first, slope);
        library_broadcast(output, count);
        return rank == 0 ? 0 : block_differs(output, first, slope);
    }
}

static void check(uint32_t wrong) {
    if (wrong && library_communicates()) fail("wrong result");
}

static void meet(void) {
    static long expected;
    expected += ranks;
    atomic_fetch_add(&shared->arrivals, 1);
    while (atomic_load(&shared->arrivals) < expected) sched_yield();
}

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) - (*(const double *)left < *(const double *)right);
}

/* The time that a cache line takes from rank 0's core to rank 1's. */
static double crossing_ns(void) {
    enum { BATCHES = 9, RETURNS = 100 };
    static long rallies;
    double batches[BATCHES] = {0};
    for (int batch = 0; rank < 2 && batch < BATCHES; batch++) {
        double start = now_ns();
        for (int i = 0; i < RETURNS; i++, rallies++) {
            while (atomic_load_explicit(&shared->ball, memory_order_acquire) != 2 * rallies + rank) {}
            atomic_store_explicit(&shared->ball, 2 * rallies + rank + 1, memory_order_release);
        }
        batches[batch] = (now_ns() - start) / (2 * RETURNS);
    }
    meet();
    qsort(batches, BATCHES, sizeof *batches, ascending);
    return batches[BATCHES / 2];
}

/* The slowest rank's mean over `steps` steps. */
static double step_ns(long steps) {
    uint32_t wrong = 0;
    library_barrier();
    double start = now_ns();
    for (long i = 0; i < steps; i++) wrong |= step(0);
    shared->times[rank] = (now_ns() - start) / steps;
    check(wrong);
    /* A rank that ran ahead may still have messages to push out, which it does only inside the library. */
    library_barrier();
    meet();
    double slowest = 0;
    for (int r = 0; r < ranks; r++) slowest = shared->times[r] > slowest ? shared->times[r] : slowest;
    meet();
    return slowest;
}

static void measure(size_t bytes, int repeats, double repeat_ns) {
    count = bytes / sizeof(float) / (collective == ALLREDUCE || collective == BROADCAST ? 1 : ranks);
    check(step(1));
    long steps = 1;
    double each;
    while ((each = step_ns(steps)) * steps < repeat_ns / 4) steps *= 4;
    steps = 2 + (long)(repeat_ns / each);
    double before = crossing_ns();
    for (int repeat = 0; repeat < repeats; repeat++) {
        double time = step_ns(steps), after = crossing_ns();
        if (rank == 0) printf("sample %zu %.2f %.1f %.1f\n", bytes, time, before, after);
        before = after;
    }
    check(step(1));
}

static int from_launcher(const char *plain, const char *hydra, const char *open_mpi) {
    const char *value = getenv(hydra) ?: getenv(open_mpi) ?: getenv(plain);
    if (!value) fail("not started by a launcher");
    return atoi(value);
}

int main(int argc, char **argv) {
    enum { FILE_NAME = 1, CORES, COLLECTIVE = CORES + 2, REPEATS, MILLISECONDS, SIZES };
    if (argc <= SIZES) fail("too few arguments");
    rank = from_launcher("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK");
    ranks = from_launcher("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE");
    if (ranks < 2 || ranks > MAX_RANKS) fail("the number of ranks is out of range");
    while (strcmp(argv[COLLECTIVE], NAMES[collective]))
        if (++collective == COLLECTIVES) fail("unknown collective");

    int file = open(argv[FILE_NAME], O_RDWR);
    if (file < 0 || ftruncate(file, sizeof *shared)) fail("cannot open the shared file");
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared == MAP_FAILED) fail("cannot map the shared file");

    library_start(rank, ranks, shared->bootstrap);
    cpu_set_t core;
    CPU_ZERO(&core);
    CPU_SET(atoi(argv[CORES + rank % 2]), &core);
    if (sched_setaffinity(0, sizeof core, &core)) fail("cannot pin itself");

    size_t largest = 0;
    for (int i = SIZES; i < argc; i++) largest = (size_t)atol(argv[i]) > largest ? (size_t)atol(argv[i]) : largest;
    if (posix_memalign((void **)&input, PAGE, largest) || posix_memalign((void **)&output, PAGE, largest))
        fail("out of memory");
    for (int i = SIZES; i < argc; i++) measure(atol(argv[i]), atoi(argv[REPEATS]), atof(argv[MILLISECONDS]) * 1e6);

    fflush(stdout);
    library_barrier();
    library_stop();
    return 0;
}
