// Makes a communicator through a key-value store: PyTorch's, or one that a rank of ours keeps.
#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <condition_variable>
#include <cstring>
#include <optional>

#include "communicator.hpp"

namespace ccl_torch {

struct Members {
  int rank;
  std::vector<int64_t> global_ranks;
  Milliseconds timeout;
  // The program goes on after a failure, so a failed call must not hold its stream.
  bool recovers = false;
};

using Bytes = std::vector<uint8_t>;

class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;
  virtual void set(const std::string& key, Bytes value) = 0;
  // Empty if there is no value yet.
  virtual Bytes get(const std::string& key) = 0;

  // What `set` or `get` threw is what this throws.
  std::shared_ptr<Communicator> join(Members members) {
    const auto timeout = c10::str("CCL_TIMEOUT=", std::to_string(std::max<int64_t>(members.timeout.count(), 0) / 1e3));
    const char* settings[] = {timeout.c_str(), nullptr};
    const char* defaults[] = {members.recovers ? "CCL_ON_DEVICE_ERROR=release" : nullptr, nullptr};
    const ccl_rs_options options{sizeof(ccl_rs_options), settings, defaults};
    const ccl_rs_store store{sizeof(ccl_rs_store), this, set_for_c, get_for_c};
    ccl_rs_comm* handle = nullptr;
    const auto status =
        ccl_rs_init_with_store(&store, members.rank, int(members.global_ranks.size()), &options, &handle);
    if (status != CCL_RS_OK && thrown_) std::rethrow_exception(thrown_);
    if (status != CCL_RS_OK) throw last_error(status, members.global_ranks, members.timeout);
    // Programs never ask how a call on a GPU has ended.
    ccl_rs_comm_set_unattended(handle);
    return std::make_shared<Communicator>(handle, members.rank, std::move(members.global_ranks), members.timeout);
  }

 private:
  template <typename Action>
  static int attempt(void* context, Action action) {
    auto& store = *static_cast<KeyValueStore*>(context);
    try {
      action(store);
      return 0;
    } catch (const std::exception&) {
      store.thrown_ = std::current_exception();
      return 1;
    }
  }

  static int set_for_c(void* context, const char* key, const void* value, size_t length) {
    const auto* first = static_cast<const uint8_t*>(value);
    return attempt(context, [&](KeyValueStore& store) { store.set(key, Bytes(first, first + length)); });
  }

  static int get_for_c(void* context, const char* key, void* room, size_t capacity, size_t* length) {
    return attempt(context, [&](KeyValueStore& store) {
      const Bytes value = store.get(key);
      std::copy_n(value.begin(), std::min(value.size(), capacity), static_cast<uint8_t*>(room));
      *length = value.size();
    });
  }

  std::exception_ptr thrown_;
};

// Hands out rank 0's address through PyTorch's store, whose keys outlive a group and even a restart of the job.
// Each other rank takes a new ticket and reads the answer to that, so that none can read an old address.
class TicketStore : public KeyValueStore {
 public:
  TicketStore(c10::intrusive_ptr<c10d::Store> store, int rank) : store_("ccl-rs", std::move(store)) {
    if (rank > 0) ticket_ = std::to_string(store_.add("tickets", 1));
  }

  ~TicketStore() override {
    {
      std::lock_guard lock(mutex_);
      is_closed_ = true;
    }
    closed_.notify_all();
    if (server_.joinable()) server_.join();
  }

  void set(const std::string&, Bytes value) override {
    address_ = std::move(value);
    server_ = std::thread([this] { serve(); });
  }

  // Rank 0 keeps asking while it waits, and so learns that the store has failed.
  Bytes get(const std::string&) override {
    if (ticket_) return store_.check({*ticket_}) ? store_.get(*ticket_) : Bytes();
    std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    return address_;
  }

 private:
  void serve() {
    try {
      int64_t served = store_.add("served", 0);
      while (true) {
        for (const int64_t taken = store_.add("tickets", 0); served < taken; served = store_.add("served", 1)) {
          store_.set(std::to_string(served + 1), address_);
        }
        std::unique_lock lock(mutex_);
        if (closed_.wait_for(lock, Milliseconds(2), [this] { return is_closed_; })) return;
      }
    } catch (const std::exception&) {
      std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
  }

  c10d::PrefixStore store_;
  std::optional<std::string> ticket_;
  Bytes address_;
  std::thread server_;
  std::mutex mutex_;
  std::condition_variable closed_;
  bool is_closed_ = false;
  std::exception_ptr failure_;
};

inline std::shared_ptr<Communicator> join_through(c10::intrusive_ptr<c10d::Store> store, const Members& members) {
  WithoutGil without_gil;
  auto comm = TicketStore(std::move(store), members.rank).join(members);
  // No rank may take a ticket for the next group of this name while rank 0 still answers for this one.
  comm->check(ccl_rs_barrier(comm->handle, nullptr, nullptr));
  return comm;
}

// The store that comes with a unique id. Ranks that reconfigure use it, as PyTorch's may have died with a rank.
class UniqueIdStore : public KeyValueStore {
 public:
  // The text of a new id, whose store this process keeps.
  static std::string create() {
    ccl_rs_unique_id id;
    check(ccl_rs_unique_id_create(&id));
    std::string text;
    for (uint8_t byte : id.bytes) text += {DIGITS[byte / 16], DIGITS[byte % 16]};
    return text;
  }

  UniqueIdStore(const std::string& text, std::string prefix) : prefix_(std::move(prefix)) {
    if (text.size() != 2 * sizeof(id_.bytes) || text.find_first_not_of(DIGITS) != std::string::npos) {
      throw invalid("reconfigure: a handle is not one that this backend has made");
    }
    for (size_t at = 0; at < sizeof(id_.bytes); at++) {
      id_.bytes[at] = uint8_t(16 * DIGITS.find(text[2 * at]) + DIGITS.find(text[2 * at + 1]));
    }
  }

  void set(const std::string& key, Bytes value) override {
    check(ccl_rs_unique_id_set(&id_, (prefix_ + key).c_str(), value.data(), value.size()));
  }

  Bytes get(const std::string& key) override {
    Bytes value(MAX_VALUE_BYTES);
    size_t length = 0;
    check(ccl_rs_unique_id_get(&id_, (prefix_ + key).c_str(), value.data(), value.size(), &length));
    value.resize(std::min(length, value.size()));
    return value;
  }

 private:
  static constexpr std::string_view DIGITS = "0123456789abcdef";
  static constexpr size_t MAX_VALUE_BYTES = 4096;

  static void check(ccl_rs_status status) {
    if (status != CCL_RS_OK) throw Error(status, last_message());
  }

  ccl_rs_unique_id id_;
  std::string prefix_;
};

}  // namespace ccl_torch
