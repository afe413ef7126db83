// OpenCL C has no pointers to functions, so the kernel calls the driver through these.

typedef unsigned (*Number)(void);
static Number block_index, block_count;
static void (*between_polls)(void);

void connect_driver(Number index, Number count, void (*pause)(void)) {
    block_index = index;
    block_count = count;
    between_polls = pause;
}

unsigned cuda_test_block_index(void) { return block_index(); }
unsigned cuda_test_block_count(void) { return block_count(); }
void cuda_test_between_polls(void) { between_polls(); }
