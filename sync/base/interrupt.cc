#include "sync/base/interrupt.h"

#include <utility>

namespace weightsync {
namespace {

constexpr double kSlice = 0.05;  // seconds
thread_local Interrupt* of_this_thread = nullptr;

}  // namespace

Interrupt* Interrupt::current() {
  return of_this_thread;
}

bool Interrupt::is_due() {
  Interrupt* ours = current();
  if (ours == nullptr) return false;
  if (!ours->is_raised() && ours->poll_ && ours->owner_ == std::this_thread::get_id() &&
      ours->poll_()) {
    ours->raise();
  }
  return ours->is_raised();
}

Interrupt::Scope::Scope(Interrupt* interrupt) : outer_(std::exchange(of_this_thread, interrupt)) {}

Interrupt::Scope::~Scope() {
  of_this_thread = outer_;
}

void check_interrupt() {
  if (Interrupt::is_due()) throw Error("interrupted");
}

Deadline next_check(Deadline deadline) {
  return Interrupt::current() == nullptr ? deadline : std::min(deadline, after(kSlice));
}

}  // namespace weightsync
