/* oneCCL's C API, as ccl-rs implements it in libccl.so.2. Names, values and layouts are those of oneCCL 2022.2.
 * docs/from-oneccl.md says what differs. */
#ifndef ONECCL_C_API_H
#define ONECCL_C_API_H

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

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

onecclResult_t onecclGetVersion(int *version);
onecclResult_t onecclExtractVersionComponents(int versionCode, int *major, int *minor, int *patch);

const char *onecclGetErrorString(onecclResult_t result);
/* The whole message of what ended comm, or else of this thread's last error. comm may be NULL. */
const char *onecclGetLastError(onecclComm_t comm);
void onecclDebugInit(void);
void onecclResetDebugInit(void);

/* The process that makes an id has to live until the ranks have met. */
onecclResult_t onecclGetUniqueId(onecclUniqueId *uniqueId);
onecclResult_t onecclCommInitRank(onecclComm_t *comm, size_t nranks, onecclUniqueId commId, int rank);
onecclResult_t onecclCommInitRankConfig(onecclComm_t *comm, size_t nranks, onecclUniqueId commId, int rank,
                                        const onecclConfig_t *config);
/* All ndev ranks in this process. One thread drives them with groups. devlist may be NULL. */
onecclResult_t onecclCommInitAll(onecclComm_t *comm, int ndev, const int *devlist);
onecclResult_t onecclCommSplit(onecclComm_t comm, int color, int key, onecclComm_t *newcomm,
                               onecclConfig_t *config);
/* Collective: waits for all ranks, and checks that they made the same calls. */
onecclResult_t onecclCommFinalize(onecclComm_t comm);
/* Waits for no other rank. */
onecclResult_t onecclCommDestroy(onecclComm_t comm);
/* Ends every wait on every rank with an error, and frees comm. Any thread may call it. */
onecclResult_t onecclCommAbort(onecclComm_t comm);
onecclResult_t onecclCommGetAsyncError(onecclComm_t comm);
onecclResult_t onecclCommCount(const onecclComm_t comm, int *size);
onecclResult_t onecclCommDevice(const onecclComm_t comm, int *device);
onecclResult_t onecclCommUserRank(const onecclComm_t comm, int *rank);

onecclResult_t onecclSetDevice(uint32_t index);
onecclResult_t onecclMemAlloc(void **ptr, size_t size);
onecclResult_t onecclMemFree(void *ptr);
onecclResult_t onecclCommRegister(onecclComm_t comm, void *buff, size_t size, void **handle);
onecclResult_t onecclCommDeregister(onecclComm_t comm, void *handle);

/* A null stream makes a blocking call on host memory. Any other is a sycl::queue *. Counts are in elements. */
onecclResult_t onecclAllReduce(void *sendbuff, void *recvbuff, size_t count, onecclDataType_t datatype,
                               onecclRedOp_t reduction_op, onecclComm_t comm, void *stream);
onecclResult_t onecclReduce(const void *sendbuff, void *recvbuff, size_t count, onecclDataType_t datatype,
                            onecclRedOp_t redop, int root, onecclComm_t comm, void *stream);
onecclResult_t onecclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                                   onecclDataType_t datatype, onecclRedOp_t redop, onecclComm_t comm,
                                   void *stream);
onecclResult_t onecclBroadcast(const void *sendbuff, void *recvbuff, size_t count, onecclDataType_t datatype,
                               int root, onecclComm_t comm, void *stream);
onecclResult_t onecclScatter(const void *sendbuff, void *recvbuff, size_t count, onecclDataType_t datatype,
                             int root, onecclComm_t comm, void *stream);
onecclResult_t onecclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                               onecclDataType_t datatype, onecclComm_t comm, void *stream);
onecclResult_t onecclAllToAll(const void *sendbuff, void *recvbuff, size_t count, onecclDataType_t datatype,
                              onecclComm_t comm, void *stream);
onecclResult_t onecclAllToAllV(const void *sendbuff, const size_t *send_counts, void *recvbuff,
                               const size_t *recv_counts, onecclDataType_t datatype, onecclComm_t comm,
                               void *stream);
onecclResult_t onecclSend(const void *sendbuff, size_t count, onecclDataType_t datatype, int peer,
                          onecclComm_t comm, void *stream);
onecclResult_t onecclRecv(void *recvbuff, size_t count, onecclDataType_t datatype, int peer, onecclComm_t comm,
                          void *stream);

/* A thread's calls between these start together at the outermost end, which waits for those on host memory. */
onecclResult_t onecclGroupStart(void);
onecclResult_t onecclGroupEnd(void);

onecclResult_t onecclRedOpCreatePreMulSum(onecclRedOp_t *redop, void *scalar, onecclDataType_t datatype,
                                          onecclScalarResidence_t residence, onecclComm_t comm);
onecclResult_t onecclRedOpDestroy(onecclRedOp_t redop, onecclComm_t comm);

/* These return onecclNotImplemented. */
onecclResult_t onecclCommWindowRegister(onecclComm_t comm, void *buff, size_t size, onecclWindow_t *window,
                                        onecclWindowFlags_t flags);
onecclResult_t onecclCommWindowDeregister(onecclComm_t comm, onecclWindow_t window);
onecclResult_t onecclDevCommCreate(onecclComm_t comm, const onecclDevCommRequirements_t *reqs,
                                   onecclDevComm_t *dev_comm);
onecclResult_t onecclDevCommDestroy(onecclComm_t comm, const onecclDevComm_t *dev_comm);
onecclResult_t onecclGetPeerDevicePointer(onecclWindow_t window, size_t offset, int peer, void **out_ptr);
onecclResult_t onecclGetLsaDevicePointer(onecclWindow_t window, size_t offset, int lsa_peer, void **out_ptr);
onecclResult_t onecclGetLocalDevicePointer(onecclWindow_t window, size_t offset, void **out_ptr);

#ifdef __cplusplus
}
#endif

#endif
