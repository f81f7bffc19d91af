// Finds what has changed in a rank's snapshot since an earlier capture, on the CPU.
#pragma once

#include <future>
#include <mutex>

#include "kernels/run.h"
#include "sync/base/memory.h"
#include "sync/delivery/held_version.h"
#include "sync/transport/chunk.h"

namespace weightsync::trainer_side {

/// Captures runs on the host, and compares them with the same offsets of `base`, which may be the
/// snapshot itself. Several threads may call `capture` at once.
class DeltaEncoder {
 public:
  DeltaEncoder(const Memory& snapshot, const Memory& base, double densest)
      : snapshot_(snapshot), base_(base), densest_(densest) {}

  /// Does what cpu::capture does, and records the run's changes if they are smaller than the run.
  TensorStats capture(const Run& run, const LowRank* update);
  /// Returns the spans in order. Call it after the last run.
  std::vector<CodedChunk> finish();

 private:
  const Memory& snapshot_;
  const Memory& base_;
  double densest_;
  std::mutex mutex_;
  std::vector<CodedChunk> spans_;
};

}  // namespace weightsync::trainer_side
