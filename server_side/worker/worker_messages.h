// The requests that the coordinator sends to the workers, and their answers.
#pragma once

#include "server_side/swap/swap_strategy.h"
#include "sync/protocol/messages.h"

namespace weightsync {

inline void to_json(Json& json, const DigestSum& sum) {
  json = sum.lanes;
}
inline void from_json(const Json& json, DigestSum& sum) {
  json.get_to(sum.lanes);
}

}  // namespace weightsync

namespace weightsync::server_side {

/// The request or the answer of a call that has none.
using Nothing = std::nullptr_t;

/// The digest sums of a worker's slots. A worker that has no base for a delta gives none.
using SlotSums = std::optional<std::vector<DigestSum>>;

/// A sender's `open` for one worker. Its `leaders` count that worker's slots.
struct WorkerOpen {
  OpenRequest request;
  std::string session;
  std::vector<size_t> kept_slots;
};

/// One step of an update. A rollback's `update` has no session.
struct UpdateStep {
  uint64_t attempt = 0;
  UpdateRequest update;
};

/// A sender's `stage` for one worker. Its `digests` are of that worker's slots, and empty for
/// slices, of which only the sum over all workers can be checked.
struct StageStep {
  uint64_t attempt = 0;
  StageRequest request;
  Json notes;  // for a loader
};

struct PauseStep {
  UpdateStep step;
  int64_t pins = 0;        // the count at which all workers are to stop; see Gate
  double pin_timeout = 0;  // how many seconds to wait for open pins
};

struct AbortStep {
  uint64_t attempt = 0;
  std::string reason;
  bool invalidates = false;  // another worker may have changed its weights
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WorkerOpen, request, session, kept_slots)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(UpdateStep, attempt, update)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StageStep, attempt, request, notes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PauseStep, step, pins, pin_timeout)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AbortStep, attempt, reason, invalidates)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SwapResult, serves_snapshot, staged_on_host, holds_previous,
                                   wants_full, hook_failure)

}  // namespace weightsync::server_side
