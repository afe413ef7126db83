// Waiting by the clock, and state that a forked child does not share with its parent.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace ccl_torch {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

// Asks until the answer is yes or the time is `end`. Naps are a small part of the wait so far.
template <typename Question>
bool poll_until(Clock::time_point end, Question holds) {
  constexpr Clock::duration YIELD_TIME = Milliseconds(1), MAX_NAP = Milliseconds(2);
  const auto start = Clock::now();
  while (!holds()) {
    const auto now = Clock::now();
    if (now >= end) return false;
    if (now - start < YIELD_TIME) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min((now - start) / 16, MAX_NAP));
    }
  }
  return true;
}

inline Clock::time_point after(Milliseconds time) {
  // Programs say "for ever" with times that the clock cannot hold.
  return Clock::now() + std::min<Milliseconds>(time, std::chrono::hours(24 * 365 * 100));
}

// The one T of this process. It is never destroyed, as threads may use it while the process exits.
template <typename T>
T& per_process() {
  static T* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new T; });
    return new T;
  }();
  return *instance;
}

}  // namespace ccl_torch
