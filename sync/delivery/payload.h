// What one rank sends of one version to one engine.
#pragma once

#include <set>

#include "sync/delivery/delta_split.h"
#include "sync/delivery/held_version.h"
#include "sync/delivery/link.h"
#include "sync/protocol/messages.h"

namespace weightsync {

/// An engine holds a compact delta beside its weights.
constexpr bool is_compact_delta(int64_t bytes, int64_t full_bytes) {
  return bytes <= full_bytes / 4;
}

/// Decides which chunks are sent in full and which as deltas. All ranks make the same calls:
/// `pack`, then `settle` if `may_have_deltas`, then `ship`. After `resend`, that sequence repeats.
class EnginePayload {
 public:
  /// The link must have the send plan for `held`.
  EnginePayload(const EngineLink& link, const HeldVersion& held)
      : link_(link), held_(held), may_have_deltas_(link.delta_base.valid() && held.snapshot) {}

  /// If true, the ranks must call `settle` before `ship`.
  bool may_have_deltas() const { return may_have_deltas_; }

  struct Sizes {
    int64_t bytes = 0;
    int64_t deltas = 0;  // the number of chunks that are deltas
  };
  /// Splits this rank's chunks into raw chunks and deltas. Waits for the digests if
  /// `may_have_deltas`.
  Sizes pack();
  /// Decides whether deltas are sent, from the sum of all ranks' results of `pack`.
  void settle(Sizes all);
  /// Returns one shipment for each worker. The caller fills in `sequence` and `pooled`.
  std::vector<Shipment> ship();

  /// Set if deltas are sent.
  const std::optional<DeltaSize>& delta_size() const { return delta_size_; }
  /// Marks tensors (by the engine's indices) that the engine has got wrong, to be sent in full.
  /// After a second call, all tensors are sent in full.
  void resend(const std::vector<size_t>& tensors);

  /// The bytes in this rank's last shipment to each worker.
  const std::vector<int64_t>& own_bytes() const { return own_bytes_; }
  /// The bytes that all ranks have shipped, over all attempts.
  int64_t bytes_shipped() const { return bytes_shipped_; }
  /// How many tensors the engine has asked for again.
  size_t resent() const { return resent_; }

 private:
  SlotContents basis_of(size_t tensor) const;

  const EngineLink& link_;
  const HeldVersion& held_;
  bool may_have_deltas_;
  std::set<size_t> in_full_;  // indices of the version's tensors
  std::vector<DeltaSplit> splits_;
  std::optional<DeltaSize> delta_size_;
  std::vector<int64_t> own_bytes_;
  int64_t bytes_shipped_ = 0;
  size_t resent_ = 0;
};

}  // namespace weightsync
