// Runs a few blocking steps, such as calls to several engines, at the same time.
#pragma once

#include <exception>
#include <functional>
#include <future>
#include <mutex>
#include <vector>

#include "sync/base/interrupt.h"

namespace weightsync {

/// Runs the steps on up to `most_threads` threads, of which the caller's runs step 0. Steps begin
/// in order. Returns the exception that each step threw, or null.
inline std::vector<std::exception_ptr> in_parallel(size_t count,
                                                   const std::function<void(size_t)>& step,
                                                   size_t most_threads = SIZE_MAX) {
  const size_t threads = std::min(count, most_threads);
  std::vector<std::exception_ptr> failures(count);
  std::atomic<size_t> next = threads;
  const auto work = [&](size_t first) {
    for (size_t i = first; i < count; i = next++) {
      try {
        step(i);
      } catch (const std::exception&) {
        failures[i] = std::current_exception();
      }
    }
  };
  std::vector<Task> others;
  for (size_t i = 1; i < threads; ++i) others.push_back(spawn([&, i] { work(i); }));
  work(0);
  for (const Task& other : others) join(other);
  return failures;
}

/// Runs each step on a thread of its own. After a failure it calls `abort`, which must end the
/// other steps, and it then throws the failure that came first.
inline void all_or_abort(size_t count, const std::function<void(size_t)>& step,
                         const std::function<void()>& abort) {
  std::once_flag failed;
  std::exception_ptr failure;
  in_parallel(count, [&](size_t i) {
    try {
      step(i);
    } catch (const std::exception&) {
      std::call_once(failed, [&] { failure = std::current_exception(); });
      abort();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace weightsync
