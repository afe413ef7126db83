/* oneCCL's C API, as ccl-rs implements it in libccl.so.2. Names, values and layouts are those of oneCCL 2022.2.
 * docs/from-oneccl.md says what differs. */
#ifndef ONECCL_C_API_H
#define ONECCL_C_API_H

#include "ccl/config.h"
#include "ccl/v2/types.h"

#ifdef __cplusplus
extern "C" {
#endif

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

/* Collective. buff lies in memory from onecclMemAlloc, or in other device memory. flags has no effect. */
onecclResult_t onecclCommWindowRegister(onecclComm_t comm, void *buff, size_t size, onecclWindow_t *window,
                                        onecclWindowFlags_t flags);
/* Waits for no other rank. */
onecclResult_t onecclCommWindowDeregister(onecclComm_t comm, onecclWindow_t window);
/* Where a rank's buffer is mapped, plus offset. *out_ptr is NULL if this rank cannot reach that buffer.
 * peer is a rank of the communicator, and lsa_peer counts only the ranks of this host. */
onecclResult_t onecclGetPeerDevicePointer(onecclWindow_t window, size_t offset, int peer, void **out_ptr);
onecclResult_t onecclGetLsaDevicePointer(onecclWindow_t window, size_t offset, int lsa_peer, void **out_ptr);
onecclResult_t onecclGetLocalDevicePointer(onecclWindow_t window, size_t offset, void **out_ptr);

/* These belong to the device-side API, and return onecclNotImplemented. */
onecclResult_t onecclDevCommCreate(onecclComm_t comm, const onecclDevCommRequirements_t *reqs,
                                   onecclDevComm_t *dev_comm);
onecclResult_t onecclDevCommDestroy(onecclComm_t comm, const onecclDevComm_t *dev_comm);

#ifdef __cplusplus
}
#endif

#endif
