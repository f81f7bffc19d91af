// Tells threads that read a buffer how much of it another thread has written.
#pragma once

#include <condition_variable>
#include <mutex>

#include "sync/base/deadline.h"

namespace weightsync {

/// An offset that only rises. Thread-safe.
class Watermark {
 public:
  void raise_to(int64_t offset) {
    const std::lock_guard lock(mutex_);
    if (offset <= offset_) return;
    offset_ = offset;
    raised_.notify_all();
  }

  /// Returns whether the watermark has reached `offset`, by `until` at the latest.
  bool reaches(int64_t offset, Clock::time_point until = {}) const {
    std::unique_lock lock(mutex_);
    return raised_.wait_until(lock, until, [&] { return offset_ >= offset; });
  }

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable raised_;
  int64_t offset_ = 0;
};

}  // namespace weightsync
