// What the calls need of SYCL's objects. sycl.hpp implements it, and nothing else names SYCL's types, so that the
// files of a program can share communicators and events whether or not they are compiled with SYCL.
#pragma once

#include "types.hpp"

namespace ccl {
inline namespace rs {
namespace detail {

// A copy of one of SYCL's objects.
struct native_object {
    void *address = nullptr;
    // The same for all copies of an object, while one of them lives.
    size_t identity = 0;

    virtual ~native_object() = default;
};

struct native_event : native_object {
    virtual void wait() = 0;
    virtual bool test() = 0;
};

// What is put on a queue here runs after its earlier work and before its later work, even if it is out of order.
struct native_queue : native_object {
    // The identities of its context and its device.
    std::pair<size_t, size_t> site;

    virtual bool is_in_order() = 0;
    virtual bool is_recording() = 0;
    // A new in-order queue of the same device and context.
    virtual std::shared_ptr<native_queue> make_in_order() = 0;
    virtual void await(const std::vector<std::shared_ptr<native_event>> &events) = 0;
    virtual void run_on_host(std::function<void()> task) = 0;
    virtual void copy(void *to, const void *from, size_t bytes) = 0;
    // An event for all that the queue has been given so far.
    virtual std::shared_ptr<native_event> mark() = 0;
    // Device memory, or null.
    virtual void *allocate(size_t bytes) = 0;
    virtual void free(void *memory) = 0;
};

struct native_context : native_object {
    virtual bool is_device_memory(const void *memory) = 0;
    virtual std::shared_ptr<native_queue> make_queue(const native_object &device) = 0;
};

// With a queue, a copy is only put on it. Without one, the host makes the copy at once.
struct native_buffer : native_object {
    size_t count = 0;
    // A sub-buffer has its parent's identity, and SYCL does not tell its offset. So it goes by the caller's object.
    const void *sub_buffer = nullptr;

    virtual void read(native_queue *queue, size_t first, size_t elements, void *to) = 0;
    virtual void write(native_queue *queue, size_t first, size_t elements, const void *from) = 0;
};

} // namespace detail
} // namespace rs
} // namespace ccl
