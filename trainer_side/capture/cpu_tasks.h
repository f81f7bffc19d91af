// Divides the passes of a LoraBatch into tasks for the CPU's threads. Pure functions.
#pragma once

#include <variant>

#include "trainer_side/capture/direct_cast.h"
#include "trainer_side/capture/region_writer.h"

namespace weightsync::trainer_side {

constexpr int64_t kScratchElements = 64 << 10;  // small enough to stay in cache

struct RegionTask {
  const LoraBatch::Job* job = nullptr;
  int64_t scratch = 0;  // elements
  CopyRegion region;
};

/// A task of the capture pass. It writes one region, or casts many small tensors.
struct CaptureTask {
  size_t first_tensor = 0;  // the model's index of the first tensor that it reads
  std::variant<RegionTask, std::vector<DirectCast>> work;
};

/// The tasks of one batch, which must outlive them.
struct CpuTasks {
  explicit CpuTasks(const LoraBatch& batch);

  std::vector<RegionTask> norms;
  std::vector<RegionTask> peaks;
  std::vector<CaptureTask> capture;  // sorted by `first_tensor`
};

}  // namespace weightsync::trainer_side
