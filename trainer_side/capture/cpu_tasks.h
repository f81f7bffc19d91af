// Divides the passes of a LoraBatch into tasks for the CPU's threads. Pure functions.
#pragma once

#include "trainer_side/capture/direct_cast.h"
#include "trainer_side/capture/region_writer.h"

namespace weightsync::trainer_side {

constexpr int64_t kScratchElements = 64 << 10;  // small enough to stay in cache

struct RegionTask {
  const LoraBatch::Job* job = nullptr;
  int64_t scratch = 0;  // elements
  CopyRegion region;
};

/// The tasks of one batch, which must outlive them.
struct CpuTasks {
  explicit CpuTasks(const LoraBatch& batch);

  std::array<std::vector<RegionTask>, 3> regions;  // for each Pass
  /// The capture pass casts small tensors from this table, many in one task. Task i has the runs
  /// from `run_bounds[i]` up to `run_bounds[i + 1]`.
  std::vector<DirectCast> runs;
  std::vector<size_t> run_bounds{0};
};

}  // namespace weightsync::trainer_side
