#pragma once

#include "kernels/step.h"
#include "sync/tensor/tensor_view.h"

namespace weightsync::trainer_side {

/// A device's kernels. They take effect in order, except that captures into the snapshot may run at
/// the same time as each other.
class Kernels {
 public:
  /// Each has room for `scratch_count` + kScratchSlack values of fp32.
  enum Scratch : uint8_t { kInput, kEven, kOdd, kOutput, kScratches };
  static constexpr int64_t kScratchSlack = 16;
  static constexpr int64_t kLargestScratch = 4 << 20;

  virtual ~Kernels() = default;
  /// Chooses the tally that the next two add to: of this tensor of the version.
  virtual void aim(size_t target) = 0;
  /// Of a run into scratch memory, only the peak counts.
  virtual void capture(const Run& run, const LowRank* update) = 0;
  /// Of packed elements, which lie in the tensor from `index` on.
  virtual void digest(const Run& run, int64_t index, Gaps gaps) = 0;
  /// Writes to scratch memory, and to no tally.
  virtual void prepare(const Run& run, const LowRank* update) = 0;
  /// Between packed memory and the view's elements from number `first` on.
  virtual void pack(const TensorView& from, int64_t first, int64_t count, std::byte* to) = 0;
  virtual void spread(std::byte* from, const TensorView& to) = 0;
  virtual void run(const Step& step) = 0;
  virtual std::byte* scratch(Scratch which) = 0;
  virtual int64_t scratch_count() const = 0;
};

}  // namespace weightsync::trainer_side
