// Allocation, registration and windows. These go through oneCCL's C API, which takes the same communicators.
#pragma once

#include "../ccl.h"
#include "collectives.hpp"

#define CCL_WIN_DEFAULT 0
#define CCL_WIN_COLL_SYMMETRIC 1

namespace ccl {
inline namespace rs {
namespace detail {

inline void check(onecclResult_t result) {
    if (result == onecclSuccess) return;
    const char *message = onecclGetLastError(nullptr);
    if (result == onecclInvalidArgument) throw invalid_argument("", "", message);
    if (result == onecclNotImplemented) throw unsupported("", "", message);
    throw exception(message);
}

inline onecclComm_t c_handle(const communicator &comm) { return reinterpret_cast<onecclComm_t>(comm.state()->handle); }

} // namespace detail

// Device memory of the stream's queue, or host memory for a stream without one.
inline void mem_alloc(const stream &op_stream, size_t size, void **ptr) {
    if (!op_stream.state()) return detail::check(onecclMemAlloc(ptr, size));
    if (!ptr) throw invalid_argument("", "mem_alloc", "ptr is null");
    *ptr = op_stream.state()->allocate(std::max<size_t>(size, 1));
    if (!*ptr) throw exception("", "mem_alloc", "the device has no room for " + std::to_string(size) + " bytes");
}

inline void mem_free(const stream &op_stream, void *ptr) {
    if (!op_stream.state()) return detail::check(onecclMemFree(ptr));
    op_stream.state()->free(ptr);
}

inline void comm_register(const communicator &comm, void *buffer, size_t size, void **handle) {
    detail::check(onecclCommRegister(detail::c_handle(comm), buffer, size, handle));
}

inline void comm_deregister(const communicator &comm, void *handle) {
    detail::check(onecclCommDeregister(detail::c_handle(comm), handle));
}

struct window_data;
using window_t = window_data *;

inline window_t comm_window_register_v2(const communicator &comm, void *buffer, size_t size, int win_flags) {
    const auto &state = *comm.state();
    // The library learns a communicator's device and context from a call on a queue.
    if (state.on_device.state() && state.in_context.state())
        barrier(comm, stream(state.in_context.state()->make_queue(*state.on_device.state())));
    const auto flags = win_flags & CCL_WIN_COLL_SYMMETRIC ? ONECCL_WINDOW_COLL_SYMMETRIC : ONECCL_WINDOW_DEFAULT;
    onecclWindow_t made;
    detail::check(onecclCommWindowRegister(detail::c_handle(comm), buffer, size, &made, flags));
    return static_cast<window_t>(made);
}

inline void comm_window_deregister(const communicator &comm, window_t &win) {
    detail::check(onecclCommWindowDeregister(detail::c_handle(comm), win));
    win = nullptr;
}

// It is deregistered at the end of its life, which may be after its communicator's.
class window {
public:
    explicit window(window_t handle) : handle_(handle) {}

private:
    friend void comm_window_deregister(const communicator &, window &);

    struct deregister {
        void operator()(window_t handle) const { onecclCommWindowDeregister(nullptr, handle); }
    };

    std::unique_ptr<window_data, deregister> handle_;
};

inline window comm_window_register(const communicator &comm, void *buffer, size_t size, int win_flags) {
    return window(comm_window_register_v2(comm, buffer, size, win_flags));
}

inline void comm_window_deregister(const communicator &, window &win) { win.handle_.reset(); }

// *out_ptr is null for a peer that this rank cannot reach.
inline void get_peer_device_pointer(window_t win, size_t offset, int peer, void **out_ptr) {
    detail::check(onecclGetPeerDevicePointer(win, offset, peer, out_ptr));
}

inline void get_lsa_device_pointer(window_t win, size_t offset, int lsa_peer, void **out_ptr) {
    detail::check(onecclGetLsaDevicePointer(win, offset, lsa_peer, out_ptr));
}

inline void get_local_device_pointer(window_t win, size_t offset, void **out_ptr) {
    detail::check(onecclGetLocalDevicePointer(win, offset, out_ptr));
}

} // namespace rs
} // namespace ccl
