#include "trainer_side/gathered/stock/sglang_drain.h"

#include "sync/collective/deferred_error.h"

namespace weightsync::trainer_side::stock {

// Each call waits for the running requests, and SGLang then refuses it because no update is open.
// A call to SGLang's own /plugin_weight_update that names no handler can never affect an update.
// With replicas SGLang refuses that route without waiting, so /end_weight_update is called instead.
SglangDrain::SglangDrain(const EngineApi& admin, bool has_replicas, Deadline deadline) {
  constexpr int kCalls = 8;
  const auto keep_calling = [this, admin, has_replicas, deadline] {
    const Interrupt::Scope scope(&ended_);
    for (std::exception_ptr failure; !failure && !ended_.is_raised();) {
      attempt(failure, [&] {
        if (has_replicas) {
          admin.ask_if_there("/end_weight_update", Json::object(), deadline);
        } else {
          admin.ask_if_there("/plugin_weight_update", {{"handler", ""}}, deadline);
        }
      });
      const std::lock_guard lock(mutex_);
      is_answered_ |= !failure;
      if (failure) failure_ = failure;
      changed_.notify_all();
    }
  };
  for (int i = 0; i < kCalls; ++i) callers_.emplace_back(keep_calling);
}

bool SglangDrain::await_drained(Deadline deadline) {
  for (std::unique_lock lock(mutex_); !has_passed(deadline); check_interrupt()) {
    if (is_answered_) return true;
    if (failure_) std::rethrow_exception(failure_);
    changed_.wait_for(lock, std::chrono::milliseconds(50));
  }
  return false;
}

}  // namespace weightsync::trainer_side::stock
