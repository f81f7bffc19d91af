// Captures a version with no snapshot: a bucket at a time, and twice. The first pass only gives the
// verdict, so that no engine or file is touched by a version that is then refused.
#pragma once

#include "trainer_side/capture/snapshot_pool.h"

namespace weightsync::trainer_side {

class BucketedCapture {
 public:
  /// A rank's share of a tensor in FP8 is never split, and may take more than `bytes`.
  BucketedCapture(SocketGroup& socket_group, Capturers& capturers, int64_t bytes,
                  std::shared_ptr<DigestReducer> judge = std::make_shared<DigestReducer>())
      : socket_group_(socket_group),
        capturers_(capturers),
        bytes_(bytes),
        digest_reducer_(std::move(judge)) {}

  /// Collective. The result has no snapshot, and its `in_rounds` works for as long as `global`
  /// lives.
  std::shared_ptr<const Captured> check(const GlobalModel& global, const SharedSchema& schema,
                                        Placement placement);
  void clear();
  /// Before the first check.
  void resize(int64_t bytes) { bytes_ = bytes; }

  std::function<void(double done)> on_bucket;

 private:
  /// These are collective.
  void plan(const Model& model, const ShardAssignment& assignment, const SharedSchema& schema,
            Placement placement);
  CpuCapturer::Result capture(const Model& model, const ShardAssignment& assignment,
                              const CapturePlan& order);

  SocketGroup& socket_group_;
  Capturers& capturers_;
  int64_t bytes_;
  std::shared_ptr<DigestReducer> digest_reducer_;
  gpu::StatsBuffer stats_;
  std::string layout_;
  std::vector<CapturePlan> orders_;  // for that
  std::shared_ptr<Snapshot> bucket_;
  uint64_t last_id_ = 0;
};

}  // namespace weightsync::trainer_side
