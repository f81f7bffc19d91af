// Plans what one rank captures, and at which offsets. Pure functions.
#pragma once

#include "trainer_side/model/shard_assignment.h"
#include "trainer_side/plan/copy_region.h"
#include "trainer_side/plan/version_schema.h"

namespace weightsync::trainer_side {

/// The plan for the tensors between two boundaries of a schema. Its lists are indexed from `begin`.
struct CapturePlan {
  SharedSchema schema;
  VersionSchema::Boundary begin;
  VersionSchema::Boundary end;
  /// For each of the model's tensors, the regions that this rank copies.
  std::vector<std::vector<CopyRegion>> regions;
  /// For each of the version's tensors, the ranges that this rank sends. They are the ranges that
  /// it writes, except where one rank sends a whole tensor from a shared snapshot.
  OutputRanges outputs;
  /// Entry i is the lowest offset that the model's tensor i, or any later tensor, writes. One more
  /// entry gives the end of the memory.
  std::vector<int64_t> min_offsets;
  std::shared_ptr<std::set<ReplicaDestinations>> destinations;  // which the outputs point to

  size_t targets() const { return end.target - begin.target; }
  /// Returns the offset below which all is written, once the model's tensors before `source` are.
  int64_t written_before(size_t source) const { return min_offsets[source - begin.source]; }
};

/// Returns `spread` with the copies that let the nearest replica send each shard.
ShardAssignment with_copies(ShardAssignment spread, const VersionSchema& schema,
                            const Colocation& colocation);

/// Plans a capture into whole tensors. `places` has the byte offset of each of the version's
/// tensors.
CapturePlan plan_within(const Model& model, const SharedSchema& schema,
                        const ShardAssignment& assignment, int rank, VersionSchema::Boundary begin,
                        VersionSchema::Boundary end, std::span<const int64_t> places);

/// Groups consecutive items of these sizes into buckets of up to `limit` bytes. A larger item has a
/// bucket of its own. Returns the index at which each bucket ends.
std::vector<size_t> bucket_ends(const std::vector<int64_t>& sizes, int64_t limit);

/// The tensors between two boundaries, or one of several about equal parts of them.
struct Bucket {
  VersionSchema::Boundary begin;
  VersionSchema::Boundary end;
  int64_t part = 0;
  int64_t parts = 1;
};

/// Plans this rank's outputs in the bucket, packed from byte `start` on. They end at
/// `min_offsets.back()`.
CapturePlan plan_for_bucket(const Model& model, const SharedSchema& schema,
                            const ShardAssignment& assignment, int rank, const Bucket& bucket,
                            int64_t start);

/// Plans a snapshot of `min_offsets.back()` bytes. A shared snapshot holds whole tensors, and a
/// private snapshot holds only this rank's outputs.
CapturePlan plan_for_snapshot(const Model& model, const SharedSchema& schema,
                              const ShardAssignment& assignment, int rank, bool is_shared);

}  // namespace weightsync::trainer_side
