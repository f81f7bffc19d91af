// Keeps a stock SGLang from starting new requests, while its running requests finish.
#pragma once

#include <memory>

#include "sync/engines/engine_api.h"

namespace weightsync::trainer_side::stock {

/// SGLang has no route that drains. But a call that updates weights waits for the running requests,
/// and new requests wait for that call. So for as long as this object lives, it keeps several such
/// calls waiting, which change nothing. New requests can start if all of them end at once.
class SglangHold {
 public:
  /// `has_replicas` says that SGLang runs with --dp-size.
  SglangHold(const EngineApi& admin, bool has_replicas, Deadline deadline);
  ~SglangHold();
  SglangHold(const SglangHold&) = delete;
  SglangHold& operator=(const SglangHold&) = delete;

  /// Returns false if the requests that were running have not ended by the deadline.
  bool await_drained(Deadline deadline) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace weightsync::trainer_side::stock
