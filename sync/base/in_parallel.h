// Runs a few blocking steps, such as calls to several engines, at the same time.
#pragma once

#include <exception>
#include <functional>
#include <future>
#include <vector>

#include "sync/base/interrupt.h"

namespace weightsync {

/// Runs step(0) on the calling thread, and each other step on a thread of its own. Returns the
/// exception that each step threw, or null.
inline std::vector<std::exception_ptr> in_parallel(size_t count,
                                                   const std::function<void(size_t)>& step) {
  std::vector<std::future<void>> running(count);
  for (size_t i = 0; i < count; ++i)
    running[i] = i == 0 ? std::async(std::launch::deferred, step, i) : spawn([&, i] { step(i); });
  std::vector<std::exception_ptr> failures(count);
  for (size_t i = 0; i < count; ++i) {
    try {
      join(running[i]);
      running[i].get();
    } catch (const std::exception&) {
      failures[i] = std::current_exception();
    }
  }
  return failures;
}

}  // namespace weightsync
