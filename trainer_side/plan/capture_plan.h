// What one rank is to capture, and where. Pure functions.
#pragma once

#include "trainer_side/model/shard_assignment.h"
#include "trainer_side/plan/copy_region.h"
#include "trainer_side/plan/version_schema.h"

namespace weightsync::trainer_side {

/// For the tensors between two breaks of a form. Its lists begin at the first of them.
struct CapturePlan {
  SharedSchema schema;
  VersionSchema::Boundary begin;
  VersionSchema::Boundary end;
  /// For each of the model's tensors.
  std::vector<std::vector<CopyRegion>> patches;
  /// For each of the version's: what this rank makes of it, or hands on.
  std::vector<std::vector<OutputRange>> pieces;
  /// For each of the model's, and then the end: nothing from there on is written below it.
  std::vector<int64_t> floors;

  size_t targets() const { return end.target - begin.target; }
};

/// The version's tensors lie whole, each from its place in `places` on.
CapturePlan plan_within(const Model& model, const SharedSchema& schema,
                        const ShardAssignment& assignment, int rank, VersionSchema::Boundary begin,
                        VersionSchema::Boundary end, std::span<const int64_t> places);

/// One of `count` parts of about one size.
struct Fraction {
  int64_t index = 0;
  int64_t count = 1;
};

/// That fraction of this rank's pieces, packed from `floor` on. They end at the last floor.
CapturePlan plan_for_bucket(const Model& model, const SharedSchema& schema,
                            const ShardAssignment& assignment, int rank,
                            VersionSchema::Boundary begin, VersionSchema::Boundary end,
                            Fraction fraction, int64_t floor);

/// For a snapshot, whose size is the last floor. A shared one has the tensors whole, and another
/// only this rank's pieces.
CapturePlan plan_for_snapshot(const Model& model, const SharedSchema& schema,
                              const ShardAssignment& assignment, int rank, bool is_shared);

}  // namespace weightsync::trainer_side
