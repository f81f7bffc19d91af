#include "trainer_side/capture/passes.h"

#include "sync/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

// Sums this rank's squares, adds the other ranks' partial sums, and computes DoRA's gains.
void complete_norms(const Workspace& space, const PassRunner& runner, std::exception_ptr& failure) {
  attempt(failure, [&] { runner.run(Pass::kNorms); });
  const DoraNorms::Sharing sharing = DoraNorms(space.batch, space.reduced).sharing();
  runner.exchange(sharing.parts);
  attempt(failure, [&] {
    runner.with_kernels([&](Kernels& kernels) {
      for (const NormWork& addition : sharing.additions) kernels.run(addition);
      for (const LoraBatch::Job& job : space.batch.jobs())
        RegionWriter(space, job, kernels).set_gains();
    });
  });
}

}  // namespace

// Steps:
// 1. With DoRA, compute the norms over all ranks.
// 2. With FP8, measure the blocks that are split between regions, and reduce their peaks.
// 3. Capture. This pass also measures the remaining FP8 blocks.
// 4. With FP8, reduce the peaks again, and write the scales.
// After a local error, the rank skips its kernels but still joins every exchange.
void run_passes(const Workspace& space, const PassRunner& runner, std::exception_ptr& failure) {
  // A peak has no sign bit, so peaks compare as integers.
  const std::span peaks(reinterpret_cast<int32_t*>(space.peaks()), space.batch.peaks());
  const bool quantises = !peaks.empty();
  if (space.batch.norm_bytes() > 0) complete_norms(space, runner, failure);
  if (quantises) {
    attempt(failure, [&] { runner.run(Pass::kPeaks); });
    runner.max(peaks);
  }
  attempt(failure, [&] { runner.run(Pass::kCapture); });
  if (!quantises) return;
  runner.max(peaks);
  attempt(failure,
          [&] { runner.with_kernels([&](Kernels& kernels) { capture_scales(space, kernels); }); });
}

}  // namespace weightsync::trainer_side
