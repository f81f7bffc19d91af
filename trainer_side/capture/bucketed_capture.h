// Captures a version without a snapshot, a bucket at a time. It captures twice. The first pass only
// computes and checks the digests, so that a refused version never reaches an engine or a file.
#pragma once

#include "trainer_side/capture/snapshot_capture.h"

namespace weightsync::trainer_side {

class BucketedCapture {
 public:
  /// `bytes` is the bucket size. A rank's shard of an FP8 tensor is never split, and may exceed it.
  BucketedCapture(SocketGroup& socket_group, Capturers& capturers, int64_t bytes,
                  std::shared_ptr<DigestReducer> digest_reducer = std::make_shared<DigestReducer>())
      : socket_group_(socket_group),
        capturers_(capturers),
        bytes_(bytes),
        digest_reducer_(std::move(digest_reducer)) {}

  /// Collective. Runs the first pass. The result has no snapshot. Its `for_each_bucket` runs the
  /// second pass, and is valid for as long as `global` lives.
  std::shared_ptr<const HeldVersion> check(const GlobalModel& global, const SharedSchema& schema,
                                           Placement placement, const Colocation& colocation = {});
  void clear();
  /// Sets the bucket size. Call it before the first check.
  void resize(int64_t bytes) { bytes_ = bytes; }

  /// Called after each bucket with the fraction of the pass that is done.
  std::function<void(double done)> on_bucket;

 private:
  /// Both methods are collective.
  void plan_buckets(const Model& model, const ShardAssignment& assignment,
                    const SharedSchema& schema, Placement placement);
  CpuCapturer::Result capture(const Model& model, const CompiledCapture& compiled);

  SocketGroup& socket_group_;
  Capturers& capturers_;
  int64_t bytes_;
  std::shared_ptr<DigestReducer> digest_reducer_;
  gpu::StatsBuffer stats_;
  std::string layout_;
  Colocation colocation_;
  std::vector<CapturePlan> plans_;  // one for each bucket, valid for `layout_` and `colocation_`
  ReplicaCopies copies_;            // of `plans_`
  uint64_t compiled_for_ = 0;       // the GlobalModel::id
  std::shared_ptr<const ShardAssignment> assignment_;  // which `compiled_` points to
  std::vector<CompiledCapture> compiled_;              // for each plan
  std::shared_ptr<Snapshot> bucket_;
  uint64_t last_id_ = 0;
};

}  // namespace weightsync::trainer_side
