/* Calls the functions of docs/c.md, as 2 ranks. */
#include "argmax.c"
#include "device.c"
#include "options.c"
#include "shift.c"

#define CL_TARGET_OPENCL_VERSION 200
#include <CL/cl.h>
#define LAST_ERROR ccl_rs_last_error()
#include "check.h"

int main(void) {
    ccl_rs_comm *comm;
    OK(join_impatiently(&comm) || ccl_rs_comm_rank(comm, &rank));

    candidate best = {rank, 10 + rank};
    int neighbours = -1;
    OK(argmax(comm, &best) || shift(comm, rank, 2, &rank, &neighbours));
    CHECK(best.index == 11 && neighbours == 1 - rank);

    cl_platform_id platform;
    cl_device_id device;
    float values[] = {rank, rank};
    OK(clGetPlatformIDs(1, &platform, NULL) || clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    cl_mem buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof values, values, NULL);
    OK(average(comm, queue, buffer, sizeof(float), 1));
    OK(clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, sizeof values, values, 0, NULL, NULL));
    CHECK(values[0] == rank && values[1] == 0.5);
    return ccl_rs_comm_close(comm);
}
