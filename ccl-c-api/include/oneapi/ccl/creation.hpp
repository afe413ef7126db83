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

    static communicator join(const shared_ptr_class<kvs_interface> &store, int size, int rank) {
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
        return communicator(handle);
    }
};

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

inline communicator create_communicator(int size, int rank, const device &, const context &,
                                        shared_ptr_class<kvs_interface> store, const comm_attr & = {}) {
    return detail::joiner::join(store, size, rank);
}

// devices is a vector of pairs, or a map, from rank to device.
template <class Devices>
vector_class<communicator> create_communicators(int size, const Devices &devices, const context &,
                                                shared_ptr_class<kvs_interface> store, const comm_attr & = {}) {
    detail::require_one_device(devices.size());
    return detail::only(detail::joiner::join(store, size, devices.begin()->first));
}

// These take the rank from the launcher.
namespace preview {

using rs::create_comm_split_attr;

inline communicator create_communicator(const comm_attr & = {}) {
    ccl_rs_comm *handle;
    detail::check(ccl_rs_init(detail::options(), &handle));
    return communicator(handle);
}

inline communicator create_communicator(int size, shared_ptr_class<kvs_interface>, const comm_attr & = {}) {
    auto comm = create_communicator();
    if (comm.size() == size) return comm;
    const auto sizes = std::to_string(size) + ", but the launcher started " + std::to_string(comm.size());
    throw invalid_argument("", "create_communicator", "size is " + sizes);
}

inline vector_class<communicator> create_communicators(int size, const vector_class<device> &devices,
                                                       const context &, shared_ptr_class<kvs_interface> store,
                                                       const comm_attr & = {}) {
    detail::require_one_device(devices.size());
    return detail::only(preview::create_communicator(size, std::move(store)));
}

} // namespace preview
} // namespace rs
} // namespace ccl
