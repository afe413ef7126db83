// The last operations of all groups, which `_flight_recorder.py` adds to PyTorch's dumps.
// PyTorch's own recorder takes a Python stack for each operation, which costs several times a small call.
#pragma once

#include <c10/util/SmallVector.h>
#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <iomanip>
#include <sstream>

#include "operation.hpp"

namespace ccl_torch {

// What the records and the profiler call an operation.
struct Description {
  // Such as "ccl:all_reduce".
  const char* label;
  c10d::OpType type;
  at::TensorList inputs;
  bool is_async = true;
  // Its own, if that is positive.
  Milliseconds timeout{-1};

  const char* name() const { return label + std::string_view("ccl:").size(); }
};

// The recorder's lock guards it.
struct GroupRecord {
  uint64_t id = 0;
  std::string name, description;
  std::vector<int64_t> global_ranks;
  int rank = 0;
  uint64_t collectives = 0, transfers = 0, last_completed = 0;
};

class FlightRecorder {
 public:
  enum class State { running, completed, failed, on_device };

  FlightRecorder() {
    for (const char* variable : {"TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"}) {
      const auto text = c10::utils::get_env(variable);
      if (text && !text->empty()) capacity_ = std::max(0L, std::atol(text->c_str()));
    }
  }

  std::shared_ptr<GroupRecord> add_group(const Communicator& comm) {
    auto group = std::make_shared<GroupRecord>();
    group->global_ranks = comm.global_ranks;
    group->rank = comm.rank;
    std::lock_guard lock(mutex_);
    group->id = next_group_++;
    std::erase_if(groups_, [](const auto& known) { return known.expired(); });
    groups_.push_back(group);
    return group;
  }

  void rename(GroupRecord& group, std::string name, std::string description) {
    std::lock_guard lock(mutex_);
    group.name = std::move(name);
    group.description = std::move(description);
  }

  uint64_t operations(const GroupRecord& group) {
    std::lock_guard lock(mutex_);
    return group.collectives + group.transfers;
  }

  // Gives the entry's id.
  uint64_t begin(const std::shared_ptr<GroupRecord>& group, const Description& description, const Operation& operation,
                 Milliseconds timeout, State state) {
    const bool is_p2p = !operation.has_only_collectives();
    const int64_t time = now();
    std::lock_guard lock(mutex_);
    (is_p2p ? group->transfers : group->collectives) += 1;
    const uint64_t id = next_entry_++;
    if (capacity_ == 0) return id;
    if (entries_.size() < capacity_) entries_.emplace_back();
    Entry& entry = entries_[id % capacity_];
    if (entry.group != group) entry.group = group;
    entry.id = id;
    entry.label = description.label;
    entry.is_p2p = is_p2p;
    entry.peer = is_p2p ? operation.calls.front().root : -1;
    entry.collectives = group->collectives;
    entry.transfers = group->transfers;
    entry.thread = pthread_self();
    entry.timeout = timeout;
    entry.began = time;
    entry.ended = 0;
    entry.state = state;
    note_shapes(description.inputs, entry.inputs);
    note_shapes(operation.results, entry.outputs);
    return id;
  }

  void end(uint64_t id, State state) {
    if (capacity_ == 0) return;
    const int64_t time = now();
    std::lock_guard lock(mutex_);
    // In a forked child, the entry may be the parent's.
    if (id % capacity_ >= entries_.size()) return;
    Entry& entry = entries_[id % capacity_];
    if (entry.id != id) return;
    entry.state = state;
    entry.ended = time;
    if (state == State::completed && !entry.is_p2p) {
      entry.group->last_completed = std::max(entry.group->last_completed, entry.collectives);
    }
  }

  std::string to_json() {
    std::ostringstream json;
    json.imbue(std::locale::classic());
    std::lock_guard lock(mutex_);
    json << R"({"groups": [)";
    const char* separator = "";
    for (const auto& known : groups_) {
      if (const auto group = known.lock()) write(json << std::exchange(separator, ", "), *group);
    }
    json << R"(], "entries": [)";
    separator = "";
    for (uint64_t id = next_entry_ - entries_.size(); id < next_entry_; id++) {
      write(json << std::exchange(separator, ", "), entries_[id % capacity_]);
    }
    json << "]}";
    return json.str();
  }

 private:
  // For each tensor its type, its number of dimensions, and their sizes.
  using Shapes = c10::SmallVector<int64_t, 6>;

  struct Entry {
    uint64_t id, collectives, transfers;
    std::shared_ptr<GroupRecord> group;
    const char* label;
    bool is_p2p;
    int peer;
    State state;
    pthread_t thread;
    Milliseconds timeout;
    int64_t began, ended;
    Shapes inputs, outputs;
  };

  static int64_t now() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

  static void note_shapes(at::TensorList tensors, Shapes& shapes) {
    shapes.clear();
    for (const at::Tensor& tensor : tensors) {
      shapes.append({int64_t(tensor.scalar_type()), tensor.dim()});
      shapes.append(tensor.sizes().begin(), tensor.sizes().end());
    }
  }

  static void write(std::ostream& json, const GroupRecord& group) {
    json << R"({"id": )" << group.id << R"(, "name": )" << std::quoted(group.name) << R"(, "description": )"
         << std::quoted(group.description) << R"(, "rank": )" << group.rank << R"(, "ranks": )"
         << c10::IntArrayRef(group.global_ranks) << R"(, "collectives": )" << group.collectives
         << R"(, "last_completed": )" << group.last_completed << "}";
  }

  static void write(std::ostream& json, const Entry& entry) {
    constexpr const char* STATES[] = {"running", "completed", "failed", "on_device"};
    json << R"({"id": )" << entry.id << R"(, "group": )" << entry.group->id << R"(, "label": ")" << entry.label
         << R"(", "is_p2p": )" << entry.is_p2p << R"(, "peer": )" << entry.peer << R"(, "collectives": )"
         << entry.collectives << R"(, "transfers": )" << entry.transfers << R"(, "thread": )" << entry.thread
         << R"(, "timeout": )" << entry.timeout.count() << R"(, "began": )" << entry.began << R"(, "ended": )"
         << entry.ended << R"(, "state": ")" << STATES[int(entry.state)] << R"(", "inputs": )";
    write(json, entry.inputs);
    write(json << R"(, "outputs": )", entry.outputs);
    json << "}";
  }

  static void write(std::ostream& json, const Shapes& shapes) {
    json << "[";
    for (size_t at = 0; at < shapes.size(); at += 2 + shapes[at + 1]) {
      json << (at > 0 ? ", " : "") << R"([")" << at::ScalarType(shapes[at]) << R"(", )"
           << c10::IntArrayRef(shapes.data() + at + 2, shapes[at + 1]) << "]";
    }
    json << "]";
  }

  // PyTorch's default.
  size_t capacity_ = 2000;
  std::mutex mutex_;
  std::vector<std::weak_ptr<GroupRecord>> groups_;
  std::vector<Entry> entries_;
  uint64_t next_group_ = 0, next_entry_ = 0;
};

inline FlightRecorder& flight_recorder() { return per_process<FlightRecorder>(); }

}  // namespace ccl_torch
