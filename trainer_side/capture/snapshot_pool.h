// Captures whole versions into a small pool of snapshots.
#pragma once

#include <future>

#include "sync/collective/socket_group.h"
#include "sync/transport/transport.h"
#include "trainer_side/capture/digest_reducer.h"
#include "trainer_side/capture/gpu_capture.h"
#include "trainer_side/model/call_header.h"

namespace weightsync::trainer_side {

/// Whether a capture should look for a delta. Ranks may make different requests.
struct DeltaRequest {
  /// The largest fraction of changed words that is worth a delta. 0 turns the comparison off.
  double densest = 0;
  /// The capture to compare with. By default it is the last capture.
  std::shared_ptr<const HeldVersion> base;
};

/// Waits for the digests, and returns the error if the version was refused.
std::optional<Error> refusal_of(const HeldVersion& captured, int64_t step);

/// Collective. Allocates a snapshot of `size` bytes.
std::shared_ptr<Snapshot> new_snapshot(SocketGroup& socket_group, uint64_t id, int64_t size,
                                       Placement placement, Device device);

/// A capturer for each kind of device.
struct Capturers {
  Capturers(SocketGroup& socket_group, Group& trainer)
      : on_host(socket_group), on_gpu(socket_group, trainer) {}
  CpuCapturer on_host;
  GpuCapturer on_gpu;
};

/// A pooled snapshot is leased while anything outside the pool holds it, on any rank. Otherwise it
/// is free, and the next capture may overwrite it. A change of layout empties the pool.
///
/// Invariant: all ranks' pools hold the same snapshots in the same order, because every rank
/// changes its pool on the same information. The pool has no lock.
class SnapshotPool {
 public:
  SnapshotPool(SocketGroup& socket_group, Capturers& capturers)
      : socket_group_(socket_group), capturers_(capturers) {}

  const std::shared_ptr<DigestReducer>& digest_reducer() const { return digest_reducer_; }

  /// A bit for each snapshot that is leased on this rank.
  uint64_t leased() const;
  std::vector<uint64_t> ids() const;
  /// Whether any rank had a lease when the leases were last noted.
  bool has_leases() const { return std::ranges::any_of(pool_, &Pooled::leased); }

  /// Removes the snapshot from the pool for good, because a lost engine may still be serving it.
  void retire(uint64_t id);
  /// Frees the snapshots that no rank has a lease on.
  void release();
  void clear() {
    pool_.clear();
    delta_buffers_ = {};
  }
  /// Records the union of all ranks' `leased` bits. The pool must not have changed since they were
  /// read.
  void note_leases(uint64_t leased);
  /// Collective. Gathers all ranks' leases and records their union.
  void count_leases();
  uint64_t captures() const { return captures_; }
  /// Whether snapshot `id` is in the pool, and was written after the first `captures` captures.
  bool is_written_after(uint64_t id, uint64_t captures) const;

  struct Capture {
    std::shared_ptr<const HeldVersion> captured;
    /// Set for a GPU capture. It waits for the GPU, and reduces and checks the digests. It is
    /// collective and never throws. It must have run, on any thread, before the pool captures
    /// again.
    std::function<void(Deadline)> finish;
  };
  /// Collective. Captures the model in that schema, and refuses NaN and infinity. Unless the
  /// snapshot is shared, each rank's snapshot holds only that rank's outputs.
  Capture capture(const GlobalModel& global, const SharedSchema& schema, Placement placement,
                  const DeltaRequest& delta_request = {});

 private:
  struct Pooled {
    std::shared_ptr<Snapshot> snapshot;
    bool leased = false;
    int passed_over = 0;   // consecutive captures for which it was a spare
    uint64_t written = 0;  // the number of the capture that last wrote it
  };
  struct Base {
    std::weak_ptr<const Snapshot> snapshot;
    SharedDigests digests;
  };
  /// Returns the base of a delta. It has no snapshot if there is nothing to compare with.
  Base base_for(const DeltaRequest& delta_request, const HeldVersion& captured);
  /// Both methods fill in the digests and the delta. On a GPU, the returned function does that
  /// later.
  void capture_on_host(const Model& model, const ShardAssignment& assignment,
                       const DeltaRequest& delta_request, HeldVersion& captured);
  std::function<void(Deadline)> capture_on_gpu(const Model& model,
                                               const ShardAssignment& assignment,
                                               const DeltaRequest& delta_request,
                                               const std::shared_ptr<Snapshot>& snapshot,
                                               const std::shared_ptr<HeldVersion>& captured);
  std::shared_ptr<Snapshot> take(int64_t size, Placement placement, Device device);

  SocketGroup& socket_group_;
  Capturers& capturers_;
  gpu::StatsBuffer stats_;
  std::string layout_;
  std::shared_ptr<const CapturePlan> plan_;  // valid for `layout_`
  std::vector<Pooled> pool_;
  Base last_;  // the last capture, unless it is known to have been refused
  GpuDeltaEncoder::Buffers delta_buffers_;
  uint64_t last_id_ = 0;
  uint64_t captures_ = 0;
  std::shared_ptr<DigestReducer> digest_reducer_ = std::make_shared<DigestReducer>();
};

}  // namespace weightsync::trainer_side
