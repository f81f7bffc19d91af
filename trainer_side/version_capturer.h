// Runs the captures that the consumers of one call have requested.
#pragma once

#include "trainer_side/capture/bucketed_capture.h"
#include "trainer_side/consumer/consumer.h"
#include "trainer_side/options.h"

namespace weightsync::trainer_side {

/// Owns the memory that versions are captured in: a main pool, and a pool each for checkpoints
/// and for a store, in case they cannot share a snapshot with a delivery. Every rank has one, and
/// makes the same calls on it.
class VersionCapturer {
 public:
  VersionCapturer(SocketGroup& socket_group, Group& trainer, const PublisherOptions& options);

  Capturers& capturers() { return capturers_; }
  SnapshotPool& main_pool() { return main_.snapshots.pool(); }
  /// Call it before the first capture.
  void resize_main_buckets(int64_t bytes) { main_.buckets.resize(bytes); }

  void add_status(RankStatus& status);
  void note_leases(const RankStatus& all);
  void note_devices(const GlobalModel& global);

  /// Collective. Returns a result for each request. If a capture on a GPU fails while older
  /// snapshots are leased or being saved, it calls `end_leases` and tries once more.
  std::vector<CaptureResult> capture(const PublishCall& call,
                                     std::span<const CaptureRequest> requests, bool is_saving,
                                     const std::function<void()>& end_leases);
  /// Collective. Computes the model's digests, and captures nothing.
  Digests digests_of(const GlobalModel& global, const SharedSchema& schema);

  /// Frees the memory that no rank has a lease on, or with `everything`, drops the rest too.
  void release(bool everything);

 private:
  struct CaptureTarget {
    CaptureTarget(SocketGroup& socket_group, Capturers& capturers, int64_t bucket_bytes)
        : snapshots(socket_group, capturers),
          buckets(socket_group, capturers, bucket_bytes, snapshots.digest_reducer()) {}

    SnapshotCapture snapshots;
    BucketedCapture buckets;
  };

  const bool takes_snapshots_;
  Capturers capturers_;
  std::string devices_hash_;
  CaptureTarget main_;
  CaptureTarget separate_;
  CaptureTarget for_store_;
};

}  // namespace weightsync::trainer_side
