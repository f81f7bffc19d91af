// What an engine does on its GPU. Calls return when the GPU is done. One thread at a time may use
// it.
#pragma once

#include "sync/gpu/tensor_stats.h"
#include "sync/tensor/manifest.h"

namespace weightsync::server_side {

/// Elements [first, first + count) of a slot, packed, in memory that the GPU can reach.
struct SlotRange {
  size_t slot = 0;
  int64_t first = 0;
  int64_t count = 0;
  std::byte* data = nullptr;
};

/// A portion for each of the contiguous `views`.
std::vector<SlotRange> whole_slot_ranges(const std::vector<TensorView>& views);

class GpuOps {
 public:
  /// `cuts` are the slots'. Sums are what the slots add to their tensors' digests.
  GpuOps(int device, std::span<const RegionMap> cuts) : cuts_(cuts), stream_(device) {}

  int device() const { return stream_.device(); }

  /// Waits for all that this process has queued on the card, on any stream.
  void await_queued_work(Deadline deadline) const;
  /// Waits for what a call that failed has left on this stream.
  void settle() { stream_.drain(gpu::soon()); }
  /// Memory for the model to compute on. Its end waits for the work that is queued by then.
  std::shared_ptr<Memory> allocate_for_model(int64_t size) const;

  /// Slots and views may be strided, and on the card or the host. `keep` holds the portions'
  /// memory.
  void write(const std::vector<TensorView>& slots, const std::vector<SlotRange>& slot_ranges,
             std::shared_ptr<const void> keep);
  std::vector<DigestSum> sum(const std::vector<TensorView>& views,
                             std::shared_ptr<const void> keep);
  std::vector<DigestSum> sum(const Manifest& slots, const std::vector<SlotRange>& slot_ranges,
                             std::shared_ptr<const void> keep);

  /// For other work: sums are added up in the tallies that the first gives, one for each slot.
  TensorStats* begin_sums(size_t slots) { return stats_.clear(stream_, slots); }
  void digest(cuda::Batches& batches, const SlotRange& slot_range, DType dtype,
              TensorStats* stats) const;
  std::vector<DigestSum> finish_sums(const cuda::Batches& batches);
  gpu::Stream& stream() { return stream_; }

 private:
  /// Pinned.
  std::byte* scratch();

  std::span<const RegionMap> cuts_;
  gpu::StatsBuffer stats_;
  std::shared_ptr<Memory> scratch_;
  gpu::Stream stream_;
};

}  // namespace weightsync::server_side
