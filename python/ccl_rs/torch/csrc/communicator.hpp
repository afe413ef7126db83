// A communicator of the C API, and the requests of its calls. Their errors are told in the job's own ranks.
#pragma once

#include <c10/util/SmallVector.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "process.hpp"
#include "python.hpp"

namespace ccl_torch {

inline void replace_first(std::string& text, std::string_view old, std::string_view replacement) {
  if (size_t at = text.find(old); at != std::string::npos) text.replace(at, old.size(), replacement);
}

inline Error blaming(ccl_rs_status status, std::string message, int rank, const std::vector<int64_t>& global_ranks) {
  if (rank < 0 || size_t(rank) >= global_ranks.size()) return Error(status, std::move(message));
  if (global_ranks[rank] != rank) {
    message += c10::str(" (rank ", rank, " of this group is global rank ", global_ranks[rank], ")");
  }
  return Error(status, std::move(message), global_ranks[rank]);
}

// This thread's last error, without the name of the C function.
inline std::string last_message() {
  std::string message = ccl_rs_last_error();
  const size_t colon = message.find(": ");
  return colon == std::string::npos ? message : message.substr(colon + 2);
}

// The same as an exception. Programs tell failures apart by Gloo's words, so it has those too.
inline Error last_error(ccl_rs_status status, const std::vector<int64_t>& global_ranks, Milliseconds timeout) {
  std::string message = last_message();
  if (status == CCL_RS_TIMEOUT) {
    replace_first(message, "gave up after", "timed out after");
    replace_first(message, " (CCL_TIMEOUT)", "");
    message += c10::str("; the process group or the call sets a timeout after ", timeout.count(), "ms");
  } else if (status == CCL_RS_RANK_LOST && message.find("cannot be reached") == std::string::npos) {
    message = "Connection closed by peer: " + message;
  }
  return blaming(status, std::move(message), ccl_rs_last_error_rank(), global_ranks);
}

class Communicator {
 public:
  Communicator(ccl_rs_comm* handle, int rank, std::vector<int64_t> global_ranks, Milliseconds timeout)
      : handle(handle), rank(rank), global_ranks(std::move(global_ranks)), timeout_(timeout), in_force_(timeout) {}
  Communicator(const Communicator&) = delete;
  ~Communicator() { destroy(); }

  int size() const { return int(global_ranks.size()); }

  // For a status that this thread has just been given.
  Error error(ccl_rs_status status) const {
    if (status == CCL_RS_INVALID_ARGUMENT && is_destroyed_) {
      return Error(CCL_RS_INVALID_USAGE, "the process group has been destroyed");
    }
    return last_error(status, global_ranks, in_force_);
  }

  void check(ccl_rs_status status) {
    if (status != CCL_RS_OK) raise(std::make_exception_ptr(error(status)));
  }

  // Hands an error to the program.
  [[noreturn]] void raise(const std::exception_ptr& thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      if (error.status != CCL_RS_INVALID_ARGUMENT) report_failure();
      throw;
    }
  }

  // The program is being told whether the communicator has failed. If it has, streams that a failed call holds go on.
  ccl_rs_status report_failure() {
    const auto status = ccl_rs_comm_check(handle);
    if (status != CCL_RS_OK) has_reported_failure = true;
    return status;
  }

  // Calls that still run end with an error. The library refuses the handle from here on.
  void destroy() {
    if (!is_destroyed_.exchange(true)) ccl_rs_comm_destroy(handle);
  }

  Milliseconds timeout() const { return in_force_; }

  void set_timeout(Milliseconds timeout) {
    std::lock_guard lock(timeout_mutex_);
    timeout_ = timeout;
    if (overrides_ == 0) apply(timeout);
  }

  // An operation's own timeout holds in place of the group's until `end_override`.
  void override_timeout(Milliseconds timeout) {
    std::lock_guard lock(timeout_mutex_);
    overrides_ += 1;
    apply(timeout);
  }

  void end_override() {
    std::lock_guard lock(timeout_mutex_);
    if (--overrides_ == 0) apply(timeout_);
  }

  // For a wait that has run out while its operation goes on. `peer` is that of a send or receive, or -1.
  Error expired_wait(const char* name, Milliseconds waited, bool is_collective, int peer) const {
    std::string cause;
    if (is_collective && ccl_rs_comm_find_late(handle) == CCL_RS_TIMEOUT) {
      cause = ": " + last_message();
      peer = ccl_rs_last_error_rank();
    } else if (peer >= 0) {
      cause = c10::str(": it needs rank ", peer);
    }
    auto message =
        c10::str(name, ": the wait timed out after ", waited.count(), "ms, and the operation goes on", cause);
    return blaming(CCL_RS_TIMEOUT, std::move(message), peer, global_ranks);
  }

  ccl_rs_comm* const handle;
  const int rank;
  const std::vector<int64_t> global_ranks;
  std::atomic<bool> has_reported_failure{false};

 private:
  void apply(Milliseconds timeout) {
    in_force_ = timeout;
    ccl_rs_comm_set_timeout(handle, std::max(0.0, std::chrono::duration<double>(timeout).count()));
  }

  std::atomic<bool> is_destroyed_{false};
  std::mutex timeout_mutex_;
  Milliseconds timeout_;
  std::atomic<Milliseconds> in_force_;
  int overrides_ = 0;
};

// The requests of calls that were started together. One thread at a time may use it.
class Requests {
 public:
  Requests() = default;
  Requests(const Requests&) = delete;

  ~Requests() {
    for (ccl_rs_request* request : running) ccl_rs_request_free(request);
  }

  // Whether all have ended. It goes on past an error, since only then are the buffers free.
  bool end(Communicator& comm, bool blocks) {
    while (!running.empty()) {
      int is_done = 1, sender = -1;
      ccl_rs_request* request = running.back();
      const auto status =
          blocks ? ccl_rs_request_wait(request, &sender) : ccl_rs_request_test(request, &is_done, &sender);
      if (status == CCL_RS_OK && !is_done) return false;
      if (status != CCL_RS_OK) error = std::make_exception_ptr(comm.error(status));
      source = std::max(source, sender);
      running.pop_back();
    }
    return true;
  }

  c10::SmallVector<ccl_rs_request*, 1> running;
  std::exception_ptr error;
  // The rank that sent to a receive, or -1.
  int source = -1;
};

}  // namespace ccl_torch
