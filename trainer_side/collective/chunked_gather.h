#pragma once

#include "sync/gpu/stream.h"
#include "trainer_side/collective/group.h"

namespace weightsync::trainer_side {

/// Completes memory of which each rank has filled some parts, through buffers of bounded size.
class ChunkedGather {
 public:
  /// For each rank, the places in this process that take its parts, in one order on all ranks.
  using Parts = std::vector<std::vector<std::span<std::byte>>>;

  explicit ChunkedGather(Group& group, int64_t bucket_bytes = 8 << 20)
      : group_(group), bucket_bytes_(bucket_bytes) {}

  /// Collective.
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

/// The same for memory on GPUs, over the trainer's own group. It only queues work.
class GpuChunkedGather {
 public:
  GpuChunkedGather(Group& group, Group& trainer, int64_t bucket_bytes = 32 << 20)
      : group_(group), trainer_(trainer), bucket_bytes_(bucket_bytes) {}

  /// Collective. Returns what went wrong on this rank alone, if anything.
  std::exception_ptr complete(const ChunkedGather::Parts& parts, gpu::Stream& stream);
  void release() { largest_share_ = 0; }

 private:
  Group& group_;
  Group& trainer_;
  int64_t bucket_bytes_;
  size_t largest_share_ = 0;
  std::byte* room_ = nullptr;
};

}  // namespace weightsync::trainer_side
