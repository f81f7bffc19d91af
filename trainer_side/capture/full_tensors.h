// Gathers whole tensors, with their adapters merged, on every rank.
#pragma once

#include "trainer_side/capture/cpu_capture.h"
#include "trainer_side/capture/gpu_capture.h"
#include "trainer_side/model/global_model.h"

namespace weightsync::trainer_side {

/// Whether both are of layers of one module, such as q_proj and k_proj, which an engine may fuse.
bool are_siblings(const TensorInfo& a, const TensorInfo& b);

/// Produces the tensors a bucket at a time. Values are not checked, so NaN passes too.
class FullTensors {
 public:
  /// Collective. The model's memory must not move for as long as this object lives.
  FullTensors(Group& group, const ModelSource& source, const Encoding& encoding);
  /// For a call that has already exchanged its header. `trainer` is used only to gather on a GPU.
  FullTensors(Group& group, Group& trainer, const GlobalModel& global, SharedSchema schema);

  struct BucketLimits {
    int64_t bytes = 16 << 20;
    /// Whether the layers of one module stay together, as an engine may fuse them.
    bool keeps_siblings = false;
  };
  const Manifest& manifest() const { return schema_->manifest; }
  /// Returns the manifest index at which each bucket ends. Tensors that are made from the same
  /// source stay in one bucket, which may then exceed `bytes`.
  std::vector<size_t> buckets(const BucketLimits& limits) const;

  /// Collective. Fills `outs` with the tensors from number `first` on, which must make up whole
  /// buckets. Each out is contiguous memory on the model's device. On a GPU, the work is queued on
  /// `stream`, and the call waits for it.
  void fill(size_t first, std::span<std::byte* const> outs, gpu::Handle stream, Deadline deadline);

 private:
  CapturePlan plan_of(int rank, size_t first, std::span<const int64_t> places) const;
  void add_parts(const CapturePlan& plan, std::vector<std::span<std::byte>>& parts) const;

  Group& group_;
  GlobalModelCache own_;  // empty if the model was given
  const GlobalModel& global_;
  ShardAssignment assignment_;
  SharedSchema schema_;
  CpuCapturer capturer_;
  GpuCapturer gpu_capturer_;
  gpu::StatsBuffer stats_;
};

}  // namespace weightsync::trainer_side
