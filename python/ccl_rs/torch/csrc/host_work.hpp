// The handle of an operation on CPU tensors.
#pragma once

#include <ATen/record_function.h>

#include "completer.hpp"
#include "flight_recorder.hpp"

namespace ccl_torch {

using Future = c10::ivalue::Future;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// How often this thread has begun an operation, or taken the future of one that runs on the host. See `_futures.py`.
inline thread_local uint64_t thread_activity = 0;

inline c10::intrusive_ptr<Future> future_of_tensors(std::vector<c10::Device> devices = {}) {
  return c10::make_intrusive<Future>(c10::ListType::create(c10::TensorType::get()), std::move(devices));
}

inline c10::intrusive_ptr<Future> future_of_result() { return c10::make_intrusive<Future>(c10::AnyEnumType::get()); }

// Telling the profiler costs even where none is listening.
inline const char* profiled_label(const Description& description) {
  return at::hasCallbacks() ? description.label : nullptr;
}

inline std::optional<Tensors> profiled_inputs(const Description& description) {
  return at::hasCallbacks() ? std::optional(description.inputs.vec()) : std::nullopt;
}

// An operation that had succeeded by the time that PyTorch was given its handle, as most small ones have.
class EndedWork : public c10d::Work {
 public:
  EndedWork(int rank, c10d::OpType type, uint64_t number, Tensors results)
      : Work(rank, type), number_(number), results_(std::move(results)) {}

  bool wait(Milliseconds = kNoTimeout) override { return true; }
  bool isCompleted() override { return true; }
  void blockCurrentStream() override {}
  void abort() override {}
  uint64_t getSequencenumber() const override { return number_ + 1; }
  Tensors result() override { return results_; }

  c10::intrusive_ptr<Future> getFuture() override {
    auto future = future_of_tensors();
    future->markCompleted(c10::IValue(results_));
    return future;
  }

  c10::intrusive_ptr<Future> getFutureResult() override {
    auto future = future_of_result();
    future->markCompleted(c10::IValue(int64_t(c10d::WorkResult::SUCCESS)));
    return future;
  }

  // Older versions of PyTorch have nothing here to override.
  bool hasFutureResult() const { return true; }

 private:
  const uint64_t number_;
  const Tensors results_;
};

// It ends in two steps. Settling takes the calls' outcome and copies results; completing then runs callbacks.
class HostWork : public RunningWork {
 public:
  // Takes what has to outlive the calls from `operation`. `record` is the flight recorder's entry.
  HostWork(std::shared_ptr<Communicator> comm, std::shared_ptr<Completer> completer, const Description& description,
           Operation& operation, uint64_t record)
      : RunningWork(comm->rank, description.type, profiled_label(description), profiled_inputs(description)),
        comm_(std::move(comm)),
        completer_(std::move(completer)),
        name_(description.name()),
        record_(record),
        results_(std::move(operation.results)),
        storages_(std::move(operation.storages)),
        write_backs_(std::move(operation.write_backs)) {
    number = completer_->next_number();
    is_collective = operation.has_only_collectives();
    has_write_backs = !write_backs_.empty();
    if (operation.calls.size() == 1 && !is_collective) peer_ = operation.calls.front().root;
    has_own_timeout_ = description.timeout.count() > 0;
    if (has_own_timeout_) comm_->override_timeout(description.timeout);
  }

  // Takes over the requests of its calls.
  void adopt(Requests& requests) {
    requests_.running.swap(requests.running);
    requests_.error = requests.error;
    if (settle(false)) return finish_once(false);
    is_registered_ = true;
    completer_->add(c10::intrusive_ptr<RunningWork>::reclaim_copy(this), requests_);
  }

  bool settle(bool blocks) override {
    if (is_settled_.load(std::memory_order_acquire)) return true;
    std::unique_lock lock(settle_mutex_, std::defer_lock);
    if (blocks) {
      lock.lock();
    } else if (!lock.try_lock()) {
      return false;
    }
    if (is_settled_.load(std::memory_order_relaxed)) return true;
    if (!requests_.end(*comm_, blocks)) return false;
    if (has_own_timeout_) comm_->end_override();
    if (!requests_.error) write_back();
    using State = FlightRecorder::State;
    flight_recorder().end(record_, requests_.error ? State::failed : State::completed);
    is_settled_.store(true, std::memory_order_release);
    return true;
  }

  void complete() override {
    settle(true);
    finish_once(false);
  }

  // When a timeout runs out, the operation and the group go on.
  bool wait(Milliseconds timeout = kNoTimeout) override {
    if (!is_finished_.load(std::memory_order_acquire)) {
      WithoutGil without_gil;
      if (timeout.count() <= 0) {
        const RunningWork* before = std::exchange(attended_work, this);
        settle(true);
        attended_work = before;
      } else if (!poll_until(after(timeout), [this] { return settle(false); })) {
        throw comm_->expired_wait(name_, timeout, is_collective, peer_);
      }
      finish_once(true);
    }
    if (requests_.error) comm_->raise(requests_.error);
    return true;
  }

  // It throws the operation's error, so that a loop which only polls cannot miss it.
  bool isCompleted() override {
    if (!is_finished_.load(std::memory_order_acquire)) {
      WithoutGil without_gil;
      if (!settle(false)) return false;
    }
    return wait();
  }

  std::exception_ptr exception() const override { return is_settled_ ? requests_.error : nullptr; }
  bool isSuccess() const override { return !exception(); }
  void synchronize() override { wait(); }
  void blockCurrentStream() override { wait(); }
  uint64_t getSequencenumber() const override { return number + 1; }

  // A call cannot be taken back alone.
  void abort() override {
    if (!is_settled_) ccl_rs_comm_abort(comm_->handle);
  }

  int sourceRank() const override {
    const_cast<HostWork*>(this)->wait();
    if (requests_.source < 0) throw invalid(name_, ": only a receive has a source rank");
    return requests_.source;
  }

  Tensors result() override {
    wait();
    return results_;
  }

  c10::intrusive_ptr<Future> getFuture() override {
    thread_activity += 1;
    if (auto future = pending_future(future_, [] { return future_of_tensors(); })) return future;
    auto future = future_of_tensors();
    give_tensors(*future);
    return future;
  }

  c10::intrusive_ptr<Future> getFutureResult() override {
    if (auto future = pending_future(result_future_, future_of_result)) return future;
    auto future = future_of_result();
    give_result(*future);
    return future;
  }

  // Older versions of PyTorch have nothing here to override.
  bool hasFutureResult() const { return true; }

 private:
  void write_back() {
    try {
      for (const WriteBack& copy : write_backs_) copy.run();
    } catch (const std::exception&) {
      requests_.error = std::current_exception();
    }
  }

  // The future that `finish_once` will complete, or null if it is too late for that.
  template <typename Make>
  c10::intrusive_ptr<Future> pending_future(c10::intrusive_ptr<Future>& future, Make make) {
    if (per_process<CompleterThreads>().is_python_exiting) {
      WithoutGil without_gil;
      complete();
    }
    std::lock_guard lock(mutex_);
    if (!future && finisher_ == std::thread::id()) future = make();
    return future;
  }

  void give_tensors(Future& future) const {
    requests_.error ? future.setError(requests_.error) : future.markCompleted(c10::IValue(results_));
  }

  void give_result(Future& future) const {
    auto result = c10d::WorkResult::SUCCESS;
    try {
      if (requests_.error) std::rethrow_exception(requests_.error);
    } catch (const Error& error) {
      result = error.status == CCL_RS_TIMEOUT ? c10d::WorkResult::TIMEOUT : c10d::WorkResult::COMM_ERROR;
    } catch (const std::exception&) {
      result = c10d::WorkResult::COMM_ERROR;
    }
    future.markCompleted(c10::IValue(int64_t(result)));
  }

  // The first thread to come here runs the callbacks. Another waits for it if it `joins`, as with Gloo.
  void finish_once(bool joins) {
    if (is_collective && !requests_.error) completer_->settle_collectives_before(number);
    std::unique_lock lock(mutex_);
    if (finisher_ != std::thread::id()) {
      while (joins && !completed_ && finisher_ != std::this_thread::get_id()) cv_.wait_for(lock, std::chrono::hours(1));
      return;
    }
    finisher_ = std::this_thread::get_id();
    lock.unlock();
    write_backs_.clear();
    storages_.clear();
    if (result_future_) give_result(*result_future_);
    if (future_) give_tensors(*future_);
    finish(requests_.error);
    is_finished_.store(true, std::memory_order_release);
    if (is_registered_) completer_->remove(*this);
  }

  const std::shared_ptr<Communicator> comm_;
  const std::shared_ptr<Completer> completer_;
  const char* const name_;
  const uint64_t record_;
  const Tensors results_;
  c10::SmallVector<c10::Storage, 2> storages_;
  std::vector<WriteBack> write_backs_;
  int peer_ = -1;
  bool has_own_timeout_, is_registered_ = false;

  std::mutex settle_mutex_;
  // It does not change once the work has settled.
  Requests requests_;
  std::atomic<bool> is_settled_{false}, is_finished_{false};

  // `mutex_` guards these three, and they do not change once there is a finisher.
  std::thread::id finisher_;
  c10::intrusive_ptr<Future> future_, result_future_;
};

}  // namespace ccl_torch
