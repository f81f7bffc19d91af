// Finds what has changed in a rank's snapshot since an earlier capture, on the CPU.
#pragma once

#include <future>
#include <mutex>

#include "kernels/run.h"
#include "sync/base/memory.h"
#include "sync/transport/chunk.h"

namespace weightsync::trainer_side {

/// The digests of a version's tensors, which may still be being computed.
using SharedDigests = std::shared_future<std::vector<std::string>>;

struct Delta {
  /// A byte range of the snapshot, and its encoded changes.
  struct Span {
    int64_t at = 0;
    int64_t size = 0;
    Coded coded;
  };

  /// The digests of the version that the changes are relative to.
  SharedDigests base;
  std::vector<Span> spans;  // sorted by offset
};

/// Captures runs on the host, and compares them with the same offsets of `base`, which may be the
/// snapshot itself. Several threads may call `capture` at once.
class DeltaEncoder {
 public:
  DeltaEncoder(const Memory& snapshot, const Memory& base, double densest)
      : snapshot_(snapshot), base_(base), densest_(densest) {}

  /// Does what cpu::capture does, and records the run's changes if they are smaller than the run.
  TensorStats capture(const Run& run, const LowRank* update);
  /// Returns the spans in order. Call it after the last run.
  std::vector<Delta::Span> finish();

 private:
  const Memory& snapshot_;
  const Memory& base_;
  double densest_;
  std::mutex mutex_;
  std::vector<Delta::Span> spans_;
};

}  // namespace weightsync::trainer_side
