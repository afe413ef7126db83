/* Once a thread sets `hurried`, an hour passes for it between any two looks at the clock. */
#pragma once

#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static __thread time_t hurried, skipped;

#ifdef __cplusplus
extern "C"
#endif
int clock_gettime(clockid_t clock, struct timespec *now) {
    const int result = (int)syscall(SYS_clock_gettime, clock, now);
    now->tv_sec += skipped += 3600 * hurried;
    return result;
}
