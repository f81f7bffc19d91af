// How the timeouts along a chain of calls derive from the caller's one deadline.
//
// A trainer calls a relay or a coordinator, which calls engines or workers in turn. Each callee
// gets a slightly earlier deadline than its caller, so the process that is closest to a fault times
// out first, and its error reaches the user. A process that only waits for the outcome of such a
// chain waits for `kGraceSeconds` longer.
//
// The calls of an update may take much longer than their timeout. The caller asks each engine at
// intervals whether it has made progress, and renews the deadlines along the chain if it has.
#pragma once

#include <optional>

#include "sync/base/deadline.h"

namespace weightsync {

/// How much longer a process waits for a peer than the peer itself waits for a third party. Ranks
/// wait so for each other when an engine times out, and paused workers for their coordinator.
constexpr double kGraceSeconds = 5;

/// The most time that a caller keeps back from a callee. It is also the timeout of a call that
/// only notifies an engine, such as `abort` or `leave`, which the engine may miss.
constexpr double kReplySeconds = 1;

/// How long a swap waits for an engine's requests by default. A rollout of 32,000 tokens at 30
/// tokens a second takes 18 minutes.
constexpr double kDefaultDrainSeconds = 1800;

/// Returns the drain timeout, which by default is never shorter than `timeout`.
inline double drain_timeout_for(std::optional<double> given, double timeout) {
  return given.value_or(std::max(kDefaultDrainSeconds, timeout));
}

/// An engine's own loading code shows no progress. Returns how long it may take beyond the timeout.
inline double seconds_to_load(int64_t bytes) {
  constexpr double kSlowestLoad = 100e6;  // bytes a second
  return static_cast<double>(bytes) / kSlowestLoad;
}

/// Returns the seconds between two renewals of a deadline.
inline double renewal_interval(double timeout) {
  return std::min(timeout / 10, 1.0);
}

/// Returns the timeout to pass to a callee, so that its error still arrives before `deadline`.
inline double callee_timeout(Deadline deadline) {
  const double left = seconds_until(deadline);
  return left - std::min(left / 10, kReplySeconds);
}

/// Returns the deadline for a process's own calls, which leaves it time to clean up after them.
inline Deadline before_cleanup(Deadline deadline) {
  return deadline.plus(callee_timeout(deadline) - seconds_until(deadline));
}

}  // namespace weightsync
