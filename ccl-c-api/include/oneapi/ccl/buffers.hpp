// The forms that a call's buffers take, and the copies to and from them.
#pragma once

#include "stream.hpp"

namespace ccl {
inline namespace rs {
namespace detail {

// Where some elements start: at an address, or at an index of a SYCL buffer.
struct place {
    char *address = nullptr;
    std::shared_ptr<native_buffer> object;
    size_t index = 0;

    place(const void *start = nullptr) : address(static_cast<char *>(const_cast<void *>(start))) {}

    template <class Buffer, class = typename std::enable_if<native_type_info<Buffer>::is_class>::type>
    place(const Buffer &buffer) : object(wrapper_of<Buffer>::make(buffer)) {}

    template <class Buffer> place(std::reference_wrapper<Buffer> buffer) : place(buffer.get()) {}

    bool is_null() const { return !address && !object; }

    bool is(const place &other) const {
        if (!object || !other.object) return address && address == other.address;
        return object->identity == other.object->identity && object->sub_buffer == other.object->sub_buffer;
    }

    void skip(size_t elements, size_t width) {
        if (object) index += elements;
        else address += elements * width;
    }
};

// A buffer of a call. If it has a part for each rank, those are packed, or each is at a place of its own.
struct parts {
    place packed;
    std::vector<place> apart;
    bool is_packed = true;

    parts(const void *start) : packed(start) {}
    template <class T> parts(const std::vector<T> &each) : apart(each.begin(), each.end()), is_packed(false) {}

    template <class Buffer, class = typename std::enable_if<native_type_info<Buffer>::is_class>::type>
    parts(const Buffer &buffer) : packed(buffer) {}

    bool is_pointer() const { return is_packed && !packed.object; }
    bool is(const parts &other) const { return packed.is(other.packed); }
};

struct span {
    place start;
    size_t elements;
};

// Copies between spans and one packed piece of memory.
struct copier {
    // Null if the host makes the copies.
    std::shared_ptr<native_queue> queue;
    // Whether the host waits for the queue's copies.
    bool waits;
    size_t width;

    void pack(const std::vector<span> &spans, char *to) const {
        for (const auto &from : spans) {
            if (from.start.object) from.start.object->read(queue.get(), from.start.index, from.elements, to);
            else copy(to, from.start.address, from.elements * width);
            to += from.elements * width;
        }
        finish();
    }

    void unpack(const char *from, const std::vector<span> &spans) const {
        for (const auto &to : spans) {
            if (to.start.object) to.start.object->write(queue.get(), to.start.index, to.elements, from);
            else copy(to.start.address, from, to.elements * width);
            from += to.elements * width;
        }
        finish();
    }

    void copy(void *to, const void *from, size_t bytes) const {
        if (queue) queue->copy(to, from, bytes);
        else std::memcpy(to, from, bytes);
    }

    void finish() const {
        if (queue && waits) queue->mark()->wait();
    }
};

} // namespace detail
} // namespace rs
} // namespace ccl
