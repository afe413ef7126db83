// Devices, contexts and streams. Each holds one of SYCL's, or else stands for the host.
#pragma once

#include "exception.hpp"
#include "native.hpp"

#ifdef CCL_ENABLE_SYCL
#include <sycl/sycl.hpp>
#endif

namespace ccl {
inline namespace rs {

enum class device_attr_id : int { version, cl_backend, native_handle };
enum class context_attr_id : int { version, cl_backend, native_handle };
enum class stream_attr_id : int { version, native_handle };

struct empty_t {};

namespace detail {

#ifdef CCL_ENABLE_SYCL
using device_t = ::sycl::device;
using context_t = ::sycl::context;
using queue_t = ::sycl::queue;
using event_t = ::sycl::event;
#else
using device_t = empty_t;
using context_t = empty_t;
using queue_t = empty_t;
using event_t = empty_t;
#endif

template <class Given, class Wanted> constexpr bool is_kind_of() {
    return std::is_same<typename std::decay<Given>::type, Wanted>::value;
}

// Functions that give SYCL's types are templates, so that they have other symbols in files with and without SYCL.
template <class Id, class State> class native_holder {
public:
    native_holder() = default;
    explicit native_holder(std::shared_ptr<State> state) : state_(std::move(state)) {}

    bool operator==(const native_holder &other) const noexcept { return identity() == other.identity(); }
    bool operator!=(const native_holder &other) const noexcept { return identity() != other.identity(); }
    bool operator<(const native_holder &other) const noexcept { return identity() < other.identity(); }

    // Null for the host.
    const std::shared_ptr<State> &state() const { return state_; }

protected:
    template <class Native> Native &native() const {
        if (!state_) throw invalid_argument("", "get_native", "the object was not made from one of SYCL's");
        return *static_cast<Native *>(state_->address);
    }

    static const library_version &version() {
        static const auto *kept = new library_version(get_library_version());
        return *kept;
    }

    const cl_backend_type &backend() const {
        static const cl_backend_type backends[] = {cl_backend_type::empty_backend, cl_backend_type::dpcpp_sycl_l0};
        return backends[state_ ? 1 : 0];
    }

private:
    size_t identity() const { return state_ ? state_->identity : 0; }

    std::shared_ptr<State> state_;
};

} // namespace detail

#define CCL_RS_GET(Id, name, Type, value) \
    template <Id id, typename std::enable_if<id == Id::name, int>::type = 0> const Type &get() const { return value; }

#define CCL_RS_NATIVE(Id, Type)                                                                              \
    using native_holder::native_holder;                                                                      \
    using native_t = Type;                                                                                   \
    template <class Native = native_t> Native &get_native() { return native<Native>(); }                     \
    template <class Native = native_t> const Native &get_native() const { return native<Native>(); }         \
    template <Id id, class Native = native_t, typename std::enable_if<id == Id::native_handle, int>::type = 0> \
    const Native &get() const {                                                                              \
        return native<Native>();                                                                             \
    }                                                                                                        \
    CCL_RS_GET(Id, version, library_version, version())

class device : public detail::native_holder<device_attr_id, detail::native_object> {
public:
    CCL_RS_NATIVE(device_attr_id, detail::device_t)
    CCL_RS_GET(device_attr_id, cl_backend, cl_backend_type, backend())
};

class context : public detail::native_holder<context_attr_id, detail::native_context> {
public:
    CCL_RS_NATIVE(context_attr_id, detail::context_t)
    CCL_RS_GET(context_attr_id, cl_backend, cl_backend_type, backend())
};

class stream : public detail::native_holder<stream_attr_id, detail::native_queue> {
public:
    CCL_RS_NATIVE(stream_attr_id, detail::queue_t)
};

#undef CCL_RS_NATIVE
#undef CCL_RS_GET

__attribute__((unused)) static const stream default_stream{};

inline device create_device() { return {}; }
inline context create_context() { return {}; }
inline stream create_stream() { return {}; }

template <class T> constexpr bool is_device_supported() { return detail::is_kind_of<T, detail::device_t>(); }
template <class T> constexpr bool is_context_supported() { return detail::is_kind_of<T, detail::context_t>(); }
template <class T> constexpr bool is_stream_supported() { return detail::is_kind_of<T, detail::queue_t>(); }
template <class T> constexpr bool is_event_supported() { return detail::is_kind_of<T, detail::event_t>(); }

namespace detail {

// `make` gives the native_object for one of SYCL's objects.
template <class Native> struct wrapper;

template <class Native> using wrapper_of = wrapper<typename std::decay<Native>::type>;

} // namespace detail

template <class Native, class = typename std::enable_if<is_device_supported<Native>()>::type>
device create_device(Native &&native_device) {
    return device(detail::wrapper_of<Native>::make(native_device));
}

template <class Native, class = typename std::enable_if<is_context_supported<Native>()>::type>
context create_context(Native &&native_context) {
    return context(detail::wrapper_of<Native>::make(native_context));
}

template <class Native, class = typename std::enable_if<is_stream_supported<Native>()>::type>
stream create_stream(Native &&native_stream) {
    return stream(detail::wrapper_of<Native>::make(native_stream));
}

template <class Device> using rank_device_pair_t = pair_class<size_t, typename std::decay<Device>::type>;

template <class Device> rank_device_pair_t<Device> attr_val(int rank, Device &&value) {
    return {rank, std::forward<Device>(value)};
}

} // namespace rs
} // namespace ccl
