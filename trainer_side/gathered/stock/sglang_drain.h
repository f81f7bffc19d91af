// Keeps a stock SGLang from starting new requests, while its running requests finish.
#pragma once

#include <condition_variable>
#include <mutex>

#include "sync/base/interrupt.h"
#include "sync/engines/engine_api.h"

namespace weightsync::trainer_side::stock {

/// SGLang has no route that drains. But a call that updates weights waits for the running requests,
/// and new requests wait for that call. So for as long as this object lives, it keeps several such
/// calls waiting, which change nothing. New requests can start if all of them end at once.
class SglangDrain {
 public:
  /// `has_replicas` says that SGLang runs with --dp-size.
  SglangDrain(const EngineApi& admin, bool has_replicas, Deadline deadline);
  ~SglangDrain() { ended_.raise(); }
  SglangDrain(const SglangDrain&) = delete;
  SglangDrain& operator=(const SglangDrain&) = delete;

  /// Returns false if the requests that were running have not ended by the deadline.
  bool await_drained(Deadline deadline);

 private:
  Interrupt ended_;
  std::mutex mutex_;  // guards the three members below
  std::condition_variable changed_;
  bool is_answered_ = false;
  std::exception_ptr failure_;
  std::vector<Task> callers_;  // last, so that they end before the other members are destroyed
};

}  // namespace weightsync::trainer_side::stock
