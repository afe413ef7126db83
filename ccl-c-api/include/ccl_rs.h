// The C API of ccl-rs, for C99 and C++11. Link -lccl_rs. docs/c.md is its manual.
// Generated from ccl-c-api/src/native by `UPDATE=1 cargo test -p ccl-c-api --test header`.
//
// Every collective, send and receive ends in the same two arguments:
//   queue    NULL for host memory. Else the buffers are device memory, and the call does not block the host.
//   request  NULL for a host call that returns when it has ended. Else the call is only started, and its
//            buffers stay in use until ccl_rs_request_wait or ccl_rs_request_test has seen it end.
// Counts are in elements. A buffer that this rank does not use, or that holds nothing, may be NULL.

#ifndef CCL_RS_H
#define CCL_RS_H

#include <stddef.h>
#include <stdint.h>

// The type of elements of 1 to 65535 bytes, which only an operator from ccl_rs_op_create can reduce.
#define CCL_RS_OPAQUE(bytes) ((ccl_rs_dtype)((bytes) < 0x10000 ? 0x10000 + (bytes) : 0x10000))

#define CCL_RS_OPTIONS_INIT {sizeof(ccl_rs_options), NULL, NULL}
#define CCL_RS_CUDA_QUEUE(stream) {sizeof(ccl_rs_queue), CCL_RS_CUDA, (stream), NULL, NULL, 0, 0}
#define CCL_RS_LEVEL_ZERO_QUEUE(context, device, list) \
  {sizeof(ccl_rs_queue), CCL_RS_LEVEL_ZERO, (list), (context), (device), 0, 0}
#define CCL_RS_OPENCL_QUEUE(queue) {sizeof(ccl_rs_queue), CCL_RS_OPENCL, (queue), NULL, NULL, 0, 0}
#define CCL_RS_SYCL_QUEUE(queue) {sizeof(ccl_rs_queue), CCL_RS_SYCL, (queue), NULL, NULL, 0, 0}

// As the peer of a receive: whichever rank sends that tag first.
#define CCL_RS_ANY_SOURCE -1

// The color of a rank that wants no part of a split.
#define CCL_RS_NO_COLOR -1

#define CCL_RS_LOG_ERROR 1

#define CCL_RS_LOG_WARN 2

#define CCL_RS_LOG_INFO 3

#define CCL_RS_LOG_DEBUG 4

// What a function returns. Later versions may add values.
typedef enum ccl_rs_status {
  CCL_RS_OK = 0,
  // An argument was refused before anything was written. The communicator still works.
  CCL_RS_INVALID_ARGUMENT = 1,
  // The call is not allowed here, as the end of a group that was never started.
  CCL_RS_INVALID_USAGE = 2,
  // A CCL_* variable has a value that is not allowed.
  CCL_RS_BAD_SETTING = 3,
  // The ranks could not find each other.
  CCL_RS_STARTUP_FAILED = 4,
  // Ranks disagree on a call or a setting.
  CCL_RS_MISMATCH = 5,
  // A rank that is needed died, left or cannot be reached.
  CCL_RS_RANK_LOST = 6,
  // A live rank did not arrive in time.
  CCL_RS_TIMEOUT = 7,
  // A rank aborted the communicator.
  CCL_RS_ABORTED = 8,
  // The operating system or a network library refused something.
  CCL_RS_SYSTEM_ERROR = 9,
  // A device or its driver failed, or is missing.
  CCL_RS_DEVICE_ERROR = 10,
  // The library cannot do this.
  CCL_RS_UNSUPPORTED = 11,
  // A bug in the library.
  CCL_RS_INTERNAL_ERROR = 12,
} ccl_rs_status;

// Some ranks that make calls together.
typedef struct ccl_rs_comm ccl_rs_comm;

// Device memory on each rank that the devices of its host can read and write, on CUDA and Level Zero.
typedef struct ccl_rs_device_window ccl_rs_device_window;

// A call that was started and has not been seen to end.
typedef struct ccl_rs_request ccl_rs_request;

// Memory on each rank that the other ranks of its host can read and write.
typedef struct ccl_rs_window ccl_rs_window;

// The type of a buffer's elements: one of these, or CCL_RS_OPAQUE(bytes).
typedef uint32_t ccl_rs_dtype;

// A reduction: one of these, or what ccl_rs_op_create or ccl_rs_op_create_premul_sum made.
typedef uint64_t ccl_rs_op;

// The family of drivers that a queue belongs to.
typedef uint32_t ccl_rs_backend;

// The caller's own queue, on which a call on device memory is ordered like a kernel. It is read during the call
// only. Start from CCL_RS_CUDA_QUEUE, CCL_RS_LEVEL_ZERO_QUEUE, CCL_RS_OPENCL_QUEUE or CCL_RS_SYCL_QUEUE.
typedef struct ccl_rs_queue {
  // sizeof(ccl_rs_queue).
  size_t size;
  ccl_rs_backend backend;
  // A CUstream or cudaStream_t, which may be NULL; an immediate ze_command_list_handle_t; a cl_command_queue;
  // or a pointer to a sycl::queue.
  void *handle;
  // On Level Zero, the context and the device that the list was made for.
  void *context;
  void *device;
  // Where the buffers start, in bytes from input and output. Those are device pointers, or on OpenCL cl_mem.
  size_t input_offset;
  size_t output_offset;
} ccl_rs_queue;

// Settings for one communicator and those made from it. Start from CCL_RS_OPTIONS_INIT.
typedef struct ccl_rs_options {
  // sizeof(ccl_rs_options), by which later versions can add fields.
  size_t size;
  // NULL, or "CCL_NAME=value" strings and then NULL. They override the environment.
  const char *const *settings;
  // The same, but these yield to the environment.
  const char *const *defaults;
} ccl_rs_options;

// Names a meeting place. Send its bytes to the ranks by any means. It holds the job's key: keep it out of logs.
typedef struct ccl_rs_unique_id {
  uint8_t bytes[128];
} ccl_rs_unique_id;

// A key-value store that all ranks reach. Give each communicator a store, or a key prefix, of its own.
// The functions return 0, or else fail the start-up. They are called only during ccl_rs_init_with_store.
typedef struct ccl_rs_store {
  // sizeof(ccl_rs_store).
  size_t size;
  // Passed to the functions.
  void *context;
  // Makes the value visible to all ranks.
  int (*set)(void *context, const char *key, const void *value, size_t length);
  // Copies the value, of at most capacity bytes, and sets *length. If there is none yet it waits, or leaves
  // *length at 0.
  int (*get)(void *context, const char *key, void *value, size_t capacity, size_t *length);
} ccl_rs_store;

// Gets a message of any CCL_RS_LOG_ level, without a final newline. It is called from any thread, possibly from
// several at once, and must not call this library.
typedef void (*ccl_rs_log_fn)(int level, const char *message, void *context);

// Folds count elements of next into total, one by one, and returns 0; any other value fails the communicator.
// It is called on pieces of the buffer, aligned to 64 bytes, possibly from several other threads at once.
typedef int (*ccl_rs_fold)(void *context, void *total, const void *next, size_t count);

// Is told that a call has ended. It must return soon, and must not call this library.
typedef void (*ccl_rs_notify)(void *context);

#define CCL_RS_I8 0

#define CCL_RS_U8 1

#define CCL_RS_I16 2

#define CCL_RS_U16 3

#define CCL_RS_I32 4

#define CCL_RS_U32 5

#define CCL_RS_I64 6

#define CCL_RS_U64 7

#define CCL_RS_F16 8

#define CCL_RS_F32 9

#define CCL_RS_F64 10

#define CCL_RS_BF16 11

#define CCL_RS_F8E4M3 12

#define CCL_RS_F8E5M2 13

#define CCL_RS_SUM 0

#define CCL_RS_PROD 1

#define CCL_RS_MIN 2

#define CCL_RS_MAX 3

#define CCL_RS_AVG 4

#define CCL_RS_BIT_AND 5

#define CCL_RS_BIT_OR 6

#define CCL_RS_BIT_XOR 7

#define CCL_RS_CUDA 1

#define CCL_RS_LEVEL_ZERO 2

#define CCL_RS_OPENCL 3

#define CCL_RS_SYCL 4

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *ccl_rs_version(void);

// A few words for a status.
const char *ccl_rs_status_name(int status);

// The whole message of this thread's last error, or "". It is valid until the thread's next error.
const char *ccl_rs_last_error(void);

// The rank that this thread's last error blames, or -1.
int ccl_rs_last_error_rank(void);

// Every rank's output is the reduction of all inputs. In place: input == output.
enum ccl_rs_status ccl_rs_allreduce(struct ccl_rs_comm *comm,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    ccl_rs_dtype dtype,
                                    ccl_rs_op op,
                                    const struct ccl_rs_queue *queue,
                                    struct ccl_rs_request **request);

// The same, but only root has an output.
enum ccl_rs_status ccl_rs_reduce(struct ccl_rs_comm *comm,
                                 const void *input,
                                 void *output,
                                 size_t count,
                                 ccl_rs_dtype dtype,
                                 ccl_rs_op op,
                                 int root,
                                 const struct ccl_rs_queue *queue,
                                 struct ccl_rs_request **request);

// input has count elements for each rank, and output is the reduction of this rank's parts.
// In place: output == input + rank * count.
enum ccl_rs_status ccl_rs_reduce_scatter(struct ccl_rs_comm *comm,
                                         const void *input,
                                         void *output,
                                         size_t count,
                                         ccl_rs_dtype dtype,
                                         ccl_rs_op op,
                                         const struct ccl_rs_queue *queue,
                                         struct ccl_rs_request **request);

// Every rank's output is root's input. In place: input == output.
enum ccl_rs_status ccl_rs_broadcast(struct ccl_rs_comm *comm,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    ccl_rs_dtype dtype,
                                    int root,
                                    const struct ccl_rs_queue *queue,
                                    struct ccl_rs_request **request);

// output has the count elements of each rank's input. In place: input == output + rank * count.
enum ccl_rs_status ccl_rs_allgather(struct ccl_rs_comm *comm,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    ccl_rs_dtype dtype,
                                    const struct ccl_rs_queue *queue,
                                    struct ccl_rs_request **request);

// The same, where rank r gives counts[r] elements. The parts are packed in rank order.
enum ccl_rs_status ccl_rs_allgatherv(struct ccl_rs_comm *comm,
                                     const void *input,
                                     void *output,
                                     const size_t *counts,
                                     ccl_rs_dtype dtype,
                                     const struct ccl_rs_queue *queue,
                                     struct ccl_rs_request **request);

// As ccl_rs_allgather, but only root has an output.
enum ccl_rs_status ccl_rs_gather(struct ccl_rs_comm *comm,
                                 const void *input,
                                 void *output,
                                 size_t count,
                                 ccl_rs_dtype dtype,
                                 int root,
                                 const struct ccl_rs_queue *queue,
                                 struct ccl_rs_request **request);

// Root's input has count elements for each rank's output. In place: output == input + root * count.
enum ccl_rs_status ccl_rs_scatter(struct ccl_rs_comm *comm,
                                  const void *input,
                                  void *output,
                                  size_t count,
                                  ccl_rs_dtype dtype,
                                  int root,
                                  const struct ccl_rs_queue *queue,
                                  struct ccl_rs_request **request);

// Part r of input, of count elements, goes to rank r; part r of output comes from it. In place: input == output.
enum ccl_rs_status ccl_rs_alltoall(struct ccl_rs_comm *comm,
                                   const void *input,
                                   void *output,
                                   size_t count,
                                   ccl_rs_dtype dtype,
                                   const struct ccl_rs_queue *queue,
                                   struct ccl_rs_request **request);

// The same, with a count for each part. The parts are packed in rank order, and the buffers are apart.
enum ccl_rs_status ccl_rs_alltoallv(struct ccl_rs_comm *comm,
                                    const void *input,
                                    const size_t *input_counts,
                                    void *output,
                                    const size_t *output_counts,
                                    ccl_rs_dtype dtype,
                                    const struct ccl_rs_queue *queue,
                                    struct ccl_rs_request **request);

// Ends on no rank before all have reached it.
enum ccl_rs_status ccl_rs_barrier(struct ccl_rs_comm *comm,
                                  const struct ccl_rs_queue *queue,
                                  struct ccl_rs_request **request);

// Sends to peer, which may be this rank. Messages with one source and tag arrive in order.
enum ccl_rs_status ccl_rs_send(struct ccl_rs_comm *comm,
                               const void *input,
                               size_t count,
                               ccl_rs_dtype dtype,
                               int peer,
                               uint64_t tag,
                               const struct ccl_rs_queue *queue,
                               struct ccl_rs_request **request);

// Receives from peer, or CCL_RS_ANY_SOURCE, whose rank a request tells. Count and type must be the sender's.
enum ccl_rs_status ccl_rs_recv(struct ccl_rs_comm *comm,
                               void *output,
                               size_t count,
                               ccl_rs_dtype dtype,
                               int peer,
                               uint64_t tag,
                               const struct ccl_rs_queue *queue,
                               struct ccl_rs_request **request);

// For a wrapper that refuses a call itself. The collective, named as in "reduce_scatter", is counted all the same,
// so that this rank's next call does not pair with the others' last. Returns CCL_RS_INVALID_ARGUMENT.
enum ccl_rs_status ccl_rs_refuse(struct ccl_rs_comm *comm,
                                 const char *collective,
                                 const char *reason);

// Names this thread's collectives on host memory from now on, as by their tensor; NULL or "" ends that. The name is
// copied. Ranks whose names for a call differ get CCL_RS_MISMATCH, with both names.
enum ccl_rs_status ccl_rs_set_match_id(const char *id);

// This rank, from 0.
enum ccl_rs_status ccl_rs_comm_rank(const struct ccl_rs_comm *comm, int *rank);

// The number of ranks.
enum ccl_rs_status ccl_rs_comm_size(const struct ccl_rs_comm *comm, int *size);

// How many collectives this rank has completed. Refused calls count, a fused batch is one and a split is two.
// A grow is one, or two if the ranks fail to meet.
enum ccl_rs_status ccl_rs_comm_completed_calls(const struct ccl_rs_comm *comm, uint64_t *calls);

// Collective: the ranks of each color get a communicator of their own, ordered by key and then by their rank
// here. With CCL_RS_NO_COLOR, *part is NULL.
enum ccl_rs_status ccl_rs_comm_split(struct ccl_rs_comm *comm,
                                     int64_t color,
                                     int64_t key,
                                     struct ccl_rs_comm **part);

// Collective: a communicator of the same ranks, whose calls are independent of this one's.
enum ccl_rs_status ccl_rs_comm_duplicate(struct ccl_rs_comm *comm, struct ccl_rs_comm **copy);

// How long calls wait for a live rank before they fail. 0 is for ever.
enum ccl_rs_status ccl_rs_comm_set_timeout(struct ccl_rs_comm *comm, double seconds);

// Collective: what later sums of floats send between hosts, "exact", "bf16" or "int8", in place of CCL_WIRE. Ranks that
// give different formats get an error. comm may also be an onecclComm_t.
//
// # Safety
// wire ends with a zero byte.
enum ccl_rs_status ccl_rs_comm_set_wire(struct ccl_rs_comm *comm,
                                        const char *wire);

// For a wrapper whose callers may never ask how a call on a device has ended. A call that fails then holds its queue
// until ccl_rs_comm_check or ccl_rs_comm_abort has been called, as CCL_ON_DEVICE_ERROR describes.
enum ccl_rs_status ccl_rs_comm_set_unattended(struct ccl_rs_comm *comm);

// The error that has ended this communicator, on any rank, if one has. It does not wait.
enum ccl_rs_status ccl_rs_comm_check(const struct ccl_rs_comm *comm);

// For a caller whose own limit on a wait has run out: returns CCL_RS_TIMEOUT, and blames the rank that the running
// collective waits for, as a timeout would. It ends nothing. CCL_RS_OK means that none has waited some 20 ms yet.
enum ccl_rs_status ccl_rs_comm_find_late(const struct ccl_rs_comm *comm);

// Ends every wait on this communicator, on all ranks, with an error. Any thread may call it. The handle stays
// valid, to be shrunk and destroyed.
enum ccl_rs_status ccl_rs_comm_abort(struct ccl_rs_comm *comm);

// Collective: waits for all ranks and checks that they made the same calls. It destroys comm even if it fails.
enum ccl_rs_status ccl_rs_comm_close(struct ccl_rs_comm *comm);

// Frees comm without waiting for any rank. If calls that it started are still running, that aborts it.
// A program may also exit without it.
enum ccl_rs_status ccl_rs_comm_destroy(struct ccl_rs_comm *comm);

// Collective: gives each rank a part of so many bytes on the queue's device, all zero. Ranks have to agree on the
// number. It blocks until the others have come, even inside a group.
enum ccl_rs_status ccl_rs_device_window_create(struct ccl_rs_comm *comm,
                                               size_t bytes,
                                               const struct ccl_rs_queue *queue,
                                               struct ccl_rs_device_window **window);

// The same for memory of the caller's, which lies in one plain device allocation. Ranks may bring different sizes.
// The memory stays allocated until all ranks have destroyed the window.
enum ccl_rs_status ccl_rs_device_window_register(struct ccl_rs_comm *comm,
                                                 void *part,
                                                 size_t bytes,
                                                 const struct ccl_rs_queue *queue,
                                                 struct ccl_rs_device_window **window);

// The address at which this rank's device sees the part of peer, which may be this rank. A peer that the device
// cannot reach gives CCL_RS_UNSUPPORTED, here and in the calls below.
enum ccl_rs_status ccl_rs_device_window_part(const struct ccl_rs_device_window *window,
                                             int peer,
                                             void **part);

// Queues a copy from the device memory at source into the part of peer, at offset. This and the next three return
// at once, even inside a group. A later failure comes from ccl_rs_comm_check and from the next call.
enum ccl_rs_status ccl_rs_device_window_put(struct ccl_rs_device_window *window,
                                            const void *source,
                                            size_t bytes,
                                            int peer,
                                            size_t offset,
                                            const struct ccl_rs_queue *queue);

// Queues a copy from the part of peer, at offset, to the device memory at target.
enum ccl_rs_status ccl_rs_device_window_get(struct ccl_rs_device_window *window,
                                            void *target,
                                            size_t bytes,
                                            int peer,
                                            size_t offset,
                                            const struct ccl_rs_queue *queue);

// Queues a signal, which lets one wait of peer end. That rank's queue then sees all that this one wrote before.
enum ccl_rs_status ccl_rs_device_window_signal(struct ccl_rs_device_window *window,
                                               int peer,
                                               const struct ccl_rs_queue *queue);

// Has the queue's later work wait for a signal from peer, and uses it up.
enum ccl_rs_status ccl_rs_device_window_wait(struct ccl_rs_device_window *window,
                                             int peer,
                                             const struct ccl_rs_queue *queue);

// Uses up a signal from peer if there is one: *done is then 1, and else 0. It blocks until the queue has done its
// earlier work, but does not wait for peer. It cannot be captured in a graph.
enum ccl_rs_status ccl_rs_device_window_test(struct ccl_rs_device_window *window,
                                             int peer,
                                             const struct ccl_rs_queue *queue,
                                             int *done);

// Gives the window up without waiting for any rank. Its queued calls keep what they need.
enum ccl_rs_status ccl_rs_device_window_destroy(struct ccl_rs_device_window *window);

// Joins the job of whatever launched this process. Without a launcher, that is a job of one rank.
// Here and below, options may be NULL.
enum ccl_rs_status ccl_rs_init(const struct ccl_rs_options *options, struct ccl_rs_comm **comm);

// Makes all size ranks of a communicator in this process, into comms[0] to comms[size - 1].
// Give each to a thread, or drive them from one thread with requests or groups.
enum ccl_rs_status ccl_rs_init_local(int size,
                                     const struct ccl_rs_options *options,
                                     struct ccl_rs_comm **comms);

// Makes an id. This process need not be a rank, but has to live until the ranks have met.
enum ccl_rs_status ccl_rs_unique_id_create(struct ccl_rs_unique_id *id);

// Meets the other ranks at id, and returns once all have come. This is also how a newcomer joins
// ccl_rs_comm_grow, or ccl_rs_comm_repair with an id.
enum ccl_rs_status ccl_rs_init_with_id(const struct ccl_rs_unique_id *id,
                                       int rank,
                                       int size,
                                       const struct ccl_rs_options *options,
                                       struct ccl_rs_comm **comm);

// Meets the other ranks through the caller's store.
enum ccl_rs_status ccl_rs_init_with_store(const struct ccl_rs_store *store,
                                          int rank,
                                          int size,
                                          const struct ccl_rs_options *options,
                                          struct ccl_rs_comm **comm);

// Meets the other ranks at address, "host:port", where rank 0 listens. CCL_JOB_KEY keeps strangers out.
enum ccl_rs_status ccl_rs_init_with_address(const char *address,
                                            int rank,
                                            int size,
                                            const struct ccl_rs_options *options,
                                            struct ccl_rs_comm **comm);

// Collective over an MPI communicator, given as MPI_Comm_c2f(mpi_comm): makes one with the same ranks.
// The MPI communicator is not used afterwards.
enum ccl_rs_status ccl_rs_init_with_mpi(int32_t fortran_handle,
                                        const struct ccl_rs_options *options,
                                        struct ccl_rs_comm **comm);

// Leaves a value, of at most 1 MiB with its key, for all who hold id. The process that made id keeps it.
enum ccl_rs_status ccl_rs_unique_id_set(const struct ccl_rs_unique_id *id,
                                        const char *key,
                                        const void *value,
                                        size_t length);

// Copies at most capacity bytes of the value under key. *length is its whole length, or 0 if there is none yet.
enum ccl_rs_status ccl_rs_unique_id_get(const struct ccl_rs_unique_id *id,
                                        const char *key,
                                        void *value,
                                        size_t capacity,
                                        size_t *length);

// For a wrapper: sets *on to 1 or 0 by a variable such as "CCL_OP_SYNC", read as the library reads its switches.
enum ccl_rs_status ccl_rs_read_switch(const char *variable,
                                      int *on);

// Sends all log lines to callback instead of stderr, whatever CCL_LOG_LEVEL says. NULL sends them to stderr again.
// A call of the former callback that has begun on another thread may end after this returns.
void ccl_rs_set_log_callback(ccl_rs_log_fn callback,
                             void *context);

// Bytes in one element, or 0 if dtype is no type.
size_t ccl_rs_dtype_size(ccl_rs_dtype dtype);

// An operator for host buffers of dtype, whose elements have at most 1024 bytes. fold must be associative, and
// commutative too across hosts. context must stay valid until the calls that use the operator have ended.
enum ccl_rs_status ccl_rs_op_create(ccl_rs_dtype dtype,
                                    ccl_rs_fold fold,
                                    void *context,
                                    ccl_rs_op *op);

// The sum of each rank's elements times that rank's own factor, which must be whole for integers.
enum ccl_rs_status ccl_rs_op_create_premul_sum(double factor, ccl_rs_op *op);

// The same for calls on a queue, where factor is one element of dtype in device memory. It is read when the queue
// comes to a call.
enum ccl_rs_status ccl_rs_op_create_device_premul_sum(const void *factor,
                                                      ccl_rs_dtype dtype,
                                                      ccl_rs_op *op);

// Calls that have been made with op go on.
enum ccl_rs_status ccl_rs_op_destroy(ccl_rs_op op);

// Begins a range of this thread, such as a training step, in the trace that CCL_TRACE asks for. Ranges nest.
enum ccl_rs_status ccl_rs_range_push(const char *name);

// Ends the range that this thread began last.
enum ccl_rs_status ccl_rs_range_pop(void);

// Makes a working communicator of the ranks that also call this, in their old order. comm fails, if it has not,
// and has still to be destroyed. survivors is NULL or has room for comm's size, and gets each new rank's old one.
// last_call is NULL or gets the last collective that all survivors completed.
enum ccl_rs_status ccl_rs_comm_shrink(struct ccl_rs_comm *comm,
                                      struct ccl_rs_comm **shrunk,
                                      int *survivors,
                                      uint64_t *last_call);

// As ccl_rs_comm_shrink, but new processes take the places of the lost ranks. If id is NULL they call ccl_rs_init,
// as those that `ccl run --replace` starts do. Otherwise all survivors give the same new id, and they call
// ccl_rs_init_with_id. survivors gets the survivors' old ranks, as many as *repaired has ranks that are no
// newcomers. If the newcomers do not come in time this fails, and comm can still be shrunk or repaired.
enum ccl_rs_status ccl_rs_comm_repair(struct ccl_rs_comm *comm,
                                      const struct ccl_rs_unique_id *id,
                                      struct ccl_rs_comm **repaired,
                                      int *survivors,
                                      uint64_t *last_call);

// Collective: makes a communicator of size ranks, in which comm's keep their numbers. The further ranks call
// ccl_rs_init_with_id with id, which is new. One member has to give it, and the others may give NULL.
// It succeeds on all ranks or on none. Either way comm goes on working, unless it has lost a rank.
enum ccl_rs_status ccl_rs_comm_grow(struct ccl_rs_comm *comm,
                                    const struct ccl_rs_unique_id *id,
                                    int size,
                                    struct ccl_rs_comm **grown);

// The ranks that joined in the grow or repair that made comm, in order. ranks is NULL or has room for comm's size.
enum ccl_rs_status ccl_rs_comm_newcomers(const struct ccl_rs_comm *comm,
                                         int *ranks,
                                         int *count);

// 1 if this rank is one of comm's newcomers, which lack the others' state, and else 0.
enum ccl_rs_status ccl_rs_comm_is_newcomer(const struct ccl_rs_comm *comm, int *is_newcomer);

// Waits for the call to end, frees the request, and returns the call's status.
// source is NULL, or gets the rank that sent for a receive and -1 for other calls.
// Inside the call's open group, or an operator of its communicator, it returns CCL_RS_INVALID_USAGE and frees nothing.
enum ccl_rs_status ccl_rs_request_wait(struct ccl_rs_request *request,
                                       int *source);

// Sets *done to 0 if the call has not ended. Else it sets it to 1 and does what ccl_rs_request_wait does.
enum ccl_rs_status ccl_rs_request_test(struct ccl_rs_request *request, int *done, int *source);

// Has notify called once, on any thread, when the call has ended; at once if it has. The request stays as it is.
// Inside the call's open group it returns CCL_RS_INVALID_USAGE.
enum ccl_rs_status ccl_rs_request_notify(struct ccl_rs_request *request,
                                         ccl_rs_notify notify,
                                         void *context);

// Frees the request without waiting. The call goes on, and its buffers stay in use.
enum ccl_rs_status ccl_rs_request_free(struct ccl_rs_request *request);

// From here this thread's calls, on any communicators, are only checked and kept. Groups nest.
enum ccl_rs_status ccl_rs_group_start(void);

// The outermost end starts the kept calls together, and waits for the host calls that have no request.
// It returns the first error of those. If a call was refused, none starts and it returns that error.
// Small allreduces travel as one.
enum ccl_rs_status ccl_rs_group_end(void);

// Collective: gives each rank a part of so many bytes, all zero, which starts on a page. Ranks have to agree on
// the number. It counts as two calls, and runs at once even inside a group, as all calls on a window do.
enum ccl_rs_status ccl_rs_window_create(struct ccl_rs_comm *comm,
                                        size_t bytes,
                                        struct ccl_rs_window **window);

// Where the part of peer, which may be this rank, is mapped until the window is destroyed. This rank's own part can
// be the buffer of any call. A peer on another host gives CCL_RS_UNSUPPORTED, here and in the calls below.
enum ccl_rs_status ccl_rs_window_part(const struct ccl_rs_window *window,
                                      int peer,
                                      void **part);

// Copies bytes from source into the part of peer, at offset.
enum ccl_rs_status ccl_rs_window_put(struct ccl_rs_window *window,
                                     const void *source,
                                     size_t bytes,
                                     int peer,
                                     size_t offset);

// Copies bytes from the part of peer, at offset, to target.
enum ccl_rs_status ccl_rs_window_get(struct ccl_rs_window *window,
                                     void *target,
                                     size_t bytes,
                                     int peer,
                                     size_t offset);

// Lets one wait of peer end. That rank then sees all that this thread wrote before. Signals add up.
enum ccl_rs_status ccl_rs_window_signal(struct ccl_rs_window *window, int peer);

// Waits for a signal from peer, and uses it up. It fails if peer dies or destroys its window first.
enum ccl_rs_status ccl_rs_window_wait(struct ccl_rs_window *window, int peer);

// The same without blocking: *done is 1 if there was a signal, and else 0.
enum ccl_rs_status ccl_rs_window_test(struct ccl_rs_window *window, int peer, int *done);

// Unmaps the window without waiting for any rank, before or after its communicator is destroyed. No running call
// may have a buffer in it.
enum ccl_rs_status ccl_rs_window_destroy(struct ccl_rs_window *window);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CCL_RS_H */
