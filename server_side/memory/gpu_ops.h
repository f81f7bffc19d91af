// Copies and hashes an engine's slots on its GPU.
#pragma once

#include "sync/gpu/tensor_stats.h"
#include "sync/tensor/manifest.h"

namespace weightsync::server_side {

/// Returns one range for each of the `views`, which must be contiguous.
std::vector<ElementRange> whole_slot_ranges(const std::vector<TensorView>& views);

/// `write`, `sum` and `finish_sums` return once the GPU has finished. One thread at a time may use
/// it.
class GpuOps {
 public:
  /// `region_maps` gives each slot's position in its tensor. A slot's sum is what it adds to that
  /// tensor's digest.
  GpuOps(int device, std::span<const RegionMap> region_maps)
      : region_maps_(region_maps), stream_(device) {}

  void set_region_maps(std::span<const RegionMap> region_maps) { region_maps_ = region_maps; }
  int device() const { return stream_.device(); }

  /// Waits for all work that this process has queued on the GPU, on any stream.
  void await_queued_work(Deadline deadline) const;
  /// Waits for any work that a failed call has left on this object's stream.
  void settle() { stream_.drain(gpu::soon()); }
  /// Like gpu::allocate_or_pin, for memory that the engine's own kernels use. Freeing it first
  /// waits for all queued GPU work.
  std::shared_ptr<Memory> allocate_for_model(int64_t size) const;

  /// In `write` and `sum`, slots and views may be strided, and on the GPU or the host. `keep` keeps
  /// the memory that is read alive.
  void write(const std::vector<TensorView>& slots, const std::vector<ElementRange>& slot_ranges,
             std::shared_ptr<const void> keep);
  std::vector<DigestSum> sum(const std::vector<TensorView>& views,
                             std::shared_ptr<const void> keep);
  std::vector<DigestSum> sum(const Manifest& slots, const std::vector<ElementRange>& slot_ranges,
                             std::shared_ptr<const void> keep);

  /// For callers that queue their own work: `begin_sums` returns a zeroed accumulator for each
  /// slot, `digest` adds a range to it, and `finish_sums` reads the results.
  TensorStats* begin_sums(size_t slots) { return stats_.clear(stream_, slots); }
  void digest(cuda::Batches& batches, const ElementRange& slot_range, DType dtype,
              TensorStats* stats) const;
  std::vector<DigestSum> finish_sums(const cuda::Batches& batches);
  gpu::Stream& stream() { return stream_; }

 private:
  /// Returns a scratch buffer in pinned host memory.
  std::byte* scratch();

  std::span<const RegionMap> region_maps_;
  gpu::StatsBuffer stats_;
  std::shared_ptr<Memory> scratch_;
  gpu::Stream stream_;
};

}  // namespace weightsync::server_side
