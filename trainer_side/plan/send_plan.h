// Plans which bytes go to which worker of an engine. Pure functions.
#pragma once

#include "sync/model/name_match.h"
#include "sync/transport/chunk.h"
#include "trainer_side/plan/capture_plan.h"

namespace weightsync::trainer_side {

/// Returns the chunks that a rank with these output ranges sends to the worker.
std::vector<Chunk> chunks_for(const PlannedEngine& engine, size_t worker,
                              const std::vector<std::vector<OutputRange>>& outputs);

/// Returns the total bytes that all ranks send to all of the engine's workers.
int64_t payload_of(const PlannedEngine& engine);

/// Finds the chunks for one worker, a bucket at a time.
class BucketSendPlan {
 public:
  BucketSendPlan(const PlannedEngine& engine, size_t worker);
  std::vector<Chunk> chunks_for(const CapturePlan& plan) const;

 private:
  const PlannedEngine& engine_;
  size_t worker_;
  std::multimap<size_t, size_t> slots_;  // keyed by the version's tensor that fills them
};

}  // namespace weightsync::trainer_side
