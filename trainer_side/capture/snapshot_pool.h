// Captures whole versions into a small pool of snapshots.
#pragma once

#include <future>

#include "sync/transport/transport.h"
#include "trainer_side/capture/digest_reducer.h"
#include "trainer_side/capture/gpu_capture.h"
#include "trainer_side/collective/socket_group.h"
#include "trainer_side/model/call_header.h"

namespace weightsync::trainer_side {

/// This rank's part of one version. Holding it is a lease on its snapshot.
struct Captured {
  std::shared_ptr<const CapturePlan> order;
  std::shared_ptr<const Snapshot> snapshot;
  /// Whether it was handed out before its verdict, with a GPU still at work on it.
  bool is_early = false;
  SharedDigests verdict;
  /// If it was compared with an earlier capture. Read it only after the verdict.
  std::shared_ptr<const Delta> delta;

  /// If it has no snapshot, this captures it anew, and visits each of so many buckets. It is
  /// collective, and for the caller's thread. `visit` must not throw.
  using Visit =
      std::function<void(const CapturePlan& order, const std::shared_ptr<const Snapshot>& bucket)>;
  size_t rounds = 0;
  std::function<void(const Visit& visit)> in_rounds;

  const Manifest& manifest() const { return order->schema->manifest; }
  /// Of the whole tensors. Waits for the verdict, and throws if that is a refusal.
  const std::vector<std::string>& digests() const { return verdict.get(); }
};

/// Whether a rank's capture is to look for a delta. Ranks may differ in it.
struct DeltaRequest {
  double densest = 0;                    // as for cpu::capture_changes; with 0 it does not look
  std::shared_ptr<const Captured> base;  // if that is not the last capture
};

/// Waits for the verdict.
std::optional<Error> refusal_of(const Captured& captured, int64_t step);

/// Collective.
std::shared_ptr<Snapshot> new_snapshot(SocketGroup& socket_group, uint64_t id, int64_t size,
                                       Placement placement, Device device);

/// One for each kind of device.
struct Capturers {
  Capturers(SocketGroup& socket_group, Group& trainer)
      : on_host(socket_group), on_gpu(socket_group, trainer) {}
  CpuCapturer on_host;
  GpuCapturer on_gpu;
};

/// All ranks' pools hold the same snapshots, because all change them on the same information.
class SnapshotPool {
 public:
  SnapshotPool(SocketGroup& socket_group, Capturers& capturers)
      : socket_group_(socket_group), capturers_(capturers) {}

  const std::shared_ptr<DigestReducer>& judge() const { return digest_reducer_; }

  /// A bit for each snapshot that is leased on this rank.
  uint64_t leased() const;
  std::vector<uint64_t> ids() const;
  /// On any rank, as last noted.
  bool has_leases() const { return std::ranges::any_of(pool_, &Pooled::leased); }

  /// Never uses the snapshot again: an engine that we have lost may still be serving it.
  void retire(uint64_t id);
  /// Frees those that no rank has a lease on.
  void release();
  void clear() {
    pool_.clear();
    comparing_ = {};
  }
  /// Takes the union of all ranks' `leased`, before any other change to the pool.
  void note_leases(uint64_t leased);
  /// Collective. Finds that union anew.
  void count_leases();
  uint64_t captures() const { return captures_; }
  /// Whether it is in the pool, and has been taken by a capture after so many.
  bool is_written_after(uint64_t id, uint64_t captures) const;

  struct Capture {
    std::shared_ptr<const Captured> captured;
    /// Set if the capture is early. It is collective, gives the verdict, and never throws. It must
    /// have run, on any thread, before this pool captures again.
    std::function<void(Deadline)> judge;
  };
  /// Collective. Captures the model in that form, and refuses NaN and infinity.
  /// Unless the snapshot is shared, each rank's has only its own pieces.
  Capture capture(const GlobalModel& global, const SharedSchema& schema, Placement placement,
                  const DeltaRequest& delta_request = {});

 private:
  struct Pooled {
    std::shared_ptr<Snapshot> snapshot;
    bool leased = false;
    int passed_over = 0;
    uint64_t written = 0;  // by which capture
  };
  struct Base {
    std::weak_ptr<const Snapshot> snapshot;
    SharedDigests digests;
  };
  /// It has no snapshot if there is nothing to compare with.
  Base base_for(const DeltaRequest& delta_request, const Captured& captured);
  /// These fill in the verdict and the delta. The second leaves that to the judge that it returns.
  void capture_on_host(const Model& model, const ShardAssignment& assignment,
                       const DeltaRequest& delta_request, Captured& captured);
  std::function<void(Deadline)> capture_on_gpu(const Model& model,
                                               const ShardAssignment& assignment,
                                               const DeltaRequest& delta_request,
                                               const std::shared_ptr<Snapshot>& snapshot,
                                               const std::shared_ptr<Captured>& captured);
  std::shared_ptr<Snapshot> take(int64_t size, Placement placement, Device device);

  SocketGroup& socket_group_;
  Capturers& capturers_;
  gpu::StatsBuffer stats_;
  std::string layout_;
  std::shared_ptr<const CapturePlan> order_;  // for that
  std::vector<Pooled> pool_;
  Base last_;  // the last capture, unless it is known to have been refused
  GpuDeltaEncoder::Buffers comparing_;
  uint64_t last_id_ = 0;
  uint64_t captures_ = 0;
  std::shared_ptr<DigestReducer> digest_reducer_ = std::make_shared<DigestReducer>();
};

}  // namespace weightsync::trainer_side
