// Events and groups.
#pragma once

#include "communicator.hpp"

namespace ccl {
inline namespace rs {
namespace detail {

// Copies that stand in for a call's buffers, where ccl_rs.h cannot take them as they are.
struct staging {
    std::unique_ptr<char[]> input, output;
    std::function<void()> deliver;
    std::shared_ptr<void> reduction;
    callback_guard guarded;
};

// A call that has been made.
struct operation {
    std::shared_ptr<comm_state> comm;
    ccl_rs_request *request = nullptr;
    std::unique_ptr<staging> staged;
    std::exception_ptr failure;
    bool in_open_group = false, is_collective = true;

    // Whether it has ended. It keeps the failure.
    bool advance(bool wait) {
        if (!comm) return true;
        int done = 1;
        auto status = CCL_RS_OK;
        if (request) status = wait ? ccl_rs_request_wait(request, nullptr) : ccl_rs_request_test(request, &done, nullptr);
        // The wait was refused, as in an open group, and the call has yet to end.
        if (wait && status == CCL_RS_INVALID_USAGE) return false;
        if (done) end(status);
        return done;
    }

    void end(ccl_rs_status status) {
        try {
            check(status, staged ? staged->guarded.cause() : "");
            if (staged && staged->deliver) staged->deliver();
        } catch (...) {
            failure = std::current_exception();
        }
        request = nullptr;
        staged.reset();
        comm.reset();
    }

    // As with oneCCL on a CPU, dropping an event waits. The library has printed any failure.
    ~operation() {
        if (!request || advance(true)) return;
        ccl_rs_request_free(request);
        // The call still uses the copies.
        (void)staged.release();
    }
};

struct open_group {
    unsigned depth;
    std::vector<std::shared_ptr<operation>> operations;
};

// Null outside a group. A plain pointer, since destructors of statics run after those of thread-locals.
CCL_API inline open_group *&current_group() {
    static thread_local open_group *group = nullptr;
    return group;
}

} // namespace detail

// One thread at a time may use an event. A call's failure is thrown by every wait or test.
class event {
public:
    event() noexcept = default;
    explicit event(std::shared_ptr<detail::operation> operation) noexcept : operation_(std::move(operation)) {}
    event(event &&) noexcept = default;
    event &operator=(event &&) noexcept = default;

    // Inside the call's group this throws, since no data moves before group_end.
    void wait() const { advance(true); }
    bool test() const { return advance(false); }
    explicit operator bool() const { return test(); }
    // Other ranks depend on a call, so none is ever cancelled.
    bool cancel() const { return false; }

    bool operator==(const event &other) const noexcept { return this == &other; }
    bool operator!=(const event &other) const noexcept { return this != &other; }

    const detail::operation *state() const { return operation_.get(); }

private:
    bool advance(bool wait) const {
        if (!operation_) return true;
        const bool done = operation_->advance(wait);
        if (wait && !done) detail::check(CCL_RS_INVALID_USAGE);
        if (operation_->failure) std::rethrow_exception(operation_->failure);
        return done;
    }

    std::shared_ptr<detail::operation> operation_;
};

inline void group_start() {
    detail::check(ccl_rs_group_start());
    auto &group = detail::current_group();
    if (!group) group = new detail::open_group();
    group->depth++;
}

// The outermost end starts the group's calls together, and waits for them all.
inline void group_end() {
    auto &current = detail::current_group();
    if (!current || --current->depth > 0) return detail::check(ccl_rs_group_end());
    const std::unique_ptr<detail::open_group> group(current);
    current = nullptr;
    detail::operation whole;
    whole.end(ccl_rs_group_end());
    for (const auto &operation : group->operations) {
        operation->in_open_group = false;
        operation->advance(true);
        if (!whole.failure) whole.failure = operation->failure;
    }
    if (whole.failure) std::rethrow_exception(whole.failure);
}

} // namespace rs
} // namespace ccl
