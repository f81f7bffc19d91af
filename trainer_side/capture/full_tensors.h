#pragma once

#include "trainer_side/capture/cpu_capture.h"
#include "trainer_side/capture/gpu_capture.h"
#include "trainer_side/model/call_header.h"

namespace weightsync::trainer_side {

/// Gives every rank whole, merged tensors, a few at a time. Values pass as they are, NaN too.
class FullTensors {
 public:
  /// Collective. The model's memory must stay put for as long as this lives.
  FullTensors(Group& group, const Describe& describe, const Encoding& encoding);
  /// Within a call that has its roll. `trainer` only gathers on a GPU.
  FullTensors(Group& group, Group& trainer, GlobalModel global, SharedSchema schema);

  struct Cutting {
    int64_t bytes = 16 << 20;
    /// Whether the layers of one module stay together, as an engine may fuse them.
    bool keeps_siblings = false;
  };
  const Manifest& manifest() const { return schema_->manifest; }
  /// Where in the manifest each ends. Tensors that are made together may take more than `bytes`.
  std::vector<size_t> buckets(const Cutting& cutting) const;

  /// Collective. Fills contiguous memory with whole buckets, from tensor number `first` on. The
  /// memory is on the model's device. On a GPU, the work goes on `stream`, and is waited for.
  void fill(size_t first, std::span<std::byte* const> outs, gpu::Handle stream, Deadline deadline);

 private:
  CapturePlan order_of(int rank, size_t first, std::span<const int64_t> places) const;
  void add_parts(const CapturePlan& order, std::vector<std::span<std::byte>>& parts) const;

  Group& group_;
  GlobalModel global_;
  ShardAssignment assignment_;
  SharedSchema schema_;
  CpuCapturer capturer_;
  GpuCapturer gpu_capturer_;
  gpu::StatsBuffer stats_;
};

}  // namespace weightsync::trainer_side
