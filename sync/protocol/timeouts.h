// How the timeouts along a chain of calls derive from the caller's one deadline.
//
// A trainer calls a relay or a coordinator, which calls engines or workers in turn. Each callee
// gets a slightly earlier deadline than its caller, so the process that is closest to a fault times
// out first, and its error reaches the user. A process that only waits for the outcome of such a
// chain waits for `kGraceSeconds` longer.
#pragma once

#include "sync/base/deadline.h"

namespace weightsync {

/// How much longer a process waits for a peer than the peer itself waits for a third party. Ranks
/// wait so for each other when an engine times out, and paused workers for their coordinator.
constexpr double kGraceSeconds = 5;

/// The most time that a caller keeps back from a callee. It is also the timeout of a call that
/// only notifies an engine, such as `abort` or `leave`, which the engine may miss.
constexpr double kReplySeconds = 1;

/// Returns the timeout to pass to a callee, so that its error still arrives before `deadline`.
inline double callee_timeout(Deadline deadline) {
  const double left = seconds_until(deadline);
  return left - std::min(left / 10, kReplySeconds);
}

/// Returns the deadline for a process's own calls, which leaves it time to clean up after them.
inline Deadline before_cleanup(Deadline deadline) {
  return after(callee_timeout(deadline));
}

/// Returns the deadline for a relay's `stage` on its engines. Its trainer may have one deadline for
/// both stage and commit, so an engine that hangs must leave the others a share of it to commit in.
inline Deadline before_commit(Deadline deadline) {
  return after(0.8 * seconds_until(deadline));
}

}  // namespace weightsync
