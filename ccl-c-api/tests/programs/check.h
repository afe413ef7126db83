/* What the test programs share. Each takes the name of one scenario, and needs no launcher and no variable. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static int rank, size = 1, from_rank_0[2];

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))
#define OK(call) CHECK((call) == 0)
#define FAILS(call, status, words) (CHECK((call) == (status)), CHECK(strstr(LAST_ERROR, words)))
#define SCENARIO(name) if (argc == 2 && strcmp(argv[1], #name) == 0) return name(), finish()

static inline void fail(const char *condition, int line) {
    fprintf(stderr, "rank %d, line %d: %s\nlast error: %s\n", rank, line, condition, LAST_ERROR);
    _exit(1);
}

static inline void *shared_memory(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

/* This process goes on as rank 0, and its children as the others. */
static inline void fork_ranks(int count) {
    size = count;
    OK(pipe(from_rank_0));
    for (int child = 1; child < count && rank == 0; child++)
        if (fork() == 0) rank = child, prctl(PR_SET_PDEATHSIG, 9);
}

/* Gives rank 0's bytes to the others, once. An id made before the fork would look to the children like a leak. */
static inline void share(void *bytes, ssize_t length) {
    if (rank > 0) CHECK(read(from_rank_0[0], bytes, length) == length);
    for (int child = 1; rank == 0 && child < size; child++) CHECK(write(from_rank_0[1], bytes, length) == length);
}

static inline int finish(void) {
    for (int status; rank == 0 && wait(&status) > 0;) CHECK(status == 0);
    return 0;
}

/* A value for each rank and place. */
static inline int value(int of_rank, size_t at) { return 1000 * (of_rank + 1) + (int)(at % 997); }

static inline int sum_of_values(size_t at) {
    int sum = 0;
    for (int peer = 0; peer < size; peer++) sum += value(peer, at);
    return sum;
}
