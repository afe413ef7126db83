// A connected process group: it runs operations, alone or in batches, and leaves in good order.
#pragma once

#include <c10/util/FunctionRef.h>
#include <unistd.h>

#include "device_work.hpp"

namespace ccl_torch {

using Describe = c10::function_ref<void(Operation&)>;

// Stands for the work of the batch that an operation is part of.
class BatchedWork : public c10d::Work {
 public:
  bool wait(Milliseconds timeout = kNoTimeout) override { return started()->wait(timeout); }
  bool isCompleted() override { return work && work->isCompleted(); }
  std::exception_ptr exception() const override { return work ? work->exception() : nullptr; }
  bool isSuccess() const override { return !exception(); }
  void synchronize() override { wait(); }
  Tensors result() override { return started()->result(); }
  c10::intrusive_ptr<Future> getFuture() override { return started()->getFuture(); }

  WorkPointer work;

 private:
  const WorkPointer& started() const {
    if (!work)
      throw Error(CCL_RS_INVALID_USAGE, "a coalesced operation cannot be waited for before its block has ended");
    return work;
  }
};

class Group {
 public:
  static std::shared_ptr<Group> create(std::shared_ptr<Communicator> comm) {
    auto group = std::make_shared<Group>(std::move(comm));
    auto& all = per_process<All>();
    std::lock_guard lock(all.mutex);
    std::erase_if(all.groups, [](const auto& known) { return known.expired(); });
    all.groups.push_back(group);
    return group;
  }

  explicit Group(std::shared_ptr<Communicator> joined)
      : comm(std::move(joined)), record(flight_recorder().add_group(*comm)) {}

  bool is_inherited() const { return getpid() != process_; }
  bool is_in_batch() const { return batch_ != nullptr; }

  // `describe(operation)` adds the calls. If it throws, `collective` is counted, so that the ranks stay in step.
  WorkPointer run(const Description& description, Collective collective, Describe describe) {
    thread_activity += 1;
    Operation alone(comm->rank, comm->size());
    Operation& operation = batch_ ? batch_->operation : alone;
    try {
      describe(operation);
    } catch (Error& error) {
      refuse(operation, collective);
      error.msg = c10::str(description.name(), ": ", error.msg);
      throw;
    } catch (const std::exception&) {
      refuse(operation, collective);
      throw;
    }
    if (!batch_) return submit(description, operation);
    batch_->inputs.insert(batch_->inputs.end(), description.inputs.begin(), description.inputs.end());
    // As with NCCL, a blocking operation in a batch takes effect when the batch ends.
    return description.is_async ? WorkPointer(batch_->work) : ended({});
  }

  void start_batch() {
    if (batch_) throw Error(CCL_RS_INVALID_USAGE, "the process group is coalescing operations already");
    batch_ = std::make_unique<Batch>(Batch{Operation(comm->rank, comm->size())});
  }

  WorkPointer end_batch() {
    const auto batch = std::move(batch_);
    if (!batch) return ended({});
    batch->work->work = submit({"ccl:coalesced", c10d::OpType::COALESCED, batch->inputs}, batch->operation);
    return batch->work->work;
  }

  WorkPointer ended(Tensors results, c10d::OpType type = c10d::OpType::UNKNOWN) {
    return c10::make_intrusive<EndedWork>(comm->rank, type, completer_->next_number(), std::move(results));
  }

  void synchronize_device() {
    WithoutGil without_gil;
    streams_.synchronize(*comm);
  }

  // Waits for the collectives on a GPU, and throws the error of any call there that has failed.
  void check_device_calls() {
    WithoutGil without_gil;
    for (const auto& lane : streams_.lanes()) {
      lane.calls->end(lane.is_for_collectives);
      if (lane.calls->error()) comm->raise(lane.calls->error());
    }
  }

  void abort() {
    WithoutGil without_gil;
    ccl_rs_comm_abort(comm->handle);
    comm->report_failure();
  }

  // If it `may_throw`, that is the error of a call on a GPU of which the program has not been told.
  void leave(bool may_throw) {
    if (is_inherited() || has_left_.exchange(true)) return;
    const auto error = drain();
    WithoutGil without_gil;
    if (may_throw) comm->report_failure();
    comm->destroy();
    completer_->close();
    if (may_throw && error) std::rethrow_exception(error);
  }

  // Python is about to exit. Handlers that run later may still use the groups, so none is left.
  static std::exception_ptr prepare_exit() {
    std::vector<std::shared_ptr<Group>> groups;
    {
      auto& all = per_process<All>();
      std::lock_guard lock(all.mutex);
      for (const auto& known : all.groups) {
        if (auto group = known.lock()) groups.push_back(std::move(group));
      }
    }
    std::exception_ptr first;
    for (const auto& group : groups) {
      const auto error = group->has_left_ ? nullptr : group->drain();
      if (!first) first = error;
    }
    auto& threads = per_process<CompleterThreads>();
    threads.is_python_exiting = true;
    for (const auto& group : groups) group->completer_->close();
    poll_until(after(CALLBACK_TIME), [&] { return threads.count == 0; });
    return first;
  }

  const std::shared_ptr<Communicator> comm;
  const std::shared_ptr<GroupRecord> record;

 private:
  // How long a rank that leaves waits for calls that may never be answered.
  static constexpr Milliseconds GRACE{2000};
  // How long Python's exit waits for the callbacks of futures.
  static constexpr Milliseconds CALLBACK_TIME{30000};

  struct All {
    std::mutex mutex;
    std::vector<std::weak_ptr<Group>> groups;
  };

  struct Batch {
    Operation operation;
    Tensors inputs;
    c10::intrusive_ptr<BatchedWork> work = c10::make_intrusive<BatchedWork>();
  };

  // A batch starts whole or not at all. The count is by operations where a call was refused half-way.
  void refuse(const Operation& operation, Collective collective) {
    WithoutGil without_gil;
    for (size_t at = 0; batch_ && at < operation.calls.size(); at++) {
      ccl_rs_refuse(comm->handle, name_of(operation.calls[at].collective), "its batch did not start");
    }
    ccl_rs_refuse(comm->handle, name_of(collective), "an argument was refused");
    batch_.reset();
  }

  WorkPointer submit(const Description& description, Operation& operation) {
    if (operation.calls.empty()) return ended({});
    WithoutGil without_gil;
    using State = FlightRecorder::State;
    const bool is_on_device = operation.device && operation.device->is_cuda();
    const auto timeout = description.timeout.count() > 0 ? description.timeout : comm->timeout();
    const uint64_t entry = flight_recorder().begin(record, description, operation, timeout,
                                                   is_on_device ? State::on_device : State::running);
    if (is_on_device) return streams_.enqueue(comm, description, operation, entry);
    return run_on_host(description, operation, entry);
  }

  WorkPointer run_on_host(const Description& description, Operation& operation, uint64_t entry) {
    const auto make_work = [&] {
      return c10::make_intrusive<HostWork>(comm, completer_, description, operation, entry);
    };
    // The profiler's range and an operation's own timeout begin before its calls do.
    const bool needs_work = at::hasCallbacks() || description.timeout.count() > 0 || !operation.write_backs.empty() ||
                            !operation.has_only_collectives();
    auto work = needs_work ? make_work() : c10::intrusive_ptr<HostWork>();
    Requests requests;
    bool waits = !description.is_async;
    try {
      if (waits && operation.calls.size() == 1) {
        comm->check(operation.calls.front().make(comm->handle, nullptr, nullptr));
      } else {
        start_calls(*comm, operation.calls, nullptr, requests);
      }
    } catch (const Error&) {
      requests.error = std::current_exception();
      waits = true;
    }
    if (!work && requests.end(*comm, waits) && !requests.error) {
      flight_recorder().end(entry, FlightRecorder::State::completed);
      completer_->settle_collectives_before(UINT64_MAX);
      return ended(std::move(operation.results), description.type);
    }
    if (!work) work = make_work();
    work->adopt(requests);
    if (waits) work->wait();
    return work;
  }

  // Other ranks need this rank's part in its collectives, so it waits for those. But if it leaves because of an
  // exception, they may never come. Then, and for sends and receives, it waits only briefly.
  std::exception_ptr drain() {
    const bool was_told = comm->has_reported_failure;
    const auto works = completer_->running();
    const auto lanes = streams_.lanes();
    if (works.empty() && lanes.empty()) return nullptr;
    const bool waits_for_collectives = !ask_python("is_leaving_by_exception", true);
    WithoutGil without_gil;
    if (waits_for_collectives) {
      for (const auto& work : works) work->settle(work->is_collective);
      for (const auto& lane : lanes) lane.calls->end(lane.is_for_collectives);
    }
    poll_until(after(std::exchange(grace_, Milliseconds(0))), [&] {
      return std::all_of(works.begin(), works.end(), [](const auto& work) { return work->settle(false); }) &&
             std::all_of(lanes.begin(), lanes.end(), [](const auto& lane) { return lane.calls->end(false); });
    });
    for (const auto& lane : lanes) {
      if (lane.is_for_collectives && lane.calls->error() && !was_told) return lane.calls->error();
    }
    return nullptr;
  }

  const pid_t process_ = getpid();
  const std::shared_ptr<Completer> completer_ = std::make_shared<Completer>();
  Streams streams_;
  std::unique_ptr<Batch> batch_;
  std::atomic<bool> has_left_{false};
  // A rank waits for unanswered calls once, at exit or when it leaves.
  Milliseconds grace_ = GRACE;
};

}  // namespace ccl_torch
