// Deadlines on the monotonic clock, and their conversion to and from seconds.
#pragma once

#include <algorithm>
#include <chrono>

#include "sync/base/error.h"

namespace weightsync {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

inline Deadline after(double seconds) {
  constexpr double kYear = 365 * 86400.0;  // keeps "infinity" within the clock's range
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(
                            seconds > 0 ? std::min(seconds, kYear) : 0));
}

/// Checks an option that is a length of time.
inline void require_seconds(std::string_view name, double seconds) {
  if (!(seconds > 0 && seconds <= 1e7))
    throw Error(cat(name, " must be a number of seconds above 0 and up to 1e7, not ", seconds));
}

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

inline double seconds_until(Deadline deadline) {
  return std::max(0.0, -seconds_since(deadline));
}

/// Returns the time so many seconds after the deadline, or after now if the deadline has passed.
inline Deadline extended(Deadline deadline, double seconds) {
  return after(seconds_until(deadline) + seconds);
}

}  // namespace weightsync
