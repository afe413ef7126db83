// A call that has been made, from its start to its end.
#pragma once

#include "communicator.hpp"

namespace ccl {
inline namespace rs {
namespace detail {

// Copies that stand in for a call's buffers, where ccl_rs.h cannot take them as they are.
struct staging {
    std::vector<std::unique_ptr<char[]>> on_host;
    std::vector<scratch_pool::block *> on_device;
    // Brings the result to the caller's buffers: on the host after the call has ended, or else behind it on its queue.
    std::function<void()> deliver;
    // The identities of the SYCL buffers that `deliver` writes.
    std::vector<size_t> written;
    std::shared_ptr<void> reduction;
    callback_guard guarded;
};

struct operation {
    // Null once the library has ended the call, and for an event of the program's own.
    std::shared_ptr<comm_state> comm;
    ccl_rs_request *request = nullptr;
    std::unique_ptr<staging> staged;
    std::exception_ptr failure;
    // Null for a call that the host runs.
    std::shared_ptr<native_queue> queue;
    // The stream's own queue, if `queue` stands in for that.
    std::shared_ptr<native_queue> callers_queue;
    // Comes when the queue has passed the call and its copies.
    std::shared_ptr<native_event> passed;
    bool in_open_group = false, is_collective = true, is_recorded = false, is_synchronous = false;

    // The library has put the call on its queue. What follows it there is added now.
    void finish_queueing() {
        try {
            if (staged && staged->deliver) staged->deliver();
            passed = queue->mark();
            if (callers_queue) {
                callers_queue->await({passed});
                callers_queue->mark();
            }
        } catch (const std::exception &thrown) {
            failure = std::make_exception_ptr(exception(std::string("cannot queue the call's result: ") + thrown.what()));
        }
        // A graph can be replayed at any time, so its blocks are never used again.
        if (staged && passed && !is_recorded)
            for (auto *block : staged->on_device) comm->scratch.give_back(*block, queue, passed);
        staged.reset();
    }

    // Whether it has ended. It keeps the failure.
    bool advance(bool wait) {
        if (!advance_request(wait)) return false;
        if (!passed || failure) return true;
        if (!wait) return passed->test();
        passed->wait();
        return true;
    }

    bool advance_request(bool wait) {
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
            // The program is about to be given the error, which lets a queue go on that the call has held.
            if (queue) ccl_rs_comm_check(comm->handle);
        }
        request = nullptr;
        give_back_unused_blocks();
        staged.reset();
        comm.reset();
    }

    // As with oneCCL, dropping an event waits for a call on the host, and not for one on a queue.
    // The library has printed any failure.
    ~operation() {
        if (queue && comm) {
            give_back_unused_blocks();
            if (request) comm->keep_until_ended(request);
            return;
        }
        if (!request || advance(true)) return;
        ccl_rs_request_free(request);
        // The call still uses the copies.
        (void)staged.release();
    }

private:
    // The call was refused, but the queue may still be copying its input.
    void give_back_unused_blocks() noexcept {
        if (!staged || staged->on_device.empty() || is_recorded) return;
        staged->guarded([&] {
            const auto copied = queue->mark();
            for (auto *block : staged->on_device) comm->scratch.give_back(*block, queue, copied);
        });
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
} // namespace rs
} // namespace ccl
