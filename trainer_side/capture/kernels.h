// The interface through which a capture calls the CPU's or the GPU's kernels.
#pragma once

#include "kernels/step.h"
#include "sync/tensor/tensor_view.h"

namespace weightsync::trainer_side {

/// A device's kernels. Calls take effect in order, except that captures into the snapshot may run
/// concurrently with each other.
class Kernels {
 public:
  /// The scratch buffers. Each holds `scratch_count` + kScratchSlack fp32 values.
  enum Scratch : uint8_t { kInput, kEven, kOdd, kOutput, kScratches };
  static constexpr int64_t kScratchSlack = 16;
  static constexpr int64_t kLargestScratch = 4 << 20;

  virtual ~Kernels() = default;
  /// Selects the version's tensor to whose stats `capture` and `digest` add.
  virtual void select_target(size_t target) = 0;
  /// Merges, casts and digests a run. A run into scratch memory adds only its peak to the stats.
  virtual void capture(const Run& run, const LowRank* update) = 0;
  /// Digests packed elements, which lie in the tensor from `index` on with these gaps.
  virtual void digest(const Run& run, int64_t index, Gaps gaps) = 0;
  /// Merges and casts into scratch memory, without adding to any stats.
  virtual void prepare(const Run& run, const LowRank* update) = 0;
  /// `pack` copies the view's elements from number `first` on to packed memory. `spread` copies
  /// packed memory to a whole view.
  virtual void pack(const TensorView& from, int64_t first, int64_t count, std::byte* to) = 0;
  virtual void spread(std::byte* from, const TensorView& to) = 0;
  virtual void run(const Step& step) = 0;
  virtual std::byte* scratch(Scratch which) = 0;
  virtual int64_t scratch_count() const = 0;
};

}  // namespace weightsync::trainer_side
