// Deadlines on the monotonic clock, and their conversion to and from seconds.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>

#include "sync/base/error.h"

namespace weightsync {

/// The monotonic clock behind every deadline, timeout and lease in this process.
class Clock : public std::chrono::steady_clock {
 public:
  using time_point = std::chrono::time_point<Clock, duration>;  // NOLINT(*-identifier-naming)

  static time_point now() {
    return time_point(steady_clock::now().time_since_epoch() + lead.load());
  }
  /// For tests: lets `seconds` pass at once. A wait that has already begun notices this when it
  /// next wakes up.
  static void advance(double seconds) { lead = lead.load() + duration_of(seconds); }

  static duration duration_of(double seconds) {
    constexpr double kYear = 365 * 86400.0;  // keeps "infinity" within the clock's range
    return std::chrono::duration_cast<duration>(
        std::chrono::duration<double>(seconds > 0 ? std::min(seconds, kYear) : 0));
  }

 private:
  // How far this clock is ahead of the steady clock. It starts well above 0, so that the standard
  // library cannot overflow when it converts the latest possible deadline to the steady clock.
  inline static std::atomic<duration> lead{std::chrono::hours(24)};  // NOLINT(bugprone-throwing-*)
};

using Deadline = Clock::time_point;

inline Deadline after(double seconds) {
  return Clock::now() + Clock::duration_of(seconds);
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
