#include "trainer_side/gathered/stock/sglang_hold.h"

#include <condition_variable>
#include <thread>

#include "sync/base/interrupt.h"
#include "sync/collective/deferred_error.h"

namespace weightsync::trainer_side::stock {

struct SglangHold::State {
  static constexpr int kCalls = 8;

  Interrupt ended;
  std::mutex mutex;  // guards the members below
  std::condition_variable changed;
  bool is_answered = false;
  std::exception_ptr failure;
  std::vector<std::jthread> callers;  // last, so that they are joined first
};

// Outside an update, SGLang refuses both routes once it has drained. With replicas, it refuses the
// second at once.
SglangHold::SglangHold(const EngineApi& admin, bool has_replicas, Deadline deadline)
    : state_(std::make_unique<State>()) {
  const auto keep_calling = [&state = *state_, admin, has_replicas, deadline] {
    const Interrupt::Scope scope(&state.ended);
    for (std::exception_ptr failure; !failure && !state.ended.is_raised();) {
      attempt(failure, [&] {
        if (has_replicas) {
          admin.ask_if_there("/end_weight_update", Json::object(), deadline);
        } else {
          admin.ask_if_there("/plugin_weight_update", {{"handler", ""}}, deadline);
        }
      });
      const std::lock_guard lock(state.mutex);
      state.is_answered |= !failure;
      if (failure) state.failure = failure;
      state.changed.notify_all();
    }
  };
  for (int i = 0; i < State::kCalls; ++i) state_->callers.emplace_back(keep_calling);
}

SglangHold::~SglangHold() {
  state_->ended.raise();
}

bool SglangHold::await_drained(Deadline deadline) const {
  for (std::unique_lock lock(state_->mutex); !has_passed(deadline); check_interrupt()) {
    if (state_->is_answered) return true;
    if (state_->failure) std::rethrow_exception(state_->failure);
    state_->changed.wait_for(lock, std::chrono::milliseconds(50));
  }
  return false;
}

}  // namespace weightsync::trainer_side::stock
