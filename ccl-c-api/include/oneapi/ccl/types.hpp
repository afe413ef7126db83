// Containers, element types and enumerations.
#pragma once

#include "config.h"
#include "lp_types.hpp"

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <limits>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace ccl {
inline namespace rs {

class string : public std::string {
public:
    string() = default;
    string(const char *text) : std::string(text) {}
    string(std::string text) : std::string(std::move(text)) {}
};

using string_class = string;
using mutex_class = std::mutex;
template <class T, class Allocator = std::allocator<T>> using vector_class = std::vector<T, Allocator>;
template <class T, class Allocator = std::allocator<T>> using list_class = std::list<T, Allocator>;
template <class T, std::size_t N> using array_class = std::array<T, N>;
template <class Key, class T, class... Rest> using map_class = std::map<Key, T, Rest...>;
template <class First, class Second> using pair_class = std::pair<First, Second>;
template <class... Types> using tuple_class = std::tuple<Types...>;
template <class Result, class... Arguments> using function_class = std::function<Result(Arguments...)>;
template <class T> using reference_wrapper_class = std::reference_wrapper<T>;
template <class T> using shared_ptr_class = std::shared_ptr<T>;
template <class T> using unique_ptr_class = std::unique_ptr<T>;

// GCC takes `datatype::float16` to hide the type of that name.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wshadow"
// The built-in values of these two are those of ccl_rs.h.
enum class datatype : int {
    int8,
    uint8,
    int16,
    uint16,
    int32,
    uint32,
    int64,
    uint64,
    float16,
    float32,
    float64,
    bfloat16,
    last_predefined = bfloat16
};
#pragma GCC diagnostic pop

enum class reduction : int {
    sum,
    prod,
    min,
    max,
    avg,
    custom,
    predefined_ops,
    max_ops = INT32_MAX - 6,
    none = INT32_MAX
};

enum class scalar_residence_type : int { scalar_device, scalar_host_immediate };
enum class cl_backend_type : int { empty_backend = 0, dpcpp_sycl_l0 = 3 };

struct fn_context {
    const char *match_id;
    // Bytes from the start of the send buffer to this piece.
    const size_t offset;
};

using reduction_fn = void (*)(const void *in_buf, size_t in_count, void *inout_buf, size_t *out_count,
                              datatype dtype, const fn_context *context);

struct library_version {
    unsigned int major, minor, update;
    const char *product_status, *build_date, *full;
    string_class cl_backend_name;
};

inline library_version get_library_version() {
#ifdef CCL_ENABLE_SYCL
    const char *backend = "DPCPP";
#else
    const char *backend = "CPU";
#endif
    return {CCL_MAJOR_VERSION,      CCL_MINOR_VERSION, CCL_UPDATE_VERSION, CCL_PRODUCT_STATUS,
            CCL_PRODUCT_BUILD_DATE, CCL_PRODUCT_FULL,  backend};
}

namespace detail {

template <class T, datatype Type> struct element {
    using native_type = T;
    using ccl_type = std::integral_constant<datatype, Type>;
    static constexpr size_t size = sizeof(T);
    static constexpr datatype dtype = Type;
    static constexpr bool is_supported = true, is_class = false;
};

#if __cplusplus < 201703L
template <class T, datatype Type> constexpr size_t element<T, Type>::size;
template <class T, datatype Type> constexpr datatype element<T, Type>::dtype;
#endif

struct no_element {
    static constexpr bool is_supported = false, is_class = false;
};

} // namespace detail

template <datatype> struct type_info : detail::no_element {};
template <class> struct native_type_info : detail::no_element {};

#define CCL_RS_ELEMENT(type, cpp_type)                                                       \
    template <> struct type_info<datatype::type> : detail::element<cpp_type, datatype::type> { \
        static constexpr const char *name() { return #type; }                                \
    };                                                                                       \
    template <> struct native_type_info<cpp_type> : type_info<datatype::type> {};

CCL_RS_ELEMENT(int8, int8_t)
CCL_RS_ELEMENT(uint8, uint8_t)
CCL_RS_ELEMENT(int16, int16_t)
CCL_RS_ELEMENT(uint16, uint16_t)
CCL_RS_ELEMENT(int32, int32_t)
CCL_RS_ELEMENT(uint32, uint32_t)
CCL_RS_ELEMENT(int64, int64_t)
CCL_RS_ELEMENT(uint64, uint64_t)
CCL_RS_ELEMENT(float16, float16)
CCL_RS_ELEMENT(float32, float)
CCL_RS_ELEMENT(float64, double)
CCL_RS_ELEMENT(bfloat16, bfloat16)
#undef CCL_RS_ELEMENT

template <class T> constexpr bool is_supported() {
    return native_type_info<typename std::remove_pointer<T>::type>::is_supported;
}

// The only classes are SYCL's buffers.
template <class T> constexpr bool is_class() {
    return native_type_info<typename std::remove_pointer<T>::type>::is_class;
}

template <class T> constexpr bool is_native_type_supported() { return is_supported<T>() && !is_class<T>(); }
template <class T> constexpr bool is_class_supported() { return is_supported<T>() && is_class<T>(); }

} // namespace rs
} // namespace ccl
