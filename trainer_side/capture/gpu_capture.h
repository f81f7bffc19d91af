// The capture of a model that is on a GPU. It is queued on the trainer's own stream, so it follows
// the last write to the weights and precedes the next, and the host waits for neither.
#pragma once

#include <exception>

#include "sync/gpu/tensor_stats.h"
#include "trainer_side/capture/cpu_capture.h"
#include "trainer_side/capture/gpu_delta.h"
#include "trainer_side/capture/region_writer.h"

namespace weightsync::trainer_side {

class GpuCapturer {
 public:
  /// Factors are gathered over `trainer`, and errors agreed on over `group`. A mark follows about
  /// every `bucket_bytes` of output.
  GpuCapturer(Group& group, Group& trainer, int64_t window_bytes = 16 << 20,
              int64_t bucket_bytes = 512 << 20)
      : group_(group),
        exchange_(group, trainer),
        window_bytes_(window_bytes),
        bucket_bytes_(bucket_bytes) {}

  struct Queued {
    /// Of each of the order's tensors, once the stream has been drained.
    std::vector<TensorStats> stats() const;
    /// Drains the stream, and gives those tallies, or else as many empty ones and the failure.
    CpuCapturer::Result result(size_t count, gpu::Stream& stream, Deadline deadline) const;

    std::span<const TensorStats> pairs;
    /// For each bucket: the model's first tensor after it, and when it is done.
    std::vector<std::pair<size_t, gpu::Mark>> buckets;
    /// What went wrong on this rank alone. The caller tells the others.
    std::exception_ptr failure;
  };
  /// As CpuCapturer::capture. The GPU must be able to write the order's places.
  Queued capture(const Model& model, const ShardAssignment& assignment, const CapturePlan& order,
                 const std::byte* origin, gpu::Stream& stream, gpu::StatsBuffer& stats,
                 GpuDeltaEncoder* encoder = nullptr);

  /// On all ranks, if any has moved to another card.
  void release();

  GpuChunkedGather& exchange() { return exchange_; }

 private:
  /// These three are collective.
  void reserve(std::shared_ptr<Memory>& memory, int64_t bytes, gpu::Stream& stream);
  void prepare(const LoraBatch& window, gpu::Stream& stream, Queued& queued);
  void queue(const Workspace& space, TensorStats* stats, GpuDeltaEncoder* encoder,
             gpu::Stream& stream, Queued& queued);

  Group& group_;
  GpuChunkedGather exchange_;
  int64_t window_bytes_;
  int64_t bucket_bytes_;
  std::shared_ptr<Memory> factors_;
  std::shared_ptr<Memory> reduced_;
  std::shared_ptr<Memory> scratch_;
};

}  // namespace weightsync::trainer_side
