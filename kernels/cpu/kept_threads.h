// Threads that are kept from one version to the next.
//
// Each thread that starts tasks owns the threads that run them, and creates one only if all of its
// own are busy. An idle thread sleeps. It ends with its owner, or at `end_idle_threads`. A forked
// child starts with no kept threads.
#pragma once

#include <functional>
#include <future>

namespace weightsync {

/// The future of a task on a kept thread. Like the future of std::async, it waits for the task
/// before it is destroyed or replaced.
class Task : public std::future<void> {
 public:
  Task() = default;
  /// Runs `step` with the caller's CPU affinity. `step` is destroyed before the task is ready.
  explicit Task(std::function<void()> step);
  Task(Task&&) = default;
  Task& operator=(Task&& other) noexcept;
  ~Task();
};

/// Ends the calling thread's idle threads, and those that they own.
void end_idle_threads();

}  // namespace weightsync
