// Deadlines on the monotonic clock, and their conversion to and from seconds.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>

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

/// The time at which a long piece of work last made progress. Thread-safe.
class LastProgress {
 public:
  /// An earlier time than the last one changes nothing.
  void note(Clock::time_point time = Clock::now()) {
    for (Clock::time_point known = last_; known < time;) {
      if (last_.compare_exchange_weak(known, time)) return;
    }
  }
  Clock::time_point last() const { return last_; }

 private:
  std::atomic<Clock::time_point> last_ = Clock::now();
};

/// The time at which a wait gives up. A *renewable* deadline starts again whenever some work makes
/// progress, so a wait must read `time` again before it gives up.
class Deadline {
 public:
  Deadline() = default;
  Deadline(Clock::time_point time) : time_(time) {}  // NOLINT(*-explicit-*)
  static Deadline min() { return Clock::time_point::min(); }
  static Deadline max() { return Clock::time_point::max(); }

  Clock::time_point time() const {
    const bool is_renewed = progress_ && progress_->last() > since_;
    return std::min(limit_, is_renewed ? time_ + (progress_->last() - since_) : time_);
  }

  /// Returns a deadline that allows as long after each later progress as this one allows from now.
  Deadline renewed_by(std::shared_ptr<const LastProgress> progress) const {
    Deadline renewable = time();
    renewable.since_ = Clock::now();
    renewable.progress_ = std::move(progress);
    return renewable;
  }
  /// Returns a deadline that is renewed with this one, but never beyond `limit`.
  Deadline capped_at(const Deadline& limit) const {
    Deadline capped = *this;
    capped.limit_ = std::min(limit_, limit.time());
    return capped;
  }
  /// Returns a deadline that is renewed with this one, and is `seconds` later, or earlier if they
  /// are negative. A cap does not move.
  Deadline plus(double seconds) const {
    Deadline moved = *this;
    moved.time_ += Clock::duration_of(seconds) - Clock::duration_of(-seconds);
    return moved;
  }

  friend bool operator==(const Deadline& a, const Deadline& b) { return a.time() == b.time(); }
  friend auto operator<=>(const Deadline& a, const Deadline& b) { return a.time() <=> b.time(); }

 private:
  Clock::time_point time_;
  Clock::time_point limit_ = Clock::time_point::max();
  Clock::time_point since_;
  std::shared_ptr<const LastProgress> progress_;
};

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
  return std::max(0.0, -seconds_since(deadline.time()));
}

/// Returns the time so many seconds after the deadline, or after now if the deadline has passed.
inline Deadline extended(Deadline deadline, double seconds) {
  return deadline.plus(std::max(0.0, seconds_since(deadline.time())) + seconds);
}

}  // namespace weightsync
