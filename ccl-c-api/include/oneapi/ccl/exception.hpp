// What every failure throws.
#pragma once

#include "../../ccl_rs.h"
#include "types.hpp"

#include <exception>

namespace ccl {
inline namespace rs {

class CCL_API exception : public std::exception {
public:
    exception(const string &info = "") : message_("oneCCL: " + info) {}
    exception(const char *info) : exception(string(info)) {}
    exception(const string &domain, const string &function, const string &info = "")
        : exception(joined(joined(domain, "/", function), ": ", info)) {}

    const char *what() const noexcept override { return message_.c_str(); }

private:
    static string joined(const string &left, const char *link, const string &right) {
        return left + (left.empty() || right.empty() ? "" : link) + right;
    }

    std::string message_;
};

struct CCL_API invalid_argument : exception {
    invalid_argument(const string &domain, const string &function, const string &info = "")
        : exception(domain, function, "invalid argument: " + info) {}
};

struct CCL_API unimplemented : exception {
    unimplemented(const string &domain, const string &function, const string &info = "")
        : exception(domain, function, "not implemented: " + info) {}
};

struct CCL_API unsupported : exception {
    unsupported(const string &domain, const string &function, const string &info = "")
        : exception(domain, function, "not supported: " + info) {}
};

struct CCL_API host_bad_alloc : exception {
    host_bad_alloc(const string &domain, const string &function) : exception(domain, function, "out of memory") {}
};

namespace detail {

// `cause` is what a function of the user's threw, if one did.
inline void check(ccl_rs_status status, const std::string &cause = "") {
    if (status == CCL_RS_OK) return;
    const std::string message = ccl_rs_last_error() + (cause.empty() ? "" : ": " + cause);
    if (status == CCL_RS_INVALID_ARGUMENT) throw invalid_argument("", "", message);
    if (status == CCL_RS_UNSUPPORTED) throw unsupported("", "", message);
    throw exception(message);
}

inline bool is_switched_on(const char *variable) {
    int on = 0;
    check(ccl_rs_read_switch(variable, &on));
    return on;
}

// Runs a function of the user's for the C API, which no exception may cross.
class callback_guard {
public:
    template <class Action> int operator()(Action action) noexcept {
        try {
            action();
            return 0;
        } catch (const std::exception &thrown) {
            return caught(thrown.what());
        } catch (...) {
            return caught("it threw");
        }
    }

    const std::string &cause() const { return cause_; }

private:
    int caught(const char *cause) {
        std::lock_guard<std::mutex> lock(mutex_);
        cause_ = cause;
        return 1;
    }

    std::mutex mutex_;
    std::string cause_;
};

} // namespace detail
} // namespace rs
} // namespace ccl
