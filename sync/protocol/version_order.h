// A total order of versions, across trainers, pushes, relays and rollbacks.
//
// All versions of a later trainer follow all versions of an earlier trainer. One trainer's versions
// are ordered by their sequence numbers. A push or a rollback follows the version that it replaced,
// and precedes the trainer's next version.
//
// The clocks of two processes are never compared. Each process keeps a trainer's start time on its
// own monotonic clock. A caller translates that time for an engine by using a clock reading that
// the engine has returned.
#pragma once

#include <string>

#include "sync/base/deadline.h"
#include "sync/base/json.h"

namespace weightsync {

/// Returns a reading of this process's monotonic clock, in seconds.
inline double clock_reading(Clock::time_point when = Clock::now()) {
  return std::chrono::duration<double>(when.time_since_epoch()).count();
}

/// A time before the start of any trainer, on any clock.
constexpr double kNeverStarted = -1e15;

/// A version's position in the order.
struct VersionOrder {
  std::string trainer;  // the trainer's incarnation; empty before any trainer's version
  double started = kNeverStarted;
  uint64_t sequence = 0;
  uint64_t overrides = 0;  // pushes and rollbacks since the trainer's version

  bool precedes(const VersionOrder& other) const;
  /// Returns the position of a push or a rollback that replaces this version.
  VersionOrder overridden() const { return {trainer, started, sequence, overrides + 1}; }
  /// Returns this position for a clock that is `offset` seconds ahead.
  VersionOrder translated(double offset) const;
};

/// Returns `first` if the two positions are equal.
inline VersionOrder later_of(const VersionOrder& first, const VersionOrder& second) {
  return first.precedes(second) ? second : first;
}

/// How a trainer's version compares with what an engine has had.
enum class VersionComparison : uint8_t {
  kNew,
  kCurrent,  // the last version that the engine has taken from any trainer
  kOutdated  // the engine has had a later version of that trainer, or has fenced the trainer
};

/// `status` is the engine's or the relay's. The current version is new to a relay that has
/// restarted, because the relay needs it for engines that catch up.
VersionComparison compare_with_engine(const Json& status, const std::string& trainer,
                                      uint64_t sequence);
/// Returns whether the engine with that status has seen a newer trainer replace that one.
bool has_fenced(const Json& status, const std::string& trainer);

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(VersionOrder, trainer, started, sequence, overrides)

}  // namespace weightsync
