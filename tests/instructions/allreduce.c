/* Two ranks make small allreduces through libccl.so.2, for callgrind to count. usage: allreduce SHARED_FILE RANK */
#include "library.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CALLS = 100, COUNTED_RANK = 0 };

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    int file = open(argv[1], O_RDWR), rank = atoi(argv[2]);
    if (file < 0 || ftruncate(file, BOOTSTRAP_BYTES)) return 2;
    void *bootstrap = mmap(NULL, BOOTSTRAP_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (bootstrap == MAP_FAILED) return 2;

    library_start(rank, 2, bootstrap);
    for (int call = 0; call < CALLS; call++) {
        float input[2] = {call, rank}, output[2];
        /* Coming last, this rank has no waiting to count. */
        if (rank == COUNTED_RANK) usleep(2000);
        library_allreduce(input, output, 2);
        if (output[0] != 2 * call || output[1] != 1) return 1;
    }
    library_stop();
    return 0;
}
