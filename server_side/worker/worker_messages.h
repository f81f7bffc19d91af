// The requests that the coordinator sends to the workers, and their answers.
#pragma once

#include "server_side/swap/swap_strategy.h"
#include "sync/base/base64.h"
#include "sync/protocol/messages.h"
#include "sync/store/slice_reader.h"

namespace weightsync {

/// Digest sums travel as one block.
inline void to_json(Json& json, const std::vector<DigestSum>& sums) {
  json = to_base64(std::as_bytes(std::span(sums)));
}

inline void from_json(const Json& json, std::vector<DigestSum>& sums) {
  const std::vector<std::byte> block = from_base64(json.get<std::string>(), sizeof(DigestSum));
  sums.resize(block.size() / sizeof(DigestSum));
  std::ranges::copy(block, std::as_writable_bytes(std::span(sums)).begin());
}

}  // namespace weightsync

namespace weightsync::server_side {

/// The digest sums of a worker's slots. A worker that has no base for a delta gives none.
using SlotSums = std::optional<std::vector<DigestSum>>;

/// A sender's `open` for one worker. Its `leaders` count that worker's slots, and its
/// `near_senders` has only that worker's entry.
struct WorkerOpen {
  OpenRequest request;
  std::string session;
  std::vector<size_t> kept_slots;
  std::optional<StoreReadRequest> from_store;  // replaces the request's transport
};

/// Asks a worker to accept a session's versions from its peer in another engine, for fan-out.
struct OpenPeerRequest {
  SessionId session;
  std::string key;  // that the peer's connections open with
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
  VersionOrder order;
};

struct PauseStep {
  UpdateStep step;
  int64_t pins = 0;        // the count at which all workers are to stop; see Gate
  double pin_timeout = 0;  // how many seconds to wait for open pins
};

struct WorkerProgress {
  bool has_progressed = false;
};

struct AbortStep {
  uint64_t attempt = 0;
  std::string reason;
  bool invalidates = false;  // another worker may have changed its weights
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ServedSums, sums, repacked)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WorkerOpen, request, session, kept_slots, from_store)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OpenPeerRequest, session, key)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(UpdateStep, attempt, update)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StageStep, attempt, request, order)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PauseStep, step, pins, pin_timeout)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WorkerProgress, has_progressed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AbortStep, attempt, reason, invalidates)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SwapResult, serves_snapshot, staged_on_host, holds_previous,
                                   wants_full, hook_failure)

}  // namespace weightsync::server_side
