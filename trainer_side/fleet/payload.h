// What one rank sends of one version to one engine.
#pragma once

#include <set>

#include "trainer_side/capture/snapshot_pool.h"
#include "trainer_side/fleet/delta_split.h"
#include "trainer_side/fleet/link.h"

namespace weightsync::trainer_side {

/// All ranks make the same calls on theirs.
class EnginePayload {
 public:
  EnginePayload(const Link& link, const Captured& captured)
      : link_(link),
        captured_(captured),
        may_have_deltas_(link.holds.valid() && captured.snapshot) {}

  /// If so, the ranks must `settle` how it travels before it is shipped.
  bool may_have_deltas() const { return may_have_deltas_; }

  struct Sizes {
    int64_t bytes = 0;
    int64_t deltas = 0;  // chunks
  };
  /// Divides this rank's chunks. If it may have deltas, that waits for the verdict.
  Sizes pack();
  /// Takes the sums over all ranks.
  void settle(Sizes all);
  /// One for each worker, with no identity. It follows `pack`.
  std::vector<Shipment> ship();

  /// For the call `stage`: null unless deltas travel.
  const Json& announcement() const { return announcement_; }
  /// These tensors of the engine's did not come out right, and go in full. The second time, all do.
  void resend(const std::vector<size_t>& tensors);

  /// Of the last shipments.
  int64_t own_bytes() const { return own_bytes_; }
  /// From all ranks, over all attempts.
  int64_t bytes_sent() const;
  /// How many tensors the engine has asked for again.
  size_t resent() const { return resent_; }

 private:
  Basis basis_of(size_t tensor) const;

  const Link& link_;
  const Captured& captured_;
  bool may_have_deltas_;
  std::set<size_t> in_full_;  // of the trainer's tensors
  std::vector<DeltaSplit> splits_;
  Json announcement_;
  int64_t own_bytes_ = 0;
  int64_t delta_bytes_ = 0;
  size_t resent_ = 0;
};

}  // namespace weightsync::trainer_side
