// The one order of versions, across trainers, pushes, relays and rollbacks.
//
// A later trainer's versions follow all of an earlier trainer's. One trainer's versions follow each
// other by their sequence numbers. A push or a rollback follows whatever it has replaced, and
// precedes the trainer's next version.
//
// No two clocks are ever compared. Each process keeps a trainer's start on its own monotonic clock,
// and a caller translates it with a reading of that clock which the engine has handed out.
#pragma once

#include <string>

#include "sync/base/deadline.h"
#include "sync/base/json.h"

namespace weightsync {

/// This process's monotonic clock, in seconds.
inline double clock_reading(Clock::time_point when = Clock::now()) {
  return std::chrono::duration<double>(when.time_since_epoch()).count();
}

/// Earlier than the start of any trainer, on any clock.
constexpr double kNeverStarted = -1e15;

struct VersionOrder {
  std::string trainer;  // its incarnation; empty before the first trainer's version
  double started = kNeverStarted;
  uint64_t sequence = 0;
  uint64_t overrides = 0;  // pushes and rollbacks since that version

  bool precedes(const VersionOrder& other) const;
  /// The place of a push or a rollback that replaces this version.
  VersionOrder overridden() const { return {trainer, started, sequence, overrides + 1}; }
  /// The same place, on a clock that is `offset` seconds ahead.
  VersionOrder translated(double offset) const;
};

/// Of two equal places, it gives `first`.
inline VersionOrder later_of(const VersionOrder& first, const VersionOrder& second) {
  return first.precedes(second) ? second : first;
}

void to_json(Json& json, const VersionOrder& order);
void from_json(const Json& json, VersionOrder& order);

}  // namespace weightsync
