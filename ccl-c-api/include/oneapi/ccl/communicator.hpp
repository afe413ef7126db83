// Communicators, and the reductions that belong to one.
#pragma once

#include "datatypes.hpp"
#include "scratch.hpp"
#include "stream.hpp"

#include <cmath>
#include <cstdio>
#include <deque>

namespace ccl {
inline namespace rs {
namespace detail {

// Shared by a communicator and its running calls, so that these outlive it.
struct comm_state {
    ccl_rs_comm *handle = nullptr;
    int rank = 0, size = 0;
    bool synchronous = is_switched_on("CCL_OP_SYNC");
    std::mutex mutex;
    std::map<reduction, std::pair<ccl_rs_op, datatype>> reductions;
    int last_reduction = static_cast<int>(reduction::predefined_ops);
    device on_device;
    context in_context;
    scratch_pool scratch;
    // Calls on queues whose events were dropped. Destroying the communicator would abort them.
    std::deque<ccl_rs_request *> unattended;
    // By the identity of an out-of-order queue: that queue, and an in-order one that runs its calls.
    std::map<size_t, std::pair<std::shared_ptr<native_queue>, std::shared_ptr<native_queue>>> stand_ins;

    // The queue itself once there are too many to keep.
    std::shared_ptr<native_queue> stand_in_for(const std::shared_ptr<native_queue> &queue) {
        const size_t max_stand_ins = 64;
        std::lock_guard<std::mutex> lock(mutex);
        const auto found = stand_ins.find(queue->identity);
        if (found != stand_ins.end()) return found->second.second;
        if (stand_ins.size() == max_stand_ins) return queue;
        auto made = queue->make_in_order();
        stand_ins[queue->identity] = {queue, made};
        return made;
    }

    void keep_until_ended(ccl_rs_request *request) {
        std::lock_guard<std::mutex> lock(mutex);
        unattended.push_back(request);
        while (!unattended.empty()) {
            int done = 0;
            ccl_rs_request_test(unattended.front(), &done, nullptr);
            if (!done) break;
            unattended.pop_front();
        }
    }

    // The library has printed any failure.
    void wait_for_unattended() {
        std::lock_guard<std::mutex> lock(mutex);
        for (auto *request : unattended) ccl_rs_request_wait(request, nullptr);
        unattended.clear();
    }

    ~comm_state() {
        wait_for_unattended();
        for (const auto &made : reductions) ccl_rs_op_destroy(made.second.first);
        if (handle) ccl_rs_comm_destroy(handle);
    }
};

template <class T> T load(const void *address) {
    T value;
    std::memcpy(&value, address, sizeof value);
    return value;
}

inline double from_float16(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double finite = exponent ? std::ldexp(fraction + 1024, exponent - 25) : std::ldexp(fraction, -24);
    return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NAN : HUGE_VAL);
}

// PyTorch's XCCL backend passes a float where a bfloat16 is due, so its low half is read as the factor.
inline void warn_if_half_of_a_float(double factor) {
    const double magnitude = std::fabs(factor);
    if (magnitude >= std::ldexp(1.0, -24) && magnitude <= std::ldexp(1.0, 24)) return;
    static std::once_flag once;
    std::call_once(once, [factor] {
        std::fprintf(stderr, "ccl error: the bfloat16 factor of a pre-multiplied sum is %g. If the caller passed a 4-byte "
                             "float, as PyTorch's XCCL backend does, the results are WRONG: scale the tensor first and "
                             "use a plain sum\n", factor);
    });
}

inline double factor_of(const void *scalar, datatype dtype) {
    if (dtype == datatype::float64) return load<double>(scalar);
    if (dtype == datatype::float32) return load<float>(scalar);
    if (dtype == datatype::float16) return from_float16(load<uint16_t>(scalar));
    if (dtype == datatype::bfloat16) {
        const uint32_t bits = uint32_t{load<uint16_t>(scalar)} << 16;
        warn_if_half_of_a_float(load<float>(&bits));
        return load<float>(&bits);
    }
    // Products wrap, so the sign that a narrower type's top bit stands for makes no difference.
    int64_t whole = 0;
    std::memcpy(&whole, scalar, size_of(dtype));
    if (whole > int64_t{1} << 53 || whole < -(int64_t{1} << 53))
        throw invalid_argument("", "reduction_create_pre_mul_sum", "the scalar is beyond 2^53");
    return static_cast<double>(whole);
}

} // namespace detail

class communicator final {
public:
    using device_type = device::native_t;
    using context_type = context::native_t;

    // Takes over a communicator of ccl_rs.h.
    explicit communicator(ccl_rs_comm *handle, const device &on = {}, const context &in = {})
        : state_(std::make_shared<detail::comm_state>()) {
        state_->handle = handle;
        state_->on_device = on;
        state_->in_context = in;
        detail::check(ccl_rs_comm_rank(handle, &state_->rank));
        detail::check(ccl_rs_comm_size(handle, &state_->size));
    }

    communicator(communicator &&) = default;
    communicator &operator=(communicator &&) = default;

    int rank() const { return state()->rank; }
    int size() const { return state()->size; }
    device get_device() const { return state()->on_device; }
    context get_context() const { return state()->in_context; }

    // Collective: waits for all ranks and their calls, and checks that they made the same ones. No call may follow.
    void finalize() {
        auto &own = *state();
        if (!own.handle) return;
        own.wait_for_unattended();
        ccl_rs_comm *const handle = own.handle;
        own.handle = nullptr;
        // Asking for a failure lets the queues go on that it holds.
        ccl_rs_comm_check(handle);
        detail::check(ccl_rs_comm_close(handle));
    }

    // Collective, and not in oneCCL: sets the format in which sums of floats travel between hosts, as CCL_WIRE does.
    void set_wire(const std::string &wire) const { detail::check(ccl_rs_comm_set_wire(state()->handle, wire.c_str())); }

    communicator split(int color, int key, bool = false) const {
        ccl_rs_comm *part;
        detail::check(ccl_rs_comm_split(state()->handle, static_cast<uint32_t>(color), key, &part));
        return communicator(part, get_device(), get_context());
    }

    const std::shared_ptr<detail::comm_state> &state() const {
        if (!state_) throw invalid_argument("", "", "the communicator has been moved from");
        return state_;
    }

private:
    std::shared_ptr<detail::comm_state> state_;
};

inline communicator split_communicator(const communicator &comm, int color, int key) {
    return comm.split(color, key);
}

inline void reduction_create_pre_mul_sum(reduction *rtype, void *scalar, datatype dtype,
                                         scalar_residence_type residence, const communicator &comm) {
    const char *function = "reduction_create_pre_mul_sum";
    if (!rtype || !scalar) throw invalid_argument("", function, rtype ? "scalar is null" : "rtype is null");
    if (!detail::is_built_in(dtype)) throw invalid_argument("", function, "dtype is not built in");
    auto &state = *comm.state();
    ccl_rs_op op;
    if (residence == scalar_residence_type::scalar_host_immediate)
        detail::check(ccl_rs_op_create_premul_sum(detail::factor_of(scalar, dtype), &op));
    else if (residence == scalar_residence_type::scalar_device)
        detail::check(ccl_rs_op_create_device_premul_sum(scalar, static_cast<ccl_rs_dtype>(dtype), &op));
    else
        throw invalid_argument("", function, "residence is no scalar_residence_type");
    std::lock_guard<std::mutex> lock(state.mutex);
    *rtype = static_cast<reduction>(++state.last_reduction);
    state.reductions[*rtype] = {op, dtype};
}

inline void reduction_destroy(reduction rtype, const communicator &comm) {
    auto &state = *comm.state();
    std::lock_guard<std::mutex> lock(state.mutex);
    const auto found = state.reductions.find(rtype);
    if (found == state.reductions.end())
        throw invalid_argument("", "reduction_destroy", "this communicator has no such reduction");
    ccl_rs_op_destroy(found->second.first);
    state.reductions.erase(found);
}

} // namespace rs
} // namespace ccl
