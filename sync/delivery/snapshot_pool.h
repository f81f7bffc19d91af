// The snapshots that a trainer or a relay reuses from one version to the next.
#pragma once

#include "sync/collective/socket_group.h"
#include "sync/transport/transport.h"

namespace weightsync {

/// Collective. Allocates a snapshot of `size` bytes.
std::shared_ptr<Snapshot> new_snapshot(SocketGroup& socket_group, uint64_t id, int64_t size,
                                       Placement placement, Device device);

/// A pooled snapshot is leased while anything outside the pool holds it, on any rank. Otherwise it
/// is free, and the next capture may overwrite it.
///
/// Invariant: all ranks' pools hold the same snapshots in the same order, because every rank
/// changes its pool on the same information. The pool has no lock.
class SnapshotPool {
 public:
  explicit SnapshotPool(SocketGroup& socket_group) : socket_group_(socket_group) {}

  /// Collective. Returns a snapshot for the caller to write: the first free one, or a new one.
  /// Call `clear` first if the size, the placement or the device has changed.
  std::shared_ptr<Snapshot> take(int64_t size, Placement placement, Device device);

  /// A bit for each snapshot that is leased on this rank.
  uint64_t leased() const;
  std::vector<uint64_t> ids() const;
  /// Whether any rank had a lease when the leases were last noted.
  bool has_leases() const { return std::ranges::any_of(pool_, &PooledSnapshot::leased); }

  /// Removes the snapshot from the pool for good, because a lost engine may still be serving it.
  void retire(uint64_t id);
  /// Frees the snapshots that no rank has a lease on.
  void release();
  void clear() { pool_.clear(); }
  /// Records the union of all ranks' `leased` bits. The pool must not have changed since they were
  /// read.
  void note_leases(uint64_t leased);
  /// Collective. Gathers all ranks' leases and records their union.
  void count_leases();
  uint64_t captures() const { return captures_; }
  /// Whether snapshot `id` is in the pool, and was written after the first `captures` captures.
  bool is_written_after(uint64_t id, uint64_t captures) const;

 private:
  struct PooledSnapshot {
    std::shared_ptr<Snapshot> snapshot;
    bool leased = false;
    int passed_over = 0;   // consecutive captures for which it was a spare
    uint64_t written = 0;  // the number of the capture that last wrote it
  };

  SocketGroup& socket_group_;
  std::vector<PooledSnapshot> pool_;
  uint64_t last_id_ = 0;
  uint64_t captures_ = 0;
};

}  // namespace weightsync
