#define HAS_ENTRY
#define PLATFORM "cpu.cl"
#include "program.cl"

void run_block(const __global Launch *launch, __local Shared *shared) { run_launch(*launch, shared); }
