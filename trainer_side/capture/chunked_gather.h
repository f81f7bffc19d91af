// An all-gather of scattered byte ranges, through staging buffers of bounded size.
#pragma once

#include "sync/collective/group.h"
#include "sync/gpu/stream.h"

namespace weightsync::trainer_side {

/// Gathers host memory. Each rank has filled some ranges, and receives the other ranks' ranges.
class ChunkedGather {
 public:
  /// For each rank, the ranges of this process's memory that hold or receive that rank's bytes. All
  /// ranks list the ranges in the same order.
  using Parts = std::vector<std::vector<std::span<std::byte>>>;

  explicit ChunkedGather(Group& group, int64_t bucket_bytes = 8 << 20)
      : group_(group), bucket_bytes_(bucket_bytes) {}

  /// Collective. Fills the other ranks' parts with their bytes.
  void complete(const Parts& parts);
  void release() {
    mine_ = std::vector<std::byte>();
    all_ = std::vector<std::byte>();
  }

 private:
  Group& group_;
  int64_t bucket_bytes_;
  std::vector<std::byte> mine_;
  std::vector<std::byte> all_;
};

/// A ChunkedGather for GPU memory. It queues all-gathers on the trainer's process group, and does
/// not wait for them. Allocation errors are shared over `group`.
class GpuChunkedGather {
 public:
  GpuChunkedGather(Group& group, Group& trainer, int64_t bucket_bytes = 32 << 20)
      : group_(group), trainer_(trainer), bucket_bytes_(bucket_bytes) {}

  /// Collective. Returns this rank's local error, if any, which the other ranks do not know of.
  std::exception_ptr complete(const ChunkedGather::Parts& parts, gpu::Stream& stream);
  /// Collective. Queues Group::max for values on the GPU, and returns as `complete` does.
  std::exception_ptr max(std::span<int32_t> values, gpu::Stream& stream);
  void release() { capacity_ = 0; }

 private:
  void reserve(size_t bytes, int device);

  Group& group_;
  Group& trainer_;
  int64_t bucket_bytes_;
  size_t capacity_ = 0;
  std::byte* buffer_ = nullptr;
};

}  // namespace weightsync::trainer_side
