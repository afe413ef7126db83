// Operations on CUDA tensors. They use only c10's generic streams and events, and so need no CUDA toolkit.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "host_work.hpp"

namespace ccl_torch {

inline c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// The requests of an operation on a stream, which its work and its group share.
class QueuedCalls {
 public:
  QueuedCalls(std::shared_ptr<Communicator> comm, const Operation& operation, c10::Stream stream)
      : comm_(std::move(comm)) {
    const ccl_rs_queue queue = CCL_RS_CUDA_QUEUE(stream.native_handle());
    start_calls(*comm_, operation.calls, &queue, requests_);
  }

  bool end(bool blocks) {
    std::unique_lock lock(mutex_, std::defer_lock);
    if (blocks) {
      lock.lock();
    } else if (!lock.try_lock()) {
      return false;
    }
    if (!has_ended_ && requests_.end(*comm_, blocks)) has_ended_ = true;
    return has_ended_;
  }

  // These two are known once the calls have been seen to end.
  std::exception_ptr error() const { return has_ended_ ? requests_.error : nullptr; }
  int source() const { return has_ended_ ? requests_.source : -1; }

 private:
  const std::shared_ptr<Communicator> comm_;
  std::mutex mutex_;
  Requests requests_;
  std::atomic<bool> has_ended_{false};
};

// As with NCCL, waiting orders the current stream after the operation, and does not block the host.
class DeviceWork : public c10d::Work {
 public:
  // Queues the operation on `stream`, after what the current stream has been given so far.
  DeviceWork(std::shared_ptr<Communicator> comm, const Description& description, Operation& operation,
             c10::Stream stream, uint64_t record)
      : Work(comm->rank, description.type, profiled_label(description), profiled_inputs(description)),
        comm_(std::move(comm)),
        name_(description.name()),
        record_(record),
        is_collective_(operation.has_only_collectives()),
        peer_(!is_collective_ && operation.calls.size() == 1 ? operation.calls.front().root : -1),
        stream_(stream),
        callers_stream_(current_stream(stream.device())),
        end_(stream.device_type()),
        results_(std::move(operation.results)) {
    const c10::StreamGuard on_stream(stream_);
    if (stream_ != callers_stream_) {
      end_.record(callers_stream_);
      end_.block(stream_);
    }
    try {
      calls = std::make_shared<QueuedCalls>(comm_, operation, stream_);
    } catch (const Error&) {
      flight_recorder().end(record_, FlightRecorder::State::failed);
      finish();
      throw;
    }
    for (const WriteBack& copy : operation.write_backs) copy.run();
    if (stream_ != callers_stream_) {
      end_.record(stream_);
      storages_ = std::move(operation.storages);
    }
    // The profiler's range covers the queueing.
    finish();
  }

  ~DeviceWork() override {
    try {
      let_go(false);
    } catch (const c10::Error&) {
      // The driver has shut down, and no memory is handed out again.
    }
  }

  // With a timeout it also blocks the host. When that runs out, the operation and the group go on.
  bool wait(Milliseconds timeout = kNoTimeout) override {
    WithoutGil without_gil;
    if (timeout.count() > 0 && !poll_until(after(timeout), [this] { return isCompleted(); })) {
      throw comm_->expired_wait(name_, timeout, is_collective_, peer_);
    }
    have_calls_ended();
    const c10::Stream current = current_stream(stream_.device());
    if (current != stream_) end().block(current);
    let_go(current == callers_stream_);
    return true;
  }

  // It throws the operation's error, so that a loop which only polls cannot miss it.
  bool isCompleted() override {
    if (!have_calls_ended() || !end().query()) return false;
    flight_recorder().end(record_, FlightRecorder::State::completed);
    return true;
  }

  std::exception_ptr exception() const override { return calls->end(false) ? calls->error() : nullptr; }
  bool isSuccess() const override { return !exception(); }
  void synchronize() override { wait(); }
  void blockCurrentStream() override { wait(); }
  void abort() override { ccl_rs_comm_abort(comm_->handle); }

  int sourceRank() const override {
    WithoutGil without_gil;
    calls->end(true);
    if (calls->error()) comm_->raise(calls->error());
    if (calls->source() < 0) throw invalid(name_, ": only a receive has a source rank");
    return calls->source();
  }

  Tensors result() override {
    wait();
    return results_;
  }

  // It is complete at once, and orders the streams of those who wait for it or add callbacks.
  c10::intrusive_ptr<Future> getFuture() override {
    auto future = future_of_tensors({stream_.device()});
    const c10::StreamGuard on_stream(stream_);
    // The future waits only on the devices of the storages that it is given, and a send has no results.
    std::vector<Future::WeakStorage> storages;
    const at::Tensor placeholder = at::empty({0}, at::TensorOptions(at::kByte).device(stream_.device()));
    storages.push_back(placeholder.storage().getWeakStorageImpl());
    for (const at::Tensor& result : results_) storages.push_back(result.storage().getWeakStorageImpl());
    future->markCompleted(c10::IValue(results_), std::move(storages));
    return future;
  }

  std::shared_ptr<QueuedCalls> calls;

 private:
  bool have_calls_ended() {
    const bool have_ended = calls->end(false);
    if (calls->error()) comm_->raise(calls->error());
    return have_ended;
  }

  // An operation on the caller's own stream seldom needs its event, so that is recorded only when it is asked for.
  c10::Event& end() {
    std::lock_guard lock(mutex_);
    if (!end_.was_marked_for_recording()) end_.record(stream_);
    return end_;
  }

  // The allocator reuses freed memory in the order of the caller's stream. Unless that stream has waited for ours,
  // it has to be told of ours, which delays the reuse.
  void let_go(bool has_caller_waited) {
    c10::SmallVector<c10::Storage, 2> storages;
    {
      std::lock_guard lock(mutex_);
      storages.swap(storages_);
    }
    if (has_caller_waited) return;
    const c10::impl::VirtualGuardImpl device(stream_.device_type());
    for (const c10::Storage& storage : storages) device.recordDataPtrOnStream(storage.data_ptr(), stream_);
  }

  const std::shared_ptr<Communicator> comm_;
  const char* const name_;
  const uint64_t record_;
  const bool is_collective_;
  const int peer_;
  const c10::Stream stream_, callers_stream_;
  c10::Event end_;
  const Tensors results_;
  c10::SmallVector<c10::Storage, 2> storages_;
};

// A group's side streams. Collectives share one. Sends and receives may wait for each other, so those of each peer
// and direction have their own, and batches of them another.
class Streams {
 public:
  struct Lane {
    std::optional<c10::Stream> stream;
    // Those of the last operation, which ends after the lane's others.
    std::shared_ptr<QueuedCalls> calls;
    bool is_for_collectives = false;
  };

  WorkPointer enqueue(const std::shared_ptr<Communicator>& comm, const Description& description, Operation& operation,
                      uint64_t record) {
    const at::Device device = *operation.device;
    const Key key = key_of(operation);
    const c10::Stream stream = description.is_async ? side_stream(key, device) : current_stream(device);
    auto work = c10::make_intrusive<DeviceWork>(comm, description, operation, stream, record);
    std::lock_guard lock(mutex_);
    device_ = device;
    lanes_[key].calls = work->calls;
    lanes_[key].is_for_collectives = key.first == Collective::allreduce;
    return work;
  }

  std::vector<Lane> lanes() {
    std::lock_guard lock(mutex_);
    std::vector<Lane> lanes;
    for (const auto& [key, lane] : lanes_) {
      if (lane.calls) lanes.push_back(lane);
    }
    return lanes;
  }

  // Blocks the host until the current stream has done its work, if the group has had CUDA tensors.
  // A failed call holds its stream until its error has been taken, so this cannot leave the waiting to the driver.
  void synchronize(Communicator& comm) {
    std::unique_lock lock(mutex_);
    if (!device_) return;
    const at::Device device = *device_;
    lock.unlock();
    c10::Event event(device.type());
    event.record(current_stream(device));
    poll_until(Clock::time_point::max(), [&] {
      comm.check(ccl_rs_comm_check(comm.handle));
      return event.query();
    });
  }

 private:
  using Key = std::pair<Collective, int>;
  static constexpr int BATCH = -2;

  static Key key_of(const Operation& operation) {
    if (operation.has_only_collectives()) return {Collective::allreduce, 0};
    const Call& first = operation.calls.front();
    return operation.calls.size() == 1 ? Key(first.collective, first.root) : Key(Collective::send, BATCH);
  }

  c10::Stream side_stream(Key key, at::Device device) {
    std::lock_guard lock(mutex_);
    auto& stream = lanes_[key].stream;
    if (!stream || stream->device() != device) {
      // Programs seldom take streams of high priority, so these are unlikely to be theirs too.
      stream = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true);
    }
    return *stream;
  }

  std::mutex mutex_;
  std::optional<at::Device> device_;
  std::map<Key, Lane> lanes_;
};

}  // namespace ccl_torch
