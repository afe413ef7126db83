// Element types that a program registers.
#pragma once

#include "attributes.hpp"
#include "exception.hpp"

namespace ccl {
inline namespace rs {
namespace detail {

struct type_registry {
    std::mutex mutex;
    std::map<datatype, size_t> sizes;
    int last = static_cast<int>(datatype::bfloat16);
};

// One for the process, and never destroyed: destructors of the program's statics may use it.
CCL_API inline type_registry &registered_types() {
    static auto *registry = new type_registry;
    return *registry;
}

inline bool is_built_in(datatype dtype) { return dtype >= datatype::int8 && dtype <= datatype::bfloat16; }

// 0 if there is no such type.
inline size_t size_of(datatype dtype) {
    if (is_built_in(dtype)) return ccl_rs_dtype_size(static_cast<ccl_rs_dtype>(dtype));
    auto &registry = registered_types();
    std::lock_guard<std::mutex> lock(registry.mutex);
    const auto found = registry.sizes.find(dtype);
    return found == registry.sizes.end() ? 0 : found->second;
}

inline std::string not_registered(datatype dtype) {
    return "datatype " + std::to_string(static_cast<int>(dtype)) + " is not registered";
}

} // namespace detail

inline datatype register_datatype(const datatype_attr &attr) {
    const size_t size = attr.values.size;
    if (size == 0 || size > UINT16_MAX)
        throw invalid_argument("", "register_datatype", "size is " + std::to_string(size) + ", not 1 to 65535");
    auto &registry = detail::registered_types();
    std::lock_guard<std::mutex> lock(registry.mutex);
    return registry.sizes.emplace(static_cast<datatype>(++registry.last), size).first->first;
}

inline void deregister_datatype(datatype dtype) {
    auto &registry = detail::registered_types();
    std::lock_guard<std::mutex> lock(registry.mutex);
    if (!registry.sizes.erase(dtype)) throw invalid_argument("", "deregister_datatype", detail::not_registered(dtype));
}

inline size_t get_datatype_size(datatype dtype) {
    if (const size_t size = detail::size_of(dtype)) return size;
    throw invalid_argument("", "get_datatype_size", detail::not_registered(dtype));
}

} // namespace rs
} // namespace ccl
