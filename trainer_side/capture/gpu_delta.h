// What has changed in a snapshot that a GPU captures. Runs go to a buffer on the card, and from
// there a kernel takes them to the snapshot and lists their changes. The host codes that list.
#pragma once

#include "sync/gpu/stream.h"
#include "trainer_side/capture/cpu_delta.h"
#include "trainer_side/plan/capture_plan.h"

namespace weightsync::trainer_side {

class GpuDeltaEncoder {
 public:
  /// What it works in, which is kept from one capture to the next.
  struct Buffers {
    int64_t buffer_bytes = 0;
    int64_t tiles = 0;
    int64_t changes = 0;
    std::shared_ptr<Memory> on_gpu;   // the count, the listings, the list, and the buffer
    std::shared_ptr<Memory> on_host;  // the first three

    /// It has no memory if the card or the host cannot spare that.
    static Buffers for_order(const CapturePlan& order, int device,
                             int64_t most_buffer_bytes = 128 << 20);
  };

  /// As DeltaEncoder. It begins on `stream`, and all of its work is queued there.
  GpuDeltaEncoder(Buffers room, std::shared_ptr<Memory> snapshot, std::shared_ptr<Memory> base,
                  double densest, gpu::Stream& stream);

  /// As Batches::capture. The run reaches the snapshot with a `flush` of those batches, which this
  /// may also do.
  void capture(const Run& run, const LowRank* update, TensorStats* stat, cuda::Batches& batches);
  void flush(cuda::Batches& batches);

  /// Once the stream has been drained, on any thread. It may use `threads` of them.
  std::vector<Delta::Span> finish(int threads, Deadline deadline) const;

 private:
  /// Bytes of the snapshot, and where they are among the words of all tiles.
  struct Compared {
    int64_t at = 0;
    int64_t size = 0;
    int64_t word = 0;
  };

  bool continues_last(int64_t at) const;
  /// Returns the place in the buffer for so many bytes of the snapshot, or null.
  std::byte* divert(int64_t at, int64_t size, cuda::Batches& batches);
  void code(const Compared& part, std::vector<Delta::Span>& spans) const;

  Buffers room_;
  std::shared_ptr<Memory> snapshot_;
  std::shared_ptr<Memory> base_;
  double densest_;
  gpu::Stream& stream_;
  std::vector<cuda::FindChanges> unflushed_;
  int64_t buffered_ = 0;  // bytes
  int64_t tiles_ = 0;     // before the last of `unflushed_`, or else all
  std::vector<Compared> compared_;
};

}  // namespace weightsync::trainer_side
