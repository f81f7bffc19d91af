// Cancels a thread's waits before their deadlines. A thread installs an Interrupt for a scope. Soon
// after the Interrupt is raised, the thread's waits for sockets, HTTP calls and other threads
// throw.
#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <thread>

#include "kernels/cpu/kept_threads.h"
#include "sync/base/deadline.h"

namespace weightsync {

/// A cancellation flag. Once raised, it stays raised. Thread-safe.
class Interrupt {
 public:
  /// `poll` returns whether to raise the flag. It is called during long waits, and only on the
  /// thread that constructed this object.
  explicit Interrupt(std::function<bool()> poll = nullptr) : poll_(std::move(poll)) {}

  void raise() { is_raised_ = true; }
  bool is_raised() const { return is_raised_; }

  /// Returns the calling thread's Interrupt, or null if it has none.
  static Interrupt* current();
  /// Polls the calling thread's Interrupt, and returns whether it has been raised.
  static bool is_due();

  /// Makes `interrupt` the calling thread's Interrupt for the lifetime of this object.
  class Scope {
   public:
    explicit Scope(Interrupt* interrupt);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Interrupt* outer_;
  };

 private:
  const std::function<bool()> poll_;
  const std::thread::id owner_ = std::this_thread::get_id();
  std::atomic<bool> is_raised_ = false;
};

/// Throws if the calling thread's Interrupt has been raised.
void check_interrupt();
/// Returns the time until which a wait may block before it must call `check_interrupt`.
Clock::time_point next_check(Deadline deadline = after(1e9));

/// Waits for `future`, and throws if interrupted. The work then goes on, so it must have a deadline
/// of its own.
template <typename Future>
void await(const Future& future) {
  while (future.wait_until(next_check()) == std::future_status::timeout) check_interrupt();
}

/// Waits for `future`, even if interrupted, and returns whether it was ready by the deadline. The
/// work must share this thread's Interrupt, so that raising the Interrupt ends it.
template <typename Future>
bool join(const Future& future, Deadline deadline = after(1e9)) {
  while (future.wait_until(next_check(deadline)) == std::future_status::timeout) {
    if (Clock::now() >= deadline) return false;
    Interrupt::is_due();
  }
  return true;
}

/// Runs `step` on a kept thread that shares the caller's Interrupt. Call `join` on the result
/// before the Interrupt's scope ends.
inline Task spawn(std::function<void()> step) {
  return Task([step = std::move(step), interrupt = Interrupt::current()] {
    const Interrupt::Scope scope(interrupt);
    step();
  });
}

}  // namespace weightsync
