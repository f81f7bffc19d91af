// One version on its way in: where its chunks go, and the proof that they all came and are right.
#pragma once

#include <atomic>

#include "server_side/memory/weight_buffer.h"
#include "server_side/staging/gpu_edits.h"
#include "server_side/staging/received_ranges.h"

namespace weightsync::server_side {

/// A verified version, where it waits for its commit.
struct Staged {
  std::vector<SlotRange> slot_ranges;
  std::shared_ptr<const void> keep;      // holds their memory, unless that is the slots'
  std::shared_ptr<WeightBuffer> buffer;  // if they lie in one
  std::vector<DigestSum> sums;           // of each slot
  std::shared_ptr<Edits> edits;          // in place of portions
};

Error wrong_digest(const TensorInfo& tensor);
/// The first slot whose sum does not give its digest, if any. An empty digest is not checked.
const TensorInfo* first_wrong(const Manifest& slots, const std::vector<DigestSum>& sums,
                              const std::vector<std::string>& digests);

/// Chunks are written to contiguous destinations, one for each slot, which may lie in an area. If
/// there are none, the chunks are adopted where they lie.
class Staging : public Sink {
 public:
  struct Destinations {
    std::vector<TensorView> views;
    std::shared_ptr<WeightBuffer> buffer;
    std::vector<TensorView> base;  // of deltas, if any are to come
  };

  void take_delta(const Chunk& chunk, int64_t coded_size, const Read& read) final;
  /// Unless a kind of staging takes these, they are refused.
  gpu::Mark copy(std::span<const Chunk> chunks, const std::shared_ptr<Memory>& from,
                 const gpu::Event* ready) override;
  void settle(Deadline /*deadline*/) override {}

  /// After the last chunk. Throws, naming the tensor, unless every byte of every slot came exactly
  /// once and the memory that it lies in has these digests. That of a slice is empty, as only the
  /// sum of all slices can be checked.
  Staged verify(const std::vector<std::string>& digests);

  bool adopts() const { return to_.views.empty(); }
  /// Whether any destination may have been written.
  bool has_written() const { return has_written_; }

 protected:
  Staging(const Manifest& slots, std::vector<size_t> leaders, Destinations to)
      : slots_(slots), received_(slots, std::move(leaders)), to_(std::move(to)), edits_(slots) {}

  /// Fills the slots that follow others, and sets all slots' sums.
  virtual void complete(Staged& staged) = 0;
  /// After a mismatch: whether it has found a way to try again.
  virtual bool recover(Staged& /*staged*/) { return false; }

  /// Records the chunk, and returns its place.
  std::byte* destination_of(const Chunk& chunk);
  /// For each slot that follows another, the leader's destination.
  std::vector<SlotRange> followers() const;

  const Manifest& slots() const { return slots_; }
  const std::vector<TensorView>& destinations() const { return to_.views; }
  const std::vector<TensorView>& base() const { return to_.base; }
  std::shared_ptr<Memory> memory() const { return to_.buffer ? to_.buffer->memory : nullptr; }
  ReceivedRanges& received() { return received_; }
  EditList& edits() { return edits_; }

 private:
  const Manifest& slots_;
  ReceivedRanges received_;
  Destinations to_;
  EditList edits_;
  std::atomic<bool> has_written_ = false;
};

using MakeEdits = std::function<std::shared_ptr<Edits>(std::deque<Edit> edits)>;

std::unique_ptr<Staging> stage_on_host(const Manifest& slots, std::span<const RegionMap> cuts,
                                       std::vector<size_t> leaders, Staging::Destinations to);
/// Writes nothing, and verifies what the edits would make of `base`.
std::unique_ptr<Staging> stage_as_edits(const Manifest& slots, std::vector<size_t> leaders,
                                        std::vector<TensorView> base, MakeEdits make);
/// For an engine with a GPU. A destination on the host must be pinned.
std::unique_ptr<Staging> stage_with_gpu(const Manifest& slots, std::vector<size_t> leaders,
                                        Staging::Destinations to, GpuOps& card, H2DCopier& copier,
                                        GpuEdits::Workspace& room);

}  // namespace weightsync::server_side
