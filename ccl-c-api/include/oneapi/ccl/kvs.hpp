// Key-value stores, through which ranks meet.
#pragma once

#include "attributes.hpp"
#include "exception.hpp"

namespace ccl {
inline namespace rs {

namespace detail {
struct joiner;
}

// A program's own store. get may wait for a key, or give nothing until it is there.
class CCL_API kvs_interface {
public:
    virtual ~kvs_interface() = default;
    virtual vector_class<char> get(const string_class &key) = 0;
    virtual void set(const string_class &key, const vector_class<char> &data) = 0;
    virtual int get_id() { return 0; }

private:
    friend struct detail::joiner;
    // Each communicator has keys of its own.
    unsigned ccl_rs_meetings_ = 0;
};

// The built-in store. The process that made the main one serves it.
class CCL_API kvs final : public kvs_interface {
public:
    enum : size_t { address_max_size = 256 };
    using address_type = array_class<char, address_max_size>;

    // An address holds a unique id, and then the ip_port attribute as a C string.
    explicit kvs(const address_type &address) : address_(address) { address_.back() = 0; }

    address_type get_address() const { return address_; }

    vector_class<char> get(const string_class &key) override {
        const auto meeting = id();
        vector_class<char> data;
        for (size_t length = 256; length > data.size();) {
            data.resize(length);
            detail::check(ccl_rs_unique_id_get(&meeting, key.c_str(), data.data(), data.size(), &length));
            if (length < data.size()) data.resize(length);
        }
        return data;
    }

    void set(const string_class &key, const vector_class<char> &data) override {
        const auto meeting = id();
        detail::check(ccl_rs_unique_id_set(&meeting, key.c_str(), data.data(), data.size()));
    }

private:
    friend struct detail::joiner;

    ccl_rs_unique_id id() const {
        ccl_rs_unique_id meeting;
        std::memcpy(&meeting, address_.data(), sizeof meeting);
        return meeting;
    }

    std::string ip_port() const { return address_.data() + sizeof(ccl_rs_unique_id); }

    address_type address_;
};

inline shared_ptr_class<kvs> create_kvs(const kvs::address_type &address, const kvs_attr & = {}) {
    return std::make_shared<kvs>(address);
}

// With the attribute ip_port, such as "10.0.0.1_29500", every rank may call this: they meet there, at rank 0.
inline shared_ptr_class<kvs> create_main_kvs(const kvs_attr &attr = {}) {
    ccl_rs_unique_id id;
    kvs::address_type address{};
    const auto &ip_port = attr.values.ip_port;
    if (sizeof id + ip_port.size() >= address.size())
        throw invalid_argument("", "create_main_kvs", "ip_port is longer than 127 characters");
    detail::check(ccl_rs_unique_id_create(&id));
    std::memcpy(address.data(), &id, sizeof id);
    ip_port.copy(address.data() + sizeof id, ip_port.size());
    return create_kvs(address);
}

} // namespace rs
} // namespace ccl
