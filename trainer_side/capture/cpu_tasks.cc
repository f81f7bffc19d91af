#include "trainer_side/capture/cpu_tasks.h"

namespace weightsync::trainer_side {
namespace {

constexpr int64_t kTaskElements = 1 << 20;
constexpr int64_t kLargestTableEntry = kTaskElements / 4;

// Returns the scratch size in elements. It holds a row of FP8 blocks, which is then merged only
// once.
int64_t scratch_for(const LoraBatch& batch, const LoraBatch::Job& job) {
  int64_t count = kScratchElements;
  for (const VersionSchema::Use& use : batch.plan().schema->uses[job.index]) {
    const Blocks& blocks = batch.plan().schema->blocks[use.target];
    const int64_t band = blocks.height * blocks.columns;
    if (band <= Kernels::kLargestScratch) count = std::max(count, band);
  }
  return count;
}

}  // namespace

CpuTasks::CpuTasks(const LoraBatch& batch) {
  int64_t filled = 0;
  for (const LoraBatch::Job& job : batch.jobs()) {
    if (job.is_plain && job.shard.elements() <= kLargestTableEntry) {
      for (const CopyRegion& region : job.regions) runs.emplace_back(batch, job, region);
      filled += job.shard.elements();
      if (filled < kLargestTableEntry) continue;
      run_bounds.push_back(runs.size());
      filled = 0;
      continue;
    }
    const int64_t scratch = scratch_for(batch, job);
    for (const Pass pass : {Pass::kNorms, Pass::kPeaks, Pass::kCapture}) {
      for (const CopyRegion& region :
           regions_for(pass, batch, job, std::max(kTaskElements, scratch)))
        regions.at(static_cast<size_t>(pass)).push_back({&job, scratch, region});
    }
  }
  if (run_bounds.back() < runs.size()) run_bounds.push_back(runs.size());
}

}  // namespace weightsync::trainer_side
