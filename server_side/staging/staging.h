// Staging of one incoming version: where its chunks go, and the check that they are complete and
// correct.
#pragma once

#include <atomic>

#include "server_side/memory/overlap.h"
#include "server_side/memory/weight_buffer.h"
#include "server_side/staging/gpu_edits.h"
#include "server_side/staging/received_ranges.h"

namespace weightsync::server_side {

/// A verified version that waits for its commit.
struct Staged {
  std::vector<ElementRange> slot_ranges;
  std::shared_ptr<const void> keep;      // keeps the ranges' memory alive, unless it is the slots'
  std::shared_ptr<WeightBuffer> buffer;  // the buffer that holds the ranges, if there is one
  std::vector<DigestSum> sums;           // for each slot
  std::shared_ptr<Edits> edits;          // if set, used instead of `slot_ranges`
  SharedViews base;                      // with `edits`: the slots that they were verified on
};

Error wrong_digest(const TensorInfo& tensor);
/// Returns the first slot whose sum does not give its digest, or null. An empty digest is not
/// checked.
const TensorInfo* first_wrong(const Manifest& slots, const std::vector<DigestSum>& sums,
                              const Digests& digests);

/// The sink for one version. It writes chunks to contiguous destinations, one for each slot, which
/// may be in a WeightBuffer. With no destinations, it adopts the chunks: it uses them in the
/// trainer's snapshot, without a copy.
///
/// The transport's threads call the ChunkSink methods concurrently. One thread then calls `verify`,
/// once.
class Staging : public ChunkSink {
 public:
  struct Targets {
    std::vector<TensorView> views;
    std::shared_ptr<WeightBuffer> buffer;
    std::vector<TensorView> base;  // what deltas apply to; empty if none are expected
    /// Set once any staging with these targets may have written to them.
    std::shared_ptr<std::atomic<bool>> has_written = std::make_shared<std::atomic<bool>>(false);
    /// Where a peer gets the views from, if they are not all in `buffer`.
    std::shared_ptr<WeightBuffer> span;
  };

  void take_delta(const Chunk& chunk, int64_t coded_size, const Read& read) final;
  /// Refuses chunks that are on a GPU, unless a subclass overrides it.
  gpu::SharedEvent copy(std::span<const Chunk> chunks, const std::shared_ptr<Memory>& from,
                        const gpu::Event* ready) override;
  void settle(Deadline /*deadline*/) override {}

  /// Call after the last chunk. Throws, naming the tensor, unless every byte of every slot arrived
  /// exactly once and the staged memory has these digests. A slice's digest is empty, since only
  /// the sum over all slices of a tensor can be checked.
  Staged verify(const Digests& digests);

  bool adopts() const { return to_.views.empty(); }
  /// The buffer that holds the destinations, if there is one.
  WeightBuffer* buffer() const { return (to_.span ? to_.span : to_.buffer).get(); }
  /// How many bytes the chunks of a whole version add up to.
  int64_t expected_bytes() const { return received_.expected_bytes(); }
  /// Whether deltas are applied to the base itself, which is then also the destination.
  bool overwrites_base() const {
    return !to_.base.empty() && !to_.views.empty() && to_.base[0].data == to_.views[0].data;
  }

 protected:
  Staging(const Manifest& slots, std::vector<size_t> leaders, Targets to)
      : slots_(slots), received_(slots, std::move(leaders)), to_(std::move(to)), edits_(slots) {}

  /// Fills each slot that takes its leader's bytes, and sets the sums of all slots.
  virtual void complete(Staged& staged) = 0;
  /// Runs after a digest mismatch. Returns whether it has repaired something, so that a second
  /// check is worthwhile.
  virtual bool recover(Staged& /*staged*/) { return false; }

  /// Records the chunk as received, and returns the address to write it to.
  std::byte* destination_of(const Chunk& chunk);
  /// Returns, for each slot that takes its leader's bytes, a range over the leader's destination.
  std::vector<ElementRange> followers() const;

  const Manifest& slots() const { return slots_; }
  const std::vector<TensorView>& destinations() const { return to_.views; }
  const std::vector<TensorView>& base() const { return to_.base; }
  std::shared_ptr<Memory> memory() const { return to_.buffer ? to_.buffer->memory : nullptr; }
  ReceivedRanges& received() { return received_; }
  EditList& edits() { return edits_; }

 private:
  const Manifest& slots_;
  ReceivedRanges received_;
  Targets to_;
  EditList edits_;
};

using MakeEdits = std::function<std::shared_ptr<Edits>(std::deque<Edit> edits)>;

std::unique_ptr<Staging> stage_on_host(const Manifest& slots,
                                       std::span<const RegionMap> region_maps,
                                       std::vector<size_t> leaders, Staging::Targets to);
/// Returns a staging that writes nothing, and verifies the result that the edits would give on
/// `base`.
std::unique_ptr<Staging> stage_as_edits(const Manifest& slots, std::vector<size_t> leaders,
                                        std::vector<TensorView> base, MakeEdits make);
/// For an engine with a GPU. A destination on the host must be pinned.
std::unique_ptr<Staging> stage_with_gpu(const Manifest& slots, std::vector<size_t> leaders,
                                        Staging::Targets to, GpuOps& gpu_ops, H2DCopier& copier,
                                        GpuEdits::Workspace& workspace);

}  // namespace weightsync::server_side
