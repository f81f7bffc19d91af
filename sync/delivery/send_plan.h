// Plans which bytes go to which worker of an engine. Pure functions.
#pragma once

#include <map>

#include "sync/delivery/held_version.h"

namespace weightsync {

/// Returns the chunks that a rank with these output ranges sends to the worker on `host`.
std::vector<Chunk> chunks_for(const PlannedEngine& engine, size_t worker,
                              const OutputRanges& outputs, Locality host = {});

/// Returns the total bytes that all ranks send to all of the engine's workers.
int64_t payload_of(const PlannedEngine& engine);

/// What a rank sends to an engine. It holds for every version with the same output ranges.
struct SendPlan {
  /// `hosts` lists the host of each worker.
  SendPlan(const PlannedEngine& engine, std::span<const Locality> hosts,
           std::shared_ptr<const OutputRanges> ranges);

  std::shared_ptr<const OutputRanges> outputs;
  std::vector<std::vector<Chunk>> chunks;  // for each worker
};

/// Finds the chunks for one worker, a bucket at a time.
class BucketSendPlan {
 public:
  BucketSendPlan(const PlannedEngine& engine, size_t worker, Locality host);
  /// The arguments are as in HeldVersion::Visit.
  std::vector<Chunk> chunks_for(size_t first, const OutputRanges& outputs) const;

 private:
  const PlannedEngine& engine_;
  size_t worker_;
  Locality host_;
  std::multimap<size_t, size_t> slots_;  // keyed by the version's tensor that fills them
};

}  // namespace weightsync
