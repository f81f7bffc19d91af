// Captures a rank's shards on the CPU. One fused pass merges LoRA, casts, checks and digests.
#pragma once

#include <exception>

#include "sync/base/watermark.h"
#include "trainer_side/capture/compiled_capture.h"
#include "trainer_side/capture/cpu_delta.h"

namespace weightsync::trainer_side {

class CpuCapturer {
 public:
  /// At most about `batch_bytes` of other ranks' LoRA factors are held at a time.
  explicit CpuCapturer(Group& group, int64_t batch_bytes = 16 << 20,
                       int64_t exchange_bytes = 8 << 20)
      : group_(group), exchange_(group, exchange_bytes), batch_bytes_(batch_bytes) {}

  struct Result {
    std::vector<TensorStats> stats;  // of each of the plan's output tensors
    /// This rank's local error. The caller must share it with the other ranks.
    std::exception_ptr failure;
  };
  CompiledCapture compile(const Model& model, const ShardAssignment& assignment,
                          const CapturePlan& plan) const;
  /// Collective. All ranks' plans must cover the same tensors. The plan's offsets count from
  /// `origin`. It raises `written` to each offset below which all is written.
  Result capture(const CompiledCapture& compiled, const std::byte* origin,
                 DeltaEncoder* encoder = nullptr, Watermark* written = nullptr);

  /// Frees the working memory. All ranks must call it.
  void release();

  ChunkedGather& exchange() { return exchange_; }

 private:
  /// Both methods are collective.
  void gather_factors(const LoraBatch& batch);
  void clear_reduced(int64_t bytes);

  Group& group_;
  ChunkedGather exchange_;
  int64_t batch_bytes_;
  std::shared_ptr<Mapping> factors_ = Mapping::anonymous(0);
  bool factors_are_common_ = false;
  std::shared_ptr<Mapping> reduced_ = Mapping::anonymous(0);
};

}  // namespace weightsync::trainer_side
