// Keeps a group's running operations on the host, and completes those that end while nobody waits for them.
// The library advances the calls and says when they have ended, so the threads here only sleep or run callbacks.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <condition_variable>
#include <deque>
#include <map>

#include "communicator.hpp"

namespace ccl_torch {

class RunningWork : public c10d::Work {
 public:
  using c10d::Work::Work;

  // Whether its calls have ended and their results are in its tensors.
  virtual bool settle(bool blocks) = 0;

  // Waits for it, and completes its future unless another thread does.
  virtual void complete() = 0;

  // In the order in which the group's operations began.
  uint64_t number = 0;
  bool is_collective = true;
  bool has_write_backs = false;
};

// The work that this thread is about to complete itself, for which no other thread needs to wake.
inline thread_local const RunningWork* attended_work = nullptr;

struct CompleterThreads {
  std::atomic<int> count{0};
  // From here on none may start, since a thread that needs the GIL while Python exits aborts the process.
  std::atomic<bool> is_python_exiting{false};
};

class Completer : public std::enable_shared_from_this<Completer> {
 public:
  using Works = std::vector<c10::intrusive_ptr<RunningWork>>;

  uint64_t next_number() { return next_number_.fetch_add(1, std::memory_order_relaxed); }

  // No other thread knows of `work` yet.
  void add(const c10::intrusive_ptr<RunningWork>& work, const Requests& requests) {
    // Once the last of them has been asked for, a thread of ours may change `requests`.
    const auto running = requests.running;
    {
      std::lock_guard lock(mutex_);
      running_.emplace(work->number, work);
      staged_collectives_ += work->is_collective && work->has_write_backs;
      if (threads_ == 0) start_thread();
    }
    auto* notice = new Notice{shared_from_this(), work.get(), work->number, {running.size()}};
    for (ccl_rs_request* request : running) {
      if (ccl_rs_request_notify(request, on_end, notice) != CCL_RS_OK) on_end(notice);
    }
  }

  void remove(const RunningWork& work) {
    // It is freed outside the lock, as freeing a tensor can take the GIL.
    decltype(running_)::node_type node;
    std::lock_guard lock(mutex_);
    node = running_.extract(work.number);
    staged_collectives_ -= !node.empty() && work.is_collective && work.has_write_backs;
    if (is_closed_ && running_.empty()) changed_.notify_all();
  }

  Works running() {
    std::lock_guard lock(mutex_);
    Works works;
    for (const auto& [number, work] : running_) works.push_back(work);
    return works;
  }

  // Collectives end in order, and programs that have waited for the last one read the results of all.
  void settle_collectives_before(uint64_t number) {
    if (staged_collectives_.load(std::memory_order_acquire) == 0) return;
    for (const auto& work : running()) {
      if (work->number < number && work->is_collective && work->has_write_backs) work->settle(true);
    }
  }

  // The threads end once no work is left, or if Python is exiting, once none that has ended is left.
  void close() {
    std::lock_guard lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

 private:
  // A callback may wait for a later future, so there is one more thread than callbacks that run, up to this many.
  static constexpr int MAX_THREADS = 16;

  struct Notice {
    std::shared_ptr<Completer> completer;
    const RunningWork* work;
    uint64_t number;
    std::atomic<size_t> running_calls;
  };

  // The library calls this under its own locks.
  static void on_end(void* context) {
    auto* notice = static_cast<Notice*>(context);
    if (--notice->running_calls > 0) return;
    if (notice->work != attended_work) {
      Completer& completer = *notice->completer;
      std::lock_guard lock(completer.mutex_);
      completer.ended_.push_back(notice->number);
      completer.changed_.notify_one();
    }
    delete notice;
  }

  // Under the lock.
  void start_thread() {
    auto& all = per_process<CompleterThreads>();
    if (all.is_python_exiting) return;
    all.count += 1;
    try {
      std::thread([self = shared_from_this(), &all]() mutable {
        pthread_setname_np(pthread_self(), "ccl-futures");
        std::exchange(self, nullptr)->serve();
        all.count -= 1;
      }).detach();
    } catch (const std::system_error&) {
      // Waiting for a work still completes it.
      all.count -= 1;
      return;
    }
    threads_ += 1;
  }

  void serve() {
    const auto& is_python_exiting = per_process<CompleterThreads>().is_python_exiting;
    const auto is_over = [&] { return is_closed_ && (running_.empty() || is_python_exiting); };
    std::unique_lock lock(mutex_);
    while (!ended_.empty() || !is_over()) {
      if (ended_.empty()) {
        changed_.wait_for(lock, std::chrono::hours(1));
        continue;
      }
      const auto found = running_.find(ended_.front());
      ended_.pop_front();
      if (found == running_.end()) continue;
      auto work = found->second;
      if (++busy_threads_ == threads_ && threads_ < MAX_THREADS) start_thread();
      lock.unlock();
      work->complete();
      work.reset();
      lock.lock();
      busy_threads_ -= 1;
    }
    threads_ -= 1;
  }

  std::atomic<uint64_t> next_number_{0};
  std::atomic<int> staged_collectives_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<uint64_t, c10::intrusive_ptr<RunningWork>> running_;
  std::deque<uint64_t> ended_;
  int threads_ = 0, busy_threads_ = 0;
  bool is_closed_ = false;
};

}  // namespace ccl_torch
