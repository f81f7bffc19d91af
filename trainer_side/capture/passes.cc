#include "trainer_side/capture/passes.h"

#include "trainer_side/collective/deferred_error.h"

namespace weightsync::trainer_side {
namespace {

void complete_norms(const Workspace& space, const PassRunner& runner, std::exception_ptr& failure) {
  attempt(failure, [&] { runner.run(Pass::kNorms); });
  const DoraNorms::Sharing sharing = DoraNorms(space.window, space.reduced).sharing();
  runner.exchange(sharing.parts);
  attempt(failure, [&] {
    runner.with_kernels([&](Kernels& kernels) {
      for (const NormWork& addition : sharing.additions) kernels.run(addition);
      for (const LoraBatch::Job& job : space.window.jobs())
        RegionWriter(space, job, kernels).set_gains();
    });
  });
}

void complete_peaks(const Workspace& space, const PassRunner& runner, std::exception_ptr& failure) {
  const LoraBatch& window = space.window;
  ChunkedGather::Parts parts(window.ranks());
  for (int rank = 0; rank < window.ranks(); ++rank)
    parts[rank] = {std::as_writable_bytes(std::span(space.peaks(rank), window.peaks()))};
  runner.exchange(parts);
  attempt(failure, [&] {
    runner.with_kernels([&](Kernels& kernels) {
      for (int rank = 0; rank < window.ranks(); ++rank) {
        if (rank == window.rank()) continue;
        kernels.run(Fp8Work{.kind = Fp8Work::kCombine,
                            .in = parts[rank].front().data(),
                            .count = window.peaks(),
                            .peaks = space.peaks(window.rank())});
      }
    });
  });
}

}  // namespace

void run_passes(const Workspace& space, const PassRunner& runner, std::exception_ptr& failure) {
  const bool quantises = space.window.peaks() > 0;
  if (space.window.norm_bytes() > 0) complete_norms(space, runner, failure);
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
