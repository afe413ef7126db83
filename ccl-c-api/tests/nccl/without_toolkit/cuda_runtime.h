/* All that NVIDIA's nccl.h needs of the CUDA toolkit. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef void *cudaStream_t;
typedef void *cudaEvent_t;
