// Tracks the delivery, the save and the storing of one version, and words their errors.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <vector>

#include "sync/base/deadline.h"
#include "sync/base/error.h"
#include "weightsync/report.h"

namespace weightsync::trainer_side {

/// The progress of one version on one rank. It has three independent parts: serving, saving and
/// storing. Each part starts as done, is pending from `begin` until `finish`, and is marked as
/// reported once `wait` has given its outcome. Every method is thread-safe.
class Update {
 public:
  enum Part : uint8_t { kServing, kSaved, kStored };
  enum Until : uint8_t { kUntilServing, kUntilSaved, kUntilStored, kUntilAll };

  using Failures = std::array<std::optional<Error>, 3>;  // by Part

  /// Returns the report, or nothing if the deadline passes. If an awaited part has failed, throws
  /// its error, which then counts as reported.
  std::optional<Report> wait(Until until, Deadline deadline);
  bool done() const;

  struct State {
    bool done = true;
    bool reported = false;
    std::optional<Error> failure;
  };
  State state(Part part) const;
  /// Waits for a part that has its own deadlines, and returns its failure without reporting it.
  std::optional<Error> outcome(Part part);

  /// The publisher calls the methods below. A part that is never begun counts as done.
  void begin(Part part);
  /// Makes `wait` refuse to wait until serving, as the version reaches engines only by a store.
  void set_only_stored() { is_only_stored_ = true; }
  void finish(Part part, std::optional<Error> failure);
  template <typename Change>
  void amend(const Change& change) {
    const std::lock_guard lock(mutex_);
    change(report_);
  }
  double elapsed() const { return seconds_since(start_); }

 private:
  const Clock::time_point start_ = Clock::now();
  std::atomic<bool> is_only_stored_ = false;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::array<State, 3> parts_;
  Report report_;
};

/// These restate `cause` with the training step that it concerns.
Error refused(int64_t step, const std::exception& cause);
Error cannot_publish(int64_t step, const std::exception& cause);
Error cannot_save(int64_t step, const std::exception& cause);
Error cannot_store(int64_t step, const std::exception& cause);

/// Combines both messages in one error. A repeated message appears once.
std::optional<Error> joined(const std::optional<Error>& first, const std::optional<Error>& second);

}  // namespace weightsync::trainer_side
