// Captures a version with no snapshot: a bucket at a time, and twice. The first pass only gives the
// verdict, so that no engine or file is touched by a version that is then refused.
#pragma once

#include "trainer_side/capture/snapshot_pool.h"

namespace weightsync::trainer_side {

class Buckets {
 public:
  /// A rank's share of a tensor in FP8 is never split, and may take more than `bytes`.
  Buckets(Crew& crew, Capturers& capturers, int64_t bytes,
          std::shared_ptr<Judge> judge = std::make_shared<Judge>())
      : crew_(crew), capturers_(capturers), bytes_(bytes), judge_(std::move(judge)) {}

  /// Collective. The result has no snapshot, and its `in_rounds` works for as long as `roll` lives.
  std::shared_ptr<const Captured> check(const Roll& roll, const SharedForm& form,
                                        Placement placement);
  void clear();
  /// Before the first check.
  void resize(int64_t bytes) { bytes_ = bytes; }

  std::function<void(double done)> on_bucket;

 private:
  /// These are collective.
  void plan(const Model& model, const Deal& deal, const SharedForm& form, Placement placement);
  Capturer::Result capture(const Model& model, const Deal& deal, const Order& order);

  Crew& crew_;
  Capturers& capturers_;
  int64_t bytes_;
  std::shared_ptr<Judge> judge_;
  gpu::Tallies tallies_;
  std::string layout_;
  std::vector<Order> orders_;  // for that
  std::shared_ptr<Snapshot> bucket_;
  uint64_t last_id_ = 0;
};

}  // namespace weightsync::trainer_side
