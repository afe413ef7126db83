// Attributes. Those that only tune oneCCL (priority, to_cache, blocking) are kept and have no effect.
#pragma once

#include "types.hpp"

namespace ccl {
inline namespace rs {

enum class operation_attr_id : int { version, priority, to_cache, synchronous, match_id, last_value };
enum class allgather_attr_id : int { op_id_offset = 5 };
enum class allgatherv_attr_id : int { op_id_offset = 5 };
enum class alltoall_attr_id : int { op_id_offset = 5 };
enum class alltoallv_attr_id : int { op_id_offset = 5 };
enum class barrier_attr_id : int { op_id_offset = 5 };
enum class broadcast_attr_id : int { op_id_offset = 5 };
// GCC takes these enumerators to hide the type reduction_fn.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wshadow"
enum class allreduce_attr_id : int { op_id_offset = 5, reduction_fn = 5 };
enum class reduce_attr_id : int { op_id_offset = 5, reduction_fn = 5 };
enum class reduce_scatter_attr_id : int { op_id_offset = 5, reduction_fn = 5 };
#pragma GCC diagnostic pop
enum class pt2pt_attr_id : int { op_id_offset = 5, group_id = 5 };
enum class comm_attr_id : int { version, blocking };
enum class comm_split_attr_id : int { version, color, group };
enum class datatype_attr_id : int { version, size };
enum class init_attr_id : int { version };
enum class kvs_attr_id : int { version, ip_port };
enum class split_group : int { cluster };

namespace detail {

class function_holder {
public:
    function_holder(reduction_fn function = nullptr) : function_(function) {}
    reduction_fn get() const { return function_; }

private:
    reduction_fn function_;
};

// The values of every kind of attribute.
struct attribute_values {
    library_version version = get_library_version();
    size_t priority = 0, size = 1;
    bool to_cache = false, synchronous = false;
    string match_id, ip_port;
    function_holder reduction_fn;
    int group_id = -1, blocking = 1, color = 0;
    split_group group = split_group::cluster;
    // A bit for each id that was set.
    unsigned given = 1;
};

template <class Id, Id> struct attribute;

#define CCL_RS_ATTRIBUTE(Id, name)                                                             \
    template <> struct attribute<Id, Id::name> {                                               \
        using type = decltype(attribute_values::name);                                         \
        static constexpr type attribute_values::*member() { return &attribute_values::name; } \
    };

CCL_RS_ATTRIBUTE(operation_attr_id, version)
CCL_RS_ATTRIBUTE(operation_attr_id, priority)
CCL_RS_ATTRIBUTE(operation_attr_id, to_cache)
CCL_RS_ATTRIBUTE(operation_attr_id, synchronous)
CCL_RS_ATTRIBUTE(operation_attr_id, match_id)
CCL_RS_ATTRIBUTE(allreduce_attr_id, reduction_fn)
CCL_RS_ATTRIBUTE(reduce_attr_id, reduction_fn)
CCL_RS_ATTRIBUTE(reduce_scatter_attr_id, reduction_fn)
CCL_RS_ATTRIBUTE(pt2pt_attr_id, group_id)
CCL_RS_ATTRIBUTE(comm_attr_id, version)
CCL_RS_ATTRIBUTE(comm_attr_id, blocking)
CCL_RS_ATTRIBUTE(comm_split_attr_id, version)
CCL_RS_ATTRIBUTE(comm_split_attr_id, color)
CCL_RS_ATTRIBUTE(comm_split_attr_id, group)
CCL_RS_ATTRIBUTE(datatype_attr_id, version)
CCL_RS_ATTRIBUTE(datatype_attr_id, size)
CCL_RS_ATTRIBUTE(init_attr_id, version)
CCL_RS_ATTRIBUTE(kvs_attr_id, version)
CCL_RS_ATTRIBUTE(kvs_attr_id, ip_port)
#undef CCL_RS_ATTRIBUTE

// oneCCL's benchmark names this.
template <class Id, Id id> struct ccl_api_type_attr_traits {
    using return_type = typename attribute<Id, id>::type;
};

template <class Id, Id id> struct attribute_value {
    typename attribute<Id, id>::type value;
};

enum class no_id : int {};

// Attributes whose ids are of one of two enumerations.
template <class Id, class OtherId = no_id> class attributes {
public:
    // set gives the value that it replaces.
#define CCL_RS_ACCESSORS(Id)                                                                          \
    template <Id id, class Value> typename attribute<Id, id>::type set(const Value &value) {          \
        auto old = get<id>();                                                                         \
        values.*attribute<Id, id>::member() = typename attribute<Id, id>::type(value);                \
        values.given |= 1u << static_cast<int>(id);                                                   \
        return old;                                                                                   \
    }                                                                                                 \
    template <Id id> const typename attribute<Id, id>::type &get() const {                            \
        return values.*attribute<Id, id>::member();                                                   \
    }                                                                                                 \
    template <Id id> bool is_valid() const noexcept { return values.given >> static_cast<int>(id) & 1; }

    CCL_RS_ACCESSORS(Id)
    CCL_RS_ACCESSORS(OtherId)
#undef CCL_RS_ACCESSORS

    attribute_values values;
};

template <class Attributes> Attributes with(Attributes attributes) { return attributes; }

template <class Attributes, class Id, Id id, class... Rest>
Attributes with(Attributes attributes, const attribute_value<Id, id> &first, const Rest &...rest) {
    attributes.template set<id>(first.value);
    return detail::with(std::move(attributes), rest...);
}

} // namespace detail

#define CCL_RS_ATTR_VAL(Id)                                                                    \
    template <Id id, class Value> detail::attribute_value<Id, id> attr_val(const Value &value) { \
        return {typename detail::attribute<Id, id>::type(value)};                              \
    }

#define CCL_RS_OPERATION_ATTR(name, OwnId)                                \
    struct name : detail::attributes<operation_attr_id, OwnId> {};        \
    __attribute__((unused)) static const name default_##name{};

#define CCL_RS_OTHER_ATTR(name)                                                       \
    struct name : detail::attributes<name##_id> {};                                   \
    __attribute__((unused)) static const name default_##name{};                       \
    template <class... Values> name create_##name(const Values &...values) {          \
        return detail::with(name(), values...);                                       \
    }                                                                                 \
    CCL_RS_ATTR_VAL(name##_id)

CCL_RS_ATTR_VAL(operation_attr_id)
CCL_RS_ATTR_VAL(allreduce_attr_id)
CCL_RS_ATTR_VAL(reduce_attr_id)
CCL_RS_ATTR_VAL(reduce_scatter_attr_id)
CCL_RS_ATTR_VAL(pt2pt_attr_id)
CCL_RS_OPERATION_ATTR(allgather_attr, detail::no_id)
CCL_RS_OPERATION_ATTR(allgatherv_attr, detail::no_id)
CCL_RS_OPERATION_ATTR(allreduce_attr, allreduce_attr_id)
CCL_RS_OPERATION_ATTR(alltoall_attr, detail::no_id)
CCL_RS_OPERATION_ATTR(alltoallv_attr, detail::no_id)
CCL_RS_OPERATION_ATTR(barrier_attr, detail::no_id)
CCL_RS_OPERATION_ATTR(broadcast_attr, detail::no_id)
CCL_RS_OPERATION_ATTR(gather_attr, detail::no_id)
CCL_RS_OPERATION_ATTR(pt2pt_attr, pt2pt_attr_id)
CCL_RS_OPERATION_ATTR(reduce_attr, reduce_attr_id)
CCL_RS_OPERATION_ATTR(reduce_scatter_attr, reduce_scatter_attr_id)
CCL_RS_OPERATION_ATTR(scatter_attr, detail::no_id)
CCL_RS_OTHER_ATTR(comm_attr)
CCL_RS_OTHER_ATTR(comm_split_attr)
CCL_RS_OTHER_ATTR(datatype_attr)
CCL_RS_OTHER_ATTR(init_attr)
CCL_RS_OTHER_ATTR(kvs_attr)
#undef CCL_RS_ATTR_VAL
#undef CCL_RS_OPERATION_ATTR
#undef CCL_RS_OTHER_ATTR

template <class Attributes, class... Values> Attributes create_operation_attr(const Values &...values) {
    return detail::with(Attributes(), values...);
}

} // namespace rs
} // namespace ccl
