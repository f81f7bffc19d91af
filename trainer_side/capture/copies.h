// Accounts for shards that several replicas capture, so that each host's workers get them from a
// rank on that host.
#pragma once

#include "sync/collective/socket_group.h"
#include "trainer_side/capture/cpu_capture.h"

namespace weightsync::trainer_side {

/// Which of a version's tensors this rank captures as copies, and which as originals of copies.
class ReplicaCopies {
 public:
  ReplicaCopies() = default;
  /// `plans` are this rank's, and make up one version.
  explicit ReplicaCopies(std::span<const CapturePlan> plans);

  /// Whether this rank's part of the tensor is a copy, which must not count in the digest.
  bool is_copy(size_t tensor) const { return !counts_.empty() && counts_[tensor] == kIsCopy; }
  /// Collective. Throws a mismatch, which names the tensor, if a copy differs from its original.
  /// Unless one does, a rank sends one digest sum.
  void require_equal(SocketGroup& group, const Manifest& manifest,
                     std::span<const TensorStats> stats) const;

 private:
  static constexpr int32_t kIsCopy = -1;
  /// For each tensor: kIsCopy, or how many copies this rank's part has. It is empty on all ranks if
  /// no rank has a copy.
  std::vector<int32_t> counts_;
};

}  // namespace weightsync::trainer_side
