// Ends a thread's waits before their deadlines. A thread takes an Interrupt for a scope, and its
// waits on sockets, HTTP calls and other threads then throw soon after that has been raised.
#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <thread>

#include "sync/base/deadline.h"

namespace weightsync {

/// Thread-safe. Once raised, it stays so.
class Interrupt {
 public:
  /// `poll` says whether to raise it. It runs on this thread alone, within long waits.
  explicit Interrupt(std::function<bool()> poll = nullptr) : poll_(std::move(poll)) {}

  void raise() { is_raised_ = true; }
  bool is_raised() const { return is_raised_; }

  /// Null if the thread has none.
  static Interrupt* current();
  /// Whether the thread's has been raised, which it polls for.
  static bool is_due();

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

/// Throws if the thread's interrupt is due.
void check_interrupt();
/// Until when a wait may block before it checks.
Deadline next_check(Deadline deadline = after(1e9));

/// For work that has a deadline of its own, and goes on if this throws.
template <typename Future>
void await(const Future& future) {
  while (future.wait_until(next_check()) == std::future_status::timeout) check_interrupt();
}

/// For work that has this thread's interrupt, and so ends with it.
template <typename Future>
void join(const Future& future) {
  while (future.wait_until(next_check()) == std::future_status::timeout) Interrupt::is_due();
}

/// Runs `step` on a new thread that has this one's interrupt. `join` it within the scope of that.
template <typename Step>
auto spawn(Step step) {
  return std::async(std::launch::async, [step = std::move(step), ours = Interrupt::current()] {
    const Interrupt::Scope scope(ours);
    return step();
  });
}

}  // namespace weightsync
