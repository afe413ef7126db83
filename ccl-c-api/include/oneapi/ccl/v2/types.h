/* The types and constants of oneCCL's C API, with the values and layouts of oneCCL 2022.2. */
#ifndef ONECCL_C_TYPES_H
#define ONECCL_C_TYPES_H

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#define ONECCL_MAJOR 2022
#define ONECCL_MINOR 2
#define ONECCL_PATCH 0
#define ONECCL_SUFFIX 0
#define ONECCL_VERSION(X, Y, Z) ((X) * 10000 + (Y) * 100 + (Z))
#define ONECCL_VERSION_CODE ONECCL_VERSION(ONECCL_MAJOR, ONECCL_MINOR, ONECCL_SUFFIX)

#define ONECCL_COMM_NULL NULL
#define ONECCL_CONFIG_UNDEF_INT INT_MIN
#define ONECCL_CONFIG_UNDEF_PTR NULL
#define ONECCL_DEV_COMM_WORDS 8
#define ONECCL_SPLIT_NOCOLOR (-1)
#define ONECCL_UNDEF_FLOAT (-1.0f)
#define ONECCL_UNIQUE_ID_BYTES 4096

/* The ABI has anonymous structs, and enumerators beyond the range of int. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpedantic"

typedef enum {
    onecclSuccess = 0,
    onecclError = 1,
    onecclSystemError = 2,
    onecclInternalError = 3,
    onecclInvalidArgument = 4,
    onecclInvalidUsage = 5,
    onecclInProgress = 6,
    onecclFailureGPU = 7,
    onecclFailureCPU = 8,
    onecclAllocFailureCPU = 9,
    onecclAllocFailureGPU = 10,
    onecclPluginException = 11,
    onecclNotImplemented = 12
} onecclResult_t;

typedef enum {
    onecclInt8 = 0,
    onecclUint8 = 1,
    onecclInt32 = 2,
    onecclUint32 = 3,
    onecclInt64 = 4,
    onecclUint64 = 5,
    onecclFloat16 = 6,
    onecclFloat32 = 7,
    onecclFloat64 = 8,
    onecclBfloat16 = 9,
    onecclChar = onecclInt8,
    onecclInt = onecclInt32,
    onecclHalf = onecclFloat16,
    onecclFloat = onecclFloat32,
    onecclDouble = onecclFloat64
} onecclDataType_t;

typedef enum {
    onecclSum = 0,
    onecclProd = 1,
    onecclMax = 2,
    onecclMin = 3,
    onecclAvg = 4,
    onecclNumOps = 5,
    onecclMaxRedOp = 0x7fffffff
} onecclRedOp_t;

typedef enum { onecclNumOps_dummy = 5 } onecclRedOp_dummy_t;
typedef enum { onecclScalarDevice = 0, onecclScalarHostImmediate = 1 } onecclScalarResidence_t;
typedef enum { ONECCL_WINDOW_DEFAULT = 0, ONECCL_WINDOW_COLL_SYMMETRIC = 1 } onecclWindowFlags_t;

typedef enum {
    onecclPluginAny = 0,
    onecclNull = 0xDEADBEEF,
    onecclLegacy = 0xBAAAAAAD,
    onecclLegacyCPU = 0xBAAAAAAE,
    onecclUserBackend = 0xF8F8F8F8
} onecclPluginType_t;

typedef struct {
    union {
        struct {
            char legacy[512];
            char nccl[512];
            char any[2048];
        };
        char data[ONECCL_UNIQUE_ID_BYTES];
    };
} onecclUniqueId;

#pragma GCC diagnostic pop

typedef struct onecclComm *onecclComm_t;
typedef void *onecclWindow_t;
typedef struct { void *opaque[ONECCL_DEV_COMM_WORDS]; } onecclDevComm_t;
typedef struct { int lsa_barrier_count; } onecclDevCommRequirements_t;

/* Accepted wherever oneCCL takes it, and never read. */
typedef struct onecclConfig {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int blocking;
    int cgaClusterSize;
    int minCTAs;
    int maxCTAs;
    const char *netName;
    int splitShare;
    int multiThreaded;
    onecclPluginType_t plugin;
} onecclConfig_t;

#define ONECCL_CONFIG_INITIALIZER                                                                         \
    {sizeof(onecclConfig_t), 0xcafebeef, ONECCL_VERSION_CODE, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL,   \
     INT_MIN, INT_MIN, onecclPluginAny}

#endif
