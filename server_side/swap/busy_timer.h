// Lets work that shows no progress, such as a drain or a load, count as progress for a while.
#pragma once

#include "sync/base/deadline.h"

namespace weightsync::server_side {

/// One thread at a time may have a Scope. Any thread may call `is_busy`.
class BusyTimer {
 public:
  /// The timer is busy until `limit`, or until this object is destroyed.
  class Scope {
   public:
    Scope(BusyTimer& timer, Deadline limit) : timer_(timer) { timer_.until_ = limit.time(); }
    ~Scope() { timer_.until_ = Clock::time_point(); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    BusyTimer& timer_;
  };

  bool is_busy() const { return Clock::now() < until_.load(); }

 private:
  std::atomic<Clock::time_point> until_;
};

}  // namespace weightsync::server_side
