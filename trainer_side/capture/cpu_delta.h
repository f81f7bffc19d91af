// What has changed in a rank's snapshot since an earlier capture.
#pragma once

#include <future>
#include <mutex>

#include "kernels/run.h"
#include "sync/base/memory.h"
#include "sync/transport/chunk.h"

namespace weightsync::trainer_side {

/// Of a version's tensors.
using SharedDigests = std::shared_future<std::vector<std::string>>;

struct Delta {
  /// Bytes of the snapshot whose changes are known.
  struct Span {
    int64_t at = 0;
    int64_t size = 0;
    Coded coded;
  };

  SharedDigests base;
  std::vector<Span> spans;  // in order
};

/// Captures runs on the host, and compares them with the same places of `base`. That may be the
/// snapshot itself. Thread-safe.
class DeltaEncoder {
 public:
  DeltaEncoder(const Memory& snapshot, const Memory& base, double densest)
      : snapshot_(snapshot), base_(base), densest_(densest) {}

  /// As cpu::capture.
  TensorStats capture(const Run& run, const LowRank* update);
  /// After the last run.
  std::vector<Delta::Span> finish();

 private:
  const Memory& snapshot_;
  const Memory& base_;
  double densest_;
  std::mutex mutex_;
  std::vector<Delta::Span> spans_;
};

}  // namespace weightsync::trainer_side
