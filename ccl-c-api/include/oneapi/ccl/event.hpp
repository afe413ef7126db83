// Events and groups.
#pragma once

#include "operation.hpp"

namespace ccl {
inline namespace rs {

// One thread at a time may use an event. A call's failure is thrown by every wait or test.
class event {
public:
    using native_t = detail::event_t;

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

    // A call on the host has no event of SYCL's, so this waits for it, and gives one that has come.
    template <class Native = native_t> Native &get_native() const {
        if (operation_ && operation_->passed) return *static_cast<Native *>(operation_->passed->address);
        wait();
        static auto *has_come = new Native();
        return *has_come;
    }

    template <class Native> static event create_from_native(const Native &native_event) {
        auto operation = std::make_shared<detail::operation>();
        operation->passed = detail::wrapper_of<Native>::make(native_event);
        return event(std::move(operation));
    }

    bool operator==(const event &other) const noexcept { return this == &other; }
    bool operator!=(const event &other) const noexcept { return this != &other; }

    const detail::operation *state() const { return operation_.get(); }

private:
    bool advance(bool wait) const {
        if (!operation_) return true;
        if (operation_->in_open_group) {
            if (!wait) return false;
            throw exception("", "wait", "the call cannot start before its group has ended");
        }
        const bool done = operation_->advance(wait);
        if (wait && !done) detail::check(CCL_RS_INVALID_USAGE);
        if (operation_->failure) std::rethrow_exception(operation_->failure);
        return done;
    }

    std::shared_ptr<detail::operation> operation_;
};

template <class Native, class = typename std::enable_if<is_event_supported<Native>()>::type>
event create_event(Native &&native_event) {
    return event::create_from_native(native_event);
}

inline void group_start() {
    detail::check(ccl_rs_group_start());
    auto &group = detail::current_group();
    if (!group) group = new detail::open_group();
    group->depth++;
}

// The outermost end starts the group's calls together. It waits for those on the host.
inline void group_end() {
    auto &current = detail::current_group();
    if (!current || --current->depth > 0) return detail::check(ccl_rs_group_end());
    const std::unique_ptr<detail::open_group> group(current);
    current = nullptr;
    detail::operation whole;
    whole.end(ccl_rs_group_end());
    for (const auto &operation : group->operations) {
        operation->in_open_group = false;
        if (!operation->queue) continue;
        if (!whole.failure) {
            operation->finish_queueing();
            continue;
        }
        operation->failure = whole.failure;
        if (operation->staged) operation->staged->deliver = nullptr;
    }
    for (const auto &operation : group->operations) {
        if (!operation->queue || operation->is_synchronous) operation->advance(true);
        else operation->advance_request(false);
        if (!whole.failure) whole.failure = operation->failure;
    }
    if (whole.failure) std::rethrow_exception(whole.failure);
}

} // namespace rs
} // namespace ccl
