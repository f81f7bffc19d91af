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

// Gathers every rank's FP8 block peaks, and keeps the maximum for each block.
void complete_peaks(const Workspace& space, const PassRunner& runner, std::exception_ptr& failure) {
  const LoraBatch& batch = space.batch;
  ChunkedGather::Parts parts(batch.ranks());
  for (int rank = 0; rank < batch.ranks(); ++rank)
    parts[rank] = {std::as_writable_bytes(std::span(space.peaks(rank), batch.peaks()))};
  runner.exchange(parts);
  attempt(failure, [&] {
    runner.with_kernels([&](Kernels& kernels) {
      for (int rank = 0; rank < batch.ranks(); ++rank) {
        if (rank == batch.rank()) continue;
        kernels.run(Fp8Work{.kind = Fp8Work::kCombine,
                            .in = parts[rank].front().data(),
                            .count = batch.peaks(),
                            .peaks = space.peaks(batch.rank())});
      }
    });
  });
}

}  // namespace

// Steps:
// 1. With DoRA, compute the norms over all ranks.
// 2. With FP8, measure the blocks that are split between regions, and exchange their peaks.
// 3. Capture. This pass also measures the remaining FP8 blocks.
// 4. With FP8, exchange the peaks again, and write the scales.
// After a local error, the rank skips its kernels but still joins every exchange.
void run_passes(const Workspace& space, const PassRunner& runner, std::exception_ptr& failure) {
  const bool quantises = space.batch.peaks() > 0;
  if (space.batch.norm_bytes() > 0) complete_norms(space, runner, failure);
  if (quantises) {
    attempt(failure, [&] { runner.run(Pass::kPeaks); });
    complete_peaks(space, runner, failure);
  }
  attempt(failure, [&] { runner.run(Pass::kCapture); });
  if (!quantises) return;
  complete_peaks(space, runner, failure);
  attempt(failure,
          [&] { runner.with_kernels([&](Kernels& kernels) { capture_scales(space, kernels); }); });
}

}  // namespace weightsync::trainer_side
