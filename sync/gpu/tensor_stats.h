// The buffer in which GPU kernels accumulate statistics for each tensor, such as its digest sum.
#pragma once

#include <span>

#include "sync/gpu/memory.h"
#include "sync/gpu/stream.h"
#include "sync/tensor/tensor_view.h"

namespace weightsync::gpu {

/// An array of TensorStats on the GPU, with a copy on the host. The memory is reused between uses.
class StatsBuffer {
 public:
  /// Queues the zeroing of `count` entries, and returns their address on the GPU.
  TensorStats* clear(Stream& stream, size_t count);
  /// Queues a copy of the entries to the host. The result is valid from when the stream has been
  /// drained until the next `clear`.
  std::span<const TensorStats> fetch(Stream& stream);
  /// Launches `batches`, waits for the stream, and returns each entry's digest sum.
  std::vector<DigestSum> sums_after(const cuda::Batches& batches, Stream& stream,
                                    Deadline deadline);
  /// Returns each view's digest sum, computed on `device`. On a GPU, the views must be contiguous,
  /// and the call waits for `stream`.
  std::vector<DigestSum> sums_of(const std::vector<TensorView>& views, Device device, Handle stream,
                                 Deadline deadline);

 private:
  size_t count_ = 0;
  std::shared_ptr<Memory> on_gpu_;
  std::shared_ptr<Memory> on_host_;
};

}  // namespace weightsync::gpu
