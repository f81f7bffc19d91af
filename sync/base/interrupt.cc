#include "sync/base/interrupt.h"

#include <utility>

namespace weightsync {
namespace {

constexpr double kInterruptCheckInterval = 0.05;  // seconds
thread_local Interrupt* thread_interrupt = nullptr;

}  // namespace

Interrupt* Interrupt::current() {
  return thread_interrupt;
}

bool Interrupt::is_due() {
  Interrupt* interrupt = current();
  if (interrupt == nullptr) return false;
  if (!interrupt->is_raised() && interrupt->poll_ &&
      interrupt->owner_ == std::this_thread::get_id() && interrupt->poll_()) {
    interrupt->raise();
  }
  return interrupt->is_raised();
}

Interrupt::Scope::Scope(Interrupt* interrupt)
    : outer_(std::exchange(thread_interrupt, interrupt)) {}

Interrupt::Scope::~Scope() {
  thread_interrupt = outer_;
}

void check_interrupt() {
  if (Interrupt::is_due()) throw Error("interrupted");
}

Clock::time_point next_check(Deadline deadline) {
  if (Interrupt::current() == nullptr) return deadline.time();
  return std::min(deadline, after(kInterruptCheckInterval)).time();
}

}  // namespace weightsync
