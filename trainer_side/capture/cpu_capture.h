// The one pass over a rank's pieces on the host: merge LoRA, cast, check and digest.
#pragma once

#include <exception>

#include "trainer_side/capture/cpu_delta.h"
#include "trainer_side/capture/lora_batch.h"

namespace weightsync::trainer_side {

class CpuCapturer {
 public:
  /// At most about `window_bytes` of other ranks' LoRA factors are held at a time.
  explicit CpuCapturer(Group& group, int64_t window_bytes = 16 << 20,
                       int64_t exchange_bytes = 8 << 20)
      : group_(group), exchange_(group, exchange_bytes), window_bytes_(window_bytes) {}

  struct Result {
    std::vector<TensorStats> stats;  // of each of the order's tensors
    /// What went wrong on this rank alone. The caller tells the others.
    std::exception_ptr failure;
  };
  /// Collective. All ranks name the same tensors. The order's places count from `origin`.
  Result capture(const Model& model, const ShardAssignment& assignment, const CapturePlan& order,
                 const std::byte* origin, DeltaEncoder* encoder = nullptr);

  /// On all ranks.
  void release();

  ChunkedGather& exchange() { return exchange_; }

 private:
  /// These two are collective.
  void gather_factors(const LoraBatch& window);
  void clear_reduced(int64_t bytes);

  Group& group_;
  ChunkedGather exchange_;
  int64_t window_bytes_;
  std::shared_ptr<Mapping> factors_ = Mapping::anonymous(0);
  bool factors_are_common_ = false;
  std::shared_ptr<Mapping> reduced_ = Mapping::anonymous(0);
};

}  // namespace weightsync::trainer_side
