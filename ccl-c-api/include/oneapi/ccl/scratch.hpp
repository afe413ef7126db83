// Device memory for the copies that stand in for a call's buffers on a stream.
#pragma once

#include "native.hpp"

namespace ccl {
inline namespace rs {
namespace detail {

// Freeing device memory can wait for queued calls, so a communicator keeps its blocks and uses them again.
class scratch_pool {
public:
    struct block {
        std::shared_ptr<native_queue> owner;
        char *memory;
        size_t bytes;
        bool is_taken;
        std::shared_ptr<native_queue> last_queue;
        std::shared_ptr<native_event> last_use;
    };

    ~scratch_pool() {
        for (auto &kept : blocks_) {
            if (kept.last_use) kept.last_use->wait();
            kept.owner->free(kept.memory);
        }
    }

    // Null if the device has no room. bytes is below PTRDIFF_MAX.
    block *take(const std::shared_ptr<native_queue> &queue, size_t bytes) {
        // Powers of two keep the blocks few when sizes vary.
        size_t rounded = smallest;
        while (rounded < bytes) rounded *= 2;
        std::lock_guard<std::mutex> lock(mutex_);
        for (auto &kept : blocks_) {
            if (kept.is_taken || kept.bytes != rounded || kept.owner->site != queue->site) continue;
            if (kept.last_queue->identity != queue->identity && !kept.last_use->test()) continue;
            kept.is_taken = true;
            return &kept;
        }
        auto *memory = static_cast<char *>(queue->allocate(rounded));
        if (!memory) return nullptr;
        blocks_.push_back({queue, memory, rounded, true, nullptr, nullptr});
        return &blocks_.back();
    }

    // The same queue may use the block again at once, and any other when `passed` has come.
    void give_back(block &taken, std::shared_ptr<native_queue> queue, std::shared_ptr<native_event> passed) {
        std::lock_guard<std::mutex> lock(mutex_);
        taken.is_taken = false;
        taken.last_queue = std::move(queue);
        taken.last_use = std::move(passed);
    }

private:
    enum : size_t { smallest = 65536 };

    std::mutex mutex_;
    std::list<block> blocks_;
};

} // namespace detail
} // namespace rs
} // namespace ccl
