// Which bytes go to which worker of an engine. Pure functions.
#pragma once

#include "sync/model/name_match.h"
#include "sync/transport/chunk.h"
#include "trainer_side/plan/capture_plan.h"

namespace weightsync::trainer_side {

/// What a rank with these pieces sends to the worker.
std::vector<Chunk> chunks_for(const PlannedEngine& engine, size_t worker,
                              const std::vector<std::vector<OutputRange>>& pieces);

/// What all ranks send to all workers.
int64_t payload_of(const PlannedEngine& engine);

/// The same for each of a version's buckets.
class BucketSendPlan {
 public:
  BucketSendPlan(const PlannedEngine& engine, size_t worker);
  std::vector<Chunk> chunks_for(const CapturePlan& order) const;

 private:
  const PlannedEngine& engine_;
  size_t worker_;
  std::multimap<size_t, size_t> slots_;  // by their source
};

}  // namespace weightsync::trainer_side
