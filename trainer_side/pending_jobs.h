// Tracks the work that goes on after a call has returned, until some call has reported its outcome.
#pragma once

#include "kernels/cpu/kept_threads.h"
#include "trainer_side/consumer/consumer.h"

namespace weightsync::trainer_side {

/// A job is one part of an Update. Every rank makes the same calls on this object, from the
/// publisher's thread. Its one thread checks the digests of a capture that is running on a GPU.
///
/// Invariant: `pending_` has the same entries on all ranks, so that a bit of RankStatus::Jobs means
/// the same on each.
class PendingJobs {
 public:
  void track(const std::shared_ptr<Update>& update, Update::Part part) {
    pending_.push_back({update, part});
  }

  /// Runs the captures' digest checks, and returns the version with its digest. `is_last` means
  /// that no delivery follows. If no save follows either, a refusal is then reported from here.
  std::shared_future<Version> check_digests(const PublishCall& call,
                                            std::vector<CaptureResult> captures, bool is_last,
                                            bool is_saved, Deadline deadline);
  void await_digests() const;

  RankStatus::Jobs progress() const;
  /// Collective. Given the union of all ranks' progress, forgets the jobs that have ended, and
  /// returns the failures that no call has reported.
  Update::Failures settle(Group& group, const RankStatus::Jobs& all);

 private:
  struct PendingJob {
    std::shared_ptr<Update> update;
    Update::Part part;
  };

  std::vector<PendingJob> pending_;
  Task digest_checks_;
};

}  // namespace weightsync::trainer_side
