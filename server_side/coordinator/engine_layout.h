// The engine's tensors and the slices of them that each worker holds, with the tables that the
// coordinator needs for every version.
#pragma once

#include "server_side/worker/worker_messages.h"
#include "sync/base/lazy.h"

namespace weightsync::server_side {

class EngineLayout {
 public:
  EngineLayout(Manifest manifest, Layout slices);

  /// Returns what the workers receive of a full version that has these digests.
  int64_t full_version_bytes(const Digests& arriving) const;
  /// Returns the digest of each of the worker's slots. A slice has none, because only the sum over
  /// all slices of a tensor can be checked.
  Digests digests_for(size_t worker, const Digests& digests) const;

  /// Returns each tensor's digest, from the digest sums of all workers' slots.
  Digests digests_in(std::vector<ServedSums> answers) const;
  /// Returns the indices of the tensors that do not match `digests`. Empty digests are not checked.
  /// If a worker has returned no sums, every checked tensor counts as a mismatch. With
  /// `only_sliced`, it leaves out the tensors that each worker has checked by itself.
  std::vector<size_t> mismatched(std::vector<SlotSums> answers, const Digests& digests,
                                 bool only_sliced = false) const;
  /// Returns a digest of all tensors. Unlike a version's own digest, it does not depend on who sent
  /// them.
  std::string digest_of(const Digests& digests) const;

  const Manifest tensors;
  const Layout layout;

 private:
  std::vector<DigestSum> totals_of(std::vector<SlotSums> answers) const;

  SliceSums slice_sums_;
  std::vector<int64_t> bytes_;   // of each tensor, in all workers' slots
  std::vector<bool> is_sliced_;  // of each tensor
  Lazy<SortedNames> names_;
};

}  // namespace weightsync::server_side
