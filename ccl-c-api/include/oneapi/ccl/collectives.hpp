// The calls, on untyped pointers, typed pointers and SYCL's buffers.
// Each also takes, in this order: the communicator, a stream if any, attributes, and events to wait for.
#pragma once

#include "call.hpp"

namespace ccl {
inline namespace rs {

#define CCL_RS_LIST(...) __VA_ARGS__
#define CCL_RS_TYPED template <class T, class = typename std::enable_if<is_native_type_supported<T>()>::type>
#define CCL_RS_CLASS template <class T, class = typename std::enable_if<is_class_supported<T>()>::type>
#define CCL_RS_EACH vector_class<reference_wrapper_class<T>>
#define CCL_RS_T native_type_info<T>::dtype

// Defines `name` with and without a stream.
#define CCL_RS_CALL(head, name, Attr, parameters, arguments)                                                     \
    head event name(CCL_RS_LIST parameters, const communicator &comm, const Attr &attr = Attr(),                 \
                    const vector_class<event> &deps = {}) {                                                      \
        return detail::call(#name, comm, stream(), attr.values, deps).name arguments;                            \
    }                                                                                                            \
    head event name(CCL_RS_LIST parameters, const communicator &comm, const stream &on,                          \
                    const Attr &attr = Attr(), const vector_class<event> &deps = {}) {                           \
        return detail::call(#name, comm, on, attr.values, deps).name arguments;                                  \
    }

CCL_RS_CALL(inline, allreduce, allreduce_attr,
            (const void *send_buf, void *recv_buf, size_t count, datatype dtype, reduction rtype),
            (send_buf, recv_buf, count, dtype, rtype))
CCL_RS_CALL(CCL_RS_TYPED, allreduce, allreduce_attr,
            (const T *send_buf, T *recv_buf, size_t count, reduction rtype),
            (send_buf, recv_buf, count, CCL_RS_T, rtype))
CCL_RS_CALL(CCL_RS_CLASS, allreduce, allreduce_attr,
            (const T &send_buf, T &recv_buf, size_t count, reduction rtype),
            (send_buf, recv_buf, count, CCL_RS_T, rtype))

CCL_RS_CALL(inline, reduce, reduce_attr,
            (const void *send_buf, void *recv_buf, size_t count, datatype dtype, reduction rtype, int root),
            (send_buf, recv_buf, count, dtype, rtype, root))
CCL_RS_CALL(CCL_RS_TYPED, reduce, reduce_attr,
            (const T *send_buf, T *recv_buf, size_t count, reduction rtype, int root),
            (send_buf, recv_buf, count, CCL_RS_T, rtype, root))
CCL_RS_CALL(CCL_RS_CLASS, reduce, reduce_attr,
            (const T &send_buf, T &recv_buf, size_t count, reduction rtype, int root),
            (send_buf, recv_buf, count, CCL_RS_T, rtype, root))

CCL_RS_CALL(inline, reduce_scatter, reduce_scatter_attr,
            (const void *send_buf, void *recv_buf, size_t recv_count, datatype dtype, reduction rtype),
            (send_buf, recv_buf, recv_count, dtype, rtype))
CCL_RS_CALL(CCL_RS_TYPED, reduce_scatter, reduce_scatter_attr,
            (const T *send_buf, T *recv_buf, size_t recv_count, reduction rtype),
            (send_buf, recv_buf, recv_count, CCL_RS_T, rtype))
CCL_RS_CALL(CCL_RS_CLASS, reduce_scatter, reduce_scatter_attr,
            (const T &send_buf, T &recv_buf, size_t recv_count, reduction rtype),
            (send_buf, recv_buf, recv_count, CCL_RS_T, rtype))

CCL_RS_CALL(inline, broadcast, broadcast_attr, (void *buf, size_t count, datatype dtype, int root),
            (buf, buf, count, dtype, root))
CCL_RS_CALL(CCL_RS_TYPED, broadcast, broadcast_attr, (T *buf, size_t count, int root),
            (buf, buf, count, CCL_RS_T, root))
CCL_RS_CALL(CCL_RS_CLASS, broadcast, broadcast_attr, (T &buf, size_t count, int root),
            (buf, buf, count, CCL_RS_T, root))
CCL_RS_CALL(inline, broadcast, broadcast_attr,
            (const void *send_buf, void *recv_buf, size_t count, datatype dtype, int root),
            (send_buf, recv_buf, count, dtype, root))
CCL_RS_CALL(CCL_RS_TYPED, broadcast, broadcast_attr, (const T *send_buf, T *recv_buf, size_t count, int root),
            (send_buf, recv_buf, count, CCL_RS_T, root))
CCL_RS_CALL(CCL_RS_CLASS, broadcast, broadcast_attr, (const T &send_buf, T &recv_buf, size_t count, int root),
            (send_buf, recv_buf, count, CCL_RS_T, root))

CCL_RS_CALL(inline, allgather, allgather_attr,
            (const void *send_buf, void *recv_buf, size_t send_count, datatype dtype),
            (send_buf, recv_buf, send_count, dtype))
CCL_RS_CALL(CCL_RS_TYPED, allgather, allgather_attr, (const T *send_buf, T *recv_buf, size_t send_count),
            (send_buf, recv_buf, send_count, CCL_RS_T))
CCL_RS_CALL(CCL_RS_CLASS, allgather, allgather_attr, (const T &send_buf, T &recv_buf, size_t send_count),
            (send_buf, recv_buf, send_count, CCL_RS_T))
CCL_RS_CALL(inline, allgather, allgather_attr,
            (const void *send_buf, const vector_class<void *> &recv_bufs, size_t send_count, datatype dtype),
            (send_buf, recv_bufs, send_count, dtype))
CCL_RS_CALL(CCL_RS_TYPED, allgather, allgather_attr,
            (const T *send_buf, const vector_class<T *> &recv_bufs, size_t send_count),
            (send_buf, recv_bufs, send_count, CCL_RS_T))
CCL_RS_CALL(CCL_RS_CLASS, allgather, allgather_attr,
            (const T &send_buf, const CCL_RS_EACH &recv_bufs, size_t send_count),
            (send_buf, recv_bufs, send_count, CCL_RS_T))

CCL_RS_CALL(inline, allgatherv, allgatherv_attr,
            (const void *send_buf, size_t send_count, void *recv_buf, const vector_class<size_t> &recv_counts,
             datatype dtype), (send_buf, send_count, recv_buf, recv_counts, dtype))
CCL_RS_CALL(CCL_RS_TYPED, allgatherv, allgatherv_attr,
            (const T *send_buf, size_t send_count, T *recv_buf, const vector_class<size_t> &recv_counts),
            (send_buf, send_count, recv_buf, recv_counts, CCL_RS_T))
CCL_RS_CALL(CCL_RS_CLASS, allgatherv, allgatherv_attr,
            (const T &send_buf, size_t send_count, T &recv_buf, const vector_class<size_t> &recv_counts),
            (send_buf, send_count, recv_buf, recv_counts, CCL_RS_T))
CCL_RS_CALL(inline, allgatherv, allgatherv_attr,
            (const void *send_buf, size_t send_count, const vector_class<void *> &recv_bufs,
             const vector_class<size_t> &recv_counts, datatype dtype),
            (send_buf, send_count, recv_bufs, recv_counts, dtype))
CCL_RS_CALL(CCL_RS_TYPED, allgatherv, allgatherv_attr,
            (const T *send_buf, size_t send_count, const vector_class<T *> &recv_bufs,
             const vector_class<size_t> &recv_counts),
            (send_buf, send_count, recv_bufs, recv_counts, CCL_RS_T))
CCL_RS_CALL(CCL_RS_CLASS, allgatherv, allgatherv_attr,
            (const T &send_buf, size_t send_count, const CCL_RS_EACH &recv_bufs,
             const vector_class<size_t> &recv_counts),
            (send_buf, send_count, recv_bufs, recv_counts, CCL_RS_T))

CCL_RS_CALL(inline, gather, gather_attr,
            (const void *send_buf, void *recv_buf, size_t count, datatype dtype, int root),
            (send_buf, recv_buf, count, dtype, root))
CCL_RS_CALL(CCL_RS_TYPED, gather, gather_attr, (const T *send_buf, T *recv_buf, size_t count, int root),
            (send_buf, recv_buf, count, CCL_RS_T, root))
CCL_RS_CALL(CCL_RS_CLASS, gather, gather_attr, (const T &send_buf, T &recv_buf, size_t count, int root),
            (send_buf, recv_buf, count, CCL_RS_T, root))

CCL_RS_CALL(inline, scatter, scatter_attr,
            (const void *send_buf, void *recv_buf, size_t count, datatype dtype, int root),
            (send_buf, recv_buf, count, dtype, root))
CCL_RS_CALL(CCL_RS_TYPED, scatter, scatter_attr, (const T *send_buf, T *recv_buf, size_t count, int root),
            (send_buf, recv_buf, count, CCL_RS_T, root))
CCL_RS_CALL(CCL_RS_CLASS, scatter, scatter_attr, (const T &send_buf, T &recv_buf, size_t count, int root),
            (send_buf, recv_buf, count, CCL_RS_T, root))

CCL_RS_CALL(inline, alltoall, alltoall_attr,
            (const void *send_buf, void *recv_buf, size_t count, datatype dtype),
            (send_buf, recv_buf, count, dtype))
CCL_RS_CALL(CCL_RS_TYPED, alltoall, alltoall_attr, (const T *send_buf, T *recv_buf, size_t count),
            (send_buf, recv_buf, count, CCL_RS_T))
CCL_RS_CALL(CCL_RS_CLASS, alltoall, alltoall_attr, (const T &send_buf, T &recv_buf, size_t count),
            (send_buf, recv_buf, count, CCL_RS_T))
CCL_RS_CALL(inline, alltoall, alltoall_attr,
            (const vector_class<void *> &send_bufs, const vector_class<void *> &recv_bufs, size_t count,
             datatype dtype), (send_bufs, recv_bufs, count, dtype))
CCL_RS_CALL(CCL_RS_TYPED, alltoall, alltoall_attr,
            (const vector_class<T *> &send_bufs, const vector_class<T *> &recv_bufs, size_t count),
            (send_bufs, recv_bufs, count, CCL_RS_T))
CCL_RS_CALL(CCL_RS_CLASS, alltoall, alltoall_attr,
            (const CCL_RS_EACH &send_bufs, const CCL_RS_EACH &recv_bufs, size_t count),
            (send_bufs, recv_bufs, count, CCL_RS_T))

CCL_RS_CALL(inline, alltoallv, alltoallv_attr,
            (const void *send_buf, const vector_class<size_t> &send_counts, void *recv_buf,
             const vector_class<size_t> &recv_counts, datatype dtype),
            (send_buf, send_counts, recv_buf, recv_counts, dtype))
CCL_RS_CALL(CCL_RS_TYPED, alltoallv, alltoallv_attr,
            (const T *send_buf, const vector_class<size_t> &send_counts, T *recv_buf,
             const vector_class<size_t> &recv_counts),
            (send_buf, send_counts, recv_buf, recv_counts, CCL_RS_T))
CCL_RS_CALL(CCL_RS_CLASS, alltoallv, alltoallv_attr,
            (const T &send_buf, const vector_class<size_t> &send_counts, T &recv_buf,
             const vector_class<size_t> &recv_counts),
            (send_buf, send_counts, recv_buf, recv_counts, CCL_RS_T))
CCL_RS_CALL(inline, alltoallv, alltoallv_attr,
            (const vector_class<void *> &send_bufs, const vector_class<size_t> &send_counts,
             const vector_class<void *> &recv_bufs, const vector_class<size_t> &recv_counts, datatype dtype),
            (send_bufs, send_counts, recv_bufs, recv_counts, dtype))
CCL_RS_CALL(CCL_RS_TYPED, alltoallv, alltoallv_attr,
            (const vector_class<T *> &send_bufs, const vector_class<size_t> &send_counts,
             const vector_class<T *> &recv_bufs, const vector_class<size_t> &recv_counts),
            (send_bufs, send_counts, recv_bufs, recv_counts, CCL_RS_T))
CCL_RS_CALL(CCL_RS_CLASS, alltoallv, alltoallv_attr,
            (const CCL_RS_EACH &send_bufs, const vector_class<size_t> &send_counts,
             const CCL_RS_EACH &recv_bufs, const vector_class<size_t> &recv_counts),
            (send_bufs, send_counts, recv_bufs, recv_counts, CCL_RS_T))

CCL_RS_CALL(inline, send, pt2pt_attr, (const void *buf, size_t count, datatype dtype, int peer),
            (buf, count, dtype, peer))
CCL_RS_CALL(CCL_RS_TYPED, send, pt2pt_attr, (const T *buf, size_t count, int peer),
            (buf, count, CCL_RS_T, peer))
CCL_RS_CALL(CCL_RS_CLASS, send, pt2pt_attr, (const T &buf, size_t count, int peer),
            (buf, count, CCL_RS_T, peer))

CCL_RS_CALL(inline, recv, pt2pt_attr, (void *buf, size_t count, datatype dtype, int peer),
            (buf, count, dtype, peer))
CCL_RS_CALL(CCL_RS_TYPED, recv, pt2pt_attr, (T *buf, size_t count, int peer), (buf, count, CCL_RS_T, peer))
CCL_RS_CALL(CCL_RS_CLASS, recv, pt2pt_attr, (T &buf, size_t count, int peer), (buf, count, CCL_RS_T, peer))

#undef CCL_RS_LIST
#undef CCL_RS_TYPED
#undef CCL_RS_CLASS
#undef CCL_RS_EACH
#undef CCL_RS_T
#undef CCL_RS_CALL

inline event barrier(const communicator &comm, const stream &on, const barrier_attr &attr = barrier_attr(),
                     const vector_class<event> &deps = {}) {
    return detail::call("barrier", comm, on, attr.values, deps).barrier();
}

inline event barrier(const communicator &comm, const barrier_attr &attr = barrier_attr(),
                     const vector_class<event> &deps = {}) {
    return barrier(comm, stream(), attr, deps);
}

} // namespace rs
} // namespace ccl
