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
  size_t table = 0;  // the task that takes the next small tensor, unless it is full
  int64_t filled = kLargestTableEntry;
  for (const LoraBatch::Job& job : batch.jobs()) {
    if (job.is_plain && job.shard.elements() <= kLargestTableEntry) {
      if (filled >= kLargestTableEntry) {
        table = capture.size();
        filled = 0;
        capture.push_back({job.index, std::vector<DirectCast>()});
      }
      auto& casts = std::get<std::vector<DirectCast>>(capture[table].work);
      for (const CopyRegion& region : job.regions) casts.emplace_back(batch, job, region);
      filled += job.shard.elements();
      continue;
    }
    const int64_t scratch = scratch_for(batch, job);
    const auto regions = [&](Pass pass) {
      return regions_for(pass, batch, job, std::max(kTaskElements, scratch));
    };
    for (const CopyRegion& region : regions(Pass::kNorms)) norms.push_back({&job, scratch, region});
    for (const CopyRegion& region : regions(Pass::kPeaks)) peaks.push_back({&job, scratch, region});
    for (const CopyRegion& region : regions(Pass::kCapture))
      capture.push_back({job.index, RegionTask{&job, scratch, region}});
  }
}

}  // namespace weightsync::trainer_side
