#pragma once

#include <span>

#include "sync/gpu/memory.h"
#include "sync/gpu/stream.h"

namespace weightsync::gpu {

/// Where kernels add up what they find. The memory is kept from one use to the next.
class StatsBuffer {
 public:
  /// Queues the clearing of `count` tallies, and returns their address on the card.
  TensorStats* clear(Stream& stream, size_t count);
  /// Queues their copy to the host. What it returns is valid once the stream has been drained, and
  /// until the next `clear`.
  std::span<const TensorStats> fetch(Stream& stream);

 private:
  size_t count_ = 0;
  std::shared_ptr<Memory> on_gpu_;
  std::shared_ptr<Memory> on_host_;
};

}  // namespace weightsync::gpu
