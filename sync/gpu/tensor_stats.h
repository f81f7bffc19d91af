// The buffer in which GPU kernels accumulate statistics for each tensor, such as its digest sum.
#pragma once

#include <span>

#include "sync/gpu/memory.h"
#include "sync/gpu/stream.h"

namespace weightsync::gpu {

/// An array of TensorStats on the GPU, with a copy on the host. The memory is reused between uses.
class StatsBuffer {
 public:
  /// Queues the zeroing of `count` entries, and returns their address on the GPU.
  TensorStats* clear(Stream& stream, size_t count);
  /// Queues a copy of the entries to the host. The result is valid from when the stream has been
  /// drained until the next `clear`.
  std::span<const TensorStats> fetch(Stream& stream);

 private:
  size_t count_ = 0;
  std::shared_ptr<Memory> on_gpu_;
  std::shared_ptr<Memory> on_host_;
};

}  // namespace weightsync::gpu
