// SYCL's objects behind the interfaces of native.hpp. This is host code alone: it has no kernel.
#pragma once

#include "stream.hpp"

namespace ccl {
inline namespace rs {
namespace detail {

template <class Interface, class Native> struct sycl_object : Interface {
    Native native;

    explicit sycl_object(const Native &given) : native(given) {
        this->address = &native;
        this->identity = std::hash<Native>()(native);
    }

    sycl_object(const sycl_object &) = delete;
};

struct sycl_event : sycl_object<native_event, ::sycl::event> {
    using sycl_object::sycl_object;

    void wait() override { native.wait(); }

    bool test() override {
        const auto status = native.get_info<::sycl::info::event::command_execution_status>();
        return status == ::sycl::info::event_command_status::complete;
    }
};

struct sycl_queue : sycl_object<native_queue, ::sycl::queue> {
    explicit sycl_queue(const ::sycl::queue &given) : sycl_object(given) {
        site = {std::hash<::sycl::context>()(native.get_context()), std::hash<::sycl::device>()(native.get_device())};
    }

    // On an out-of-order queue, a command overtakes a barrier that the runtime keeps back for a host task, unless
    // it depends on that barrier by name.
    template <class Command> void submit(const Command &command) {
        std::vector<::sycl::event> earlier;
        if (!native.is_in_order()) earlier.push_back(native.ext_oneapi_submit_barrier());
        native.submit([&](::sycl::handler &handler) {
            handler.depends_on(earlier);
            command(handler);
        });
    }

    bool is_in_order() override { return native.is_in_order(); }

    std::shared_ptr<native_queue> make_in_order() override {
        const ::sycl::queue made(native.get_context(), native.get_device(), ::sycl::property::queue::in_order());
        return std::make_shared<sycl_queue>(made);
    }

    bool is_recording() override {
        return native.ext_oneapi_get_state() == ::sycl::ext::oneapi::experimental::queue_state::recording;
    }

    void await(const std::vector<std::shared_ptr<native_event>> &events) override {
        std::vector<::sycl::event> natives;
        for (const auto &event : events) natives.push_back(*static_cast<::sycl::event *>(event->address));
        if (is_recording()) {
            native.ext_oneapi_submit_barrier(natives);
            return;
        }
        // A barrier would block the host while a host task of another queue is pending. An empty copy does not.
        static char unused;
        native.memcpy(&unused, &unused, 0, natives);
    }

    void run_on_host(std::function<void()> task) override {
        submit([&](::sycl::handler &handler) { handler.host_task(std::move(task)); });
    }

    void copy(void *to, const void *from, size_t bytes) override {
        submit([&](::sycl::handler &handler) { handler.memcpy(to, from, bytes); });
    }

    std::shared_ptr<native_event> mark() override {
        return std::make_shared<sycl_event>(native.ext_oneapi_submit_barrier());
    }

    void *allocate(size_t bytes) override { return ::sycl::aligned_alloc_device(64, bytes, native); }
    void free(void *memory) override { ::sycl::free(memory, native); }
};

struct sycl_context : sycl_object<native_context, ::sycl::context> {
    using sycl_object::sycl_object;

    bool is_device_memory(const void *memory) override {
        return ::sycl::get_pointer_type(memory, native) == ::sycl::usm::alloc::device;
    }

    std::shared_ptr<native_queue> make_queue(const native_object &device) override {
        const auto &on = *static_cast<::sycl::device *>(device.address);
        return std::make_shared<sycl_queue>(::sycl::queue(native, on, ::sycl::property::queue::in_order()));
    }
};

template <class Buffer> struct sycl_buffer : sycl_object<native_buffer, Buffer> {
    using element = typename Buffer::value_type;

    explicit sycl_buffer(const Buffer &given) : sycl_object<native_buffer, Buffer>(given) {
        this->count = given.size();
        if (given.is_sub_buffer()) this->sub_buffer = &given;
    }

    void read(native_queue *queue, size_t first, size_t elements, void *to) override {
        const ::sycl::range<1> range(elements);
        const ::sycl::id<1> offset(first);
        if (!queue) {
            const ::sycl::host_accessor from(this->native, range, offset, ::sycl::read_only);
            std::memcpy(to, &from[0], elements * sizeof(element));
            return;
        }
        static_cast<sycl_queue *>(queue)->submit([&](::sycl::handler &handler) {
            const ::sycl::accessor from(this->native, handler, range, offset, ::sycl::read_only);
            handler.copy(from, static_cast<element *>(to));
        });
    }

    void write(native_queue *queue, size_t first, size_t elements, const void *from) override {
        const ::sycl::range<1> range(elements);
        const ::sycl::id<1> offset(first);
        if (!queue) {
            const ::sycl::host_accessor to(this->native, range, offset, ::sycl::write_only);
            std::memcpy(static_cast<void *>(&to[0]), from, elements * sizeof(element));
            return;
        }
        static_cast<sycl_queue *>(queue)->submit([&](::sycl::handler &handler) {
            const ::sycl::accessor to(this->native, handler, range, offset, ::sycl::write_only);
            handler.copy(static_cast<const element *>(from), to);
        });
    }
};

template <class Made> struct maker {
    template <class Native> static std::shared_ptr<Made> make(const Native &native) {
        return std::make_shared<Made>(native);
    }
};

template <> struct wrapper<::sycl::device> : maker<sycl_object<native_object, ::sycl::device>> {};
template <> struct wrapper<::sycl::context> : maker<sycl_context> {};
template <> struct wrapper<::sycl::queue> : maker<sycl_queue> {};
template <> struct wrapper<::sycl::event> : maker<sycl_event> {};

template <class T, class Allocator>
struct wrapper<::sycl::buffer<T, 1, Allocator>> : maker<sycl_buffer<::sycl::buffer<T, 1, Allocator>>> {};

} // namespace detail

template <class T, class Allocator> struct native_type_info<::sycl::buffer<T, 1, Allocator>> : native_type_info<T> {
    using native_type = ::sycl::buffer<T, 1, Allocator>;
    static constexpr bool is_class = true;
};

} // namespace rs
} // namespace ccl
