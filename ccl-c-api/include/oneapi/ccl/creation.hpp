// Making communicators.
#pragma once

#include "communicator.hpp"
#include "kvs.hpp"

#include <algorithm>

namespace ccl {
inline namespace rs {
namespace detail {

// Servers idle in a broadcast for hours, so a late rank only warns unless CCL_TIMEOUT is set.
inline const ccl_rs_options *options() {
    if (is_switched_on("CCL_UNORDERED_COLL"))
        throw unsupported("", "create_communicator", "CCL_UNORDERED_COLL is set, but all ranks have to make a communicator's "
                                                     "collectives in one order; give each order a communicator of its own");
    static const char *const defaults[] = {"CCL_TIMEOUT=0", nullptr};
    static const ccl_rs_options made = {sizeof made, nullptr, defaults};
    return &made;
}

struct joiner {
    kvs_interface &store;
    std::string prefix;
    callback_guard guarded;

    explicit joiner(kvs_interface &store_)
        : store(store_), prefix(std::to_string(store_.ccl_rs_meetings_++) + "/") {}

    static int set(void *context, const char *key, const void *value, size_t length) {
        auto &self = *static_cast<joiner *>(context);
        return self.guarded([&] {
            // oneCCL sets C strings, and stores written for it rely on that.
            const std::string text(static_cast<const char *>(value), length);
            self.store.set(self.prefix + key, {text.c_str(), text.c_str() + length + 1});
        });
    }

    static int get(void *context, const char *key, void *value, size_t capacity, size_t *length) {
        auto &self = *static_cast<joiner *>(context);
        return self.guarded([&] {
            const auto data = self.store.get(self.prefix + key);
            *length = static_cast<size_t>(std::find(data.begin(), data.end(), 0) - data.begin());
            std::copy_n(data.begin(), std::min(*length, capacity), static_cast<char *>(value));
        });
    }

    static ccl_rs_status join(const kvs &built_in, int size, int rank, ccl_rs_comm **handle) {
        const auto id = built_in.id();
        auto address = built_in.ip_port();
        if (address.empty()) return ccl_rs_init_with_id(&id, rank, size, options(), handle);
        const size_t apart = address.rfind('_');
        if (apart != std::string::npos) address[apart] = ':';
        return ccl_rs_init_with_address(address.c_str(), rank, size, options(), handle);
    }

    static communicator join(const shared_ptr_class<kvs_interface> &store, int size, int rank,
                             const device &on = {}, const context &in = {}) {
        if (!store) throw invalid_argument("", "create_communicator", "kvs is null");
        ccl_rs_comm *handle;
        if (const auto *built_in = dynamic_cast<const kvs *>(store.get())) {
            check(join(*built_in, size, rank, &handle));
        } else {
            joiner self(*store);
            const ccl_rs_store functions = {sizeof functions, &self, set, get};
            const auto status = ccl_rs_init_with_store(&functions, rank, size, options(), &handle);
            check(status, self.guarded.cause());
        }
        return communicator(handle, on, in);
    }
};

// A program may give SYCL's own device and context in place of ours.
inline device device_of(const device &given) { return given; }
inline context context_of(const context &given) { return given; }
template <class Native> device device_of(const Native &given) { return create_device(given); }
template <class Native> context context_of(const Native &given) { return create_context(given); }

inline communicator join_launcher(const device &on, const context &in) {
    ccl_rs_comm *handle;
    check(ccl_rs_init(options(), &handle));
    return communicator(handle, on, in);
}

inline communicator require_size(communicator comm, int size) {
    if (comm.size() == size) return comm;
    const auto sizes = std::to_string(size) + ", but the launcher started " + std::to_string(comm.size());
    throw invalid_argument("", "create_communicator", "size is " + sizes);
}

inline void require_one_device(size_t count) {
    if (count != 1) throw unsupported("", "create_communicators", "a call makes one rank, as with oneCCL");
}

inline vector_class<communicator> only(communicator comm) {
    vector_class<communicator> comms;
    comms.push_back(std::move(comm));
    return comms;
}

} // namespace detail

// Nothing needs preparing, and the launcher is left alone for the program's MPI.
inline void init(const init_attr & = {}) {}

inline communicator create_communicator(int size, int rank, shared_ptr_class<kvs_interface> store,
                                        const comm_attr & = {}) {
    return detail::joiner::join(store, size, rank);
}

template <class Device, class Context>
communicator create_communicator(int size, int rank, const Device &on, const Context &in,
                                 shared_ptr_class<kvs_interface> store, const comm_attr & = {}) {
    return detail::joiner::join(store, size, rank, detail::device_of(on), detail::context_of(in));
}

// devices is a vector of pairs, or a map, from rank to device.
template <class Devices, class Context>
vector_class<communicator> create_communicators(int size, const Devices &devices, const Context &in,
                                                shared_ptr_class<kvs_interface> store, const comm_attr & = {}) {
    detail::require_one_device(devices.size());
    const auto &own = *devices.begin();
    return detail::only(rs::create_communicator(size, static_cast<int>(own.first), own.second, in, std::move(store)));
}

// oneCCL has the Ext forms for ranks that are threads of one process. Here every form takes those.
template <class... Arguments> communicator create_communicatorExt(Arguments &&...arguments) {
    return rs::create_communicator(std::forward<Arguments>(arguments)...);
}

template <class... Arguments> vector_class<communicator> create_communicatorsExt(Arguments &&...arguments) {
    return rs::create_communicators(std::forward<Arguments>(arguments)...);
}

// These take the rank from the launcher.
namespace preview {

using rs::create_comm_split_attr;

inline communicator create_communicator(const comm_attr & = {}) { return detail::join_launcher({}, {}); }

inline communicator create_communicator(int size, shared_ptr_class<kvs_interface>, const comm_attr & = {}) {
    return detail::require_size(create_communicator(), size);
}

template <class Device, class Context>
vector_class<communicator> create_communicators(int size, const vector_class<Device> &devices, const Context &in,
                                                shared_ptr_class<kvs_interface>, const comm_attr & = {}) {
    detail::require_one_device(devices.size());
    auto comm = detail::join_launcher(detail::device_of(devices[0]), detail::context_of(in));
    return detail::only(detail::require_size(std::move(comm), size));
}

template <class... Arguments> vector_class<communicator> create_communicatorsExt(Arguments &&...arguments) {
    return preview::create_communicators(std::forward<Arguments>(arguments)...);
}

} // namespace preview
} // namespace rs
} // namespace ccl
