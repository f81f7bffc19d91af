// Captures a model that is on a GPU. The work is queued on the trainer's own stream, so it runs
// after the last write to the weights and before the next, and the host does not wait for it.
#pragma once

#include <exception>

#include "sync/gpu/tensor_stats.h"
#include "trainer_side/capture/cpu_capture.h"
#include "trainer_side/capture/gpu_delta.h"
#include "trainer_side/capture/region_writer.h"

namespace weightsync::trainer_side {

class GpuCapturer {
 public:
  /// LoRA factors are gathered over `trainer`, and errors are shared over `group`. An event is
  /// recorded after about every `bucket_bytes` of output.
  GpuCapturer(Group& group, Group& trainer, int64_t batch_bytes = 16 << 20,
              int64_t bucket_bytes = 512 << 20)
      : group_(group),
        exchange_(group, trainer),
        batch_bytes_(batch_bytes),
        bucket_bytes_(bucket_bytes) {}

  struct Queued {
    /// Returns the stats of each of the plan's output tensors. The stream must have been drained.
    std::vector<TensorStats> stats() const;
    /// Drains the stream and returns the stats of `count` tensors. If the capture has failed, the
    /// result has the error, and its stats must not be used.
    CpuCapturer::Result result(size_t count, gpu::Stream& stream, Deadline deadline) const;

    /// Two entries for each tensor: its stats, and the peak of its runs into scratch memory.
    std::span<const TensorStats> pairs;
    /// For each bucket: the index of the model's first tensor after it, and its completion event.
    std::vector<std::pair<size_t, gpu::SharedEvent>> buckets;
    /// This rank's local error. The caller must share it with the other ranks.
    std::exception_ptr failure;
  };
  CompiledCapture compile(const Model& model, const ShardAssignment& assignment,
                          const CapturePlan& plan) const;
  /// Collective. Queues what CpuCapturer::capture does. The GPU must be able to write the plan's
  /// memory.
  Queued capture(const CompiledCapture& compiled, const std::byte* origin, gpu::Stream& stream,
                 gpu::StatsBuffer& stats, GpuDeltaEncoder* encoder = nullptr);

  /// Frees the working memory. All ranks must call it if any rank has moved to another GPU.
  void release();

  GpuChunkedGather& exchange() { return exchange_; }

 private:
  /// All three methods are collective.
  void reserve(std::shared_ptr<Memory>& memory, int64_t bytes, gpu::Stream& stream);
  void prepare(const LoraBatch& batch, gpu::Stream& stream, Queued& queued);
  void queue(const Workspace& space, TensorStats* stats, GpuDeltaEncoder* encoder,
             gpu::Stream& stream, Queued& queued);

  Group& group_;
  GpuChunkedGather exchange_;
  int64_t batch_bytes_;
  int64_t bucket_bytes_;
  std::shared_ptr<Memory> factors_;
  std::shared_ptr<Memory> reduced_;
  std::shared_ptr<Memory> scratch_;
};

}  // namespace weightsync::trainer_side
