// A version as one process holds it. A trainer's rank holds its own shards, and a relay holds whole
// tensors. Delivery needs nothing else from whoever sends.
#pragma once

#include <future>
#include <set>

#include "sync/model/version_tensors.h"
#include "sync/net/locality.h"
#include "sync/transport/chunk.h"
#include "sync/transport/snapshot.h"

namespace weightsync {

/// Which workers get a range that ranks on several hosts have captured. One rank's range is the
/// original. The others are copies, each for the workers on its own rank's host.
struct ReplicaDestinations {
  bool is_copy = false;
  /// A copy's own host, or for the original, the hosts that have a copy.
  std::set<Locality> hosts;

  bool includes(Locality host) const { return hosts.contains(host) == is_copy; }
  auto operator<=>(const ReplicaDestinations&) const = default;
};

/// A strided range of one of the version's tensors: `lines` runs of `length` elements, which begin
/// `pitch` elements apart, from element `first` on.
struct OutputRange {
  size_t tensor = 0;
  int64_t first = 0;
  int64_t lines = 1;
  int64_t length = 0;
  int64_t pitch = 0;
  /// The layout in the captured memory: the first element is at byte `at`, and the lines begin
  /// `at_pitch` elements apart.
  int64_t at = 0;
  int64_t at_pitch = 0;
  const ReplicaDestinations* destinations = nullptr;  // null if the range is for all workers

  bool is_copy() const { return destinations != nullptr && destinations->is_copy; }
  int64_t count() const { return lines * length; }
  int64_t end() const { return first + (lines - 1) * pitch + length; }
  Gaps gaps() const { return lines > 1 ? Gaps{length, pitch - length} : Gaps{}; }
  /// Returns one line as a range of its own. `size` is the bytes per element.
  OutputRange line(int64_t number, int64_t size) const {
    return {tensor, first + number * pitch, 1, length, 0, at + number * at_pitch * size};
  }
};

/// For each of a version's tensors, the ranges that this process holds.
using OutputRanges = std::vector<std::vector<OutputRange>>;

/// The digests of a version's tensors, which may still be being computed.
using SharedDigests = std::shared_future<Digests>;

struct Delta {
  /// The digests of the version that the changes are relative to.
  SharedDigests base;
  /// The changes in byte ranges of the snapshot, sorted by `at`. They belong to no slot yet.
  std::vector<CodedChunk> spans;
};

/// Holding one is a lease on its snapshot.
struct HeldVersion {
  SharedTensors tensors;
  std::shared_ptr<const OutputRanges> outputs;  // their places in the snapshot
  std::shared_ptr<const Snapshot> snapshot;
  /// Whether it was handed over during its capture, and so before its digests were checked.
  bool is_early = false;
  /// The digests, or the error for which the version was refused.
  SharedDigests pending_digests;
  /// Set if the snapshot was compared with an earlier one. Read it only after the digests are
  /// ready.
  std::shared_ptr<const Delta> delta;

  /// A version with no snapshot and no outputs is captured again by `for_each_bucket`, which calls
  /// `visit` for each of its `rounds` buckets. A bucket holds ranges of the tensors from `first`
  /// on. That call is collective, and must be made on the trainer's calling thread. `visit` must
  /// not throw.
  using Visit = std::function<void(size_t first, const OutputRanges& outputs,
                                   const std::shared_ptr<const Snapshot>& bucket)>;
  size_t rounds = 0;
  std::function<void(const Visit& visit)> for_each_bucket;

  const Manifest& manifest() const { return tensors->manifest; }
  /// Waits for the whole tensors' digests. Throws if the version was refused.
  const Digests& digests() const { return pending_digests.get(); }
};

}  // namespace weightsync
