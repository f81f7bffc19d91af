// The work that follows a capture on other threads: the digest check, the delivery and the save.
#pragma once

#include <deque>
#include <future>

#include "sync/delivery/fleet.h"
#include "trainer_side/checkpoint/writer.h"
#include "trainer_side/delivery_queue.h"

namespace weightsync::trainer_side {

/// A capture, or the error that prevented it. Both are empty if no capture was asked for.
struct CaptureAttempt {
  std::shared_ptr<const HeldVersion> captured;
  std::optional<Error> failure;
};

/// The captures of one call: one to send and one to save.
struct Captures {
  CaptureAttempt sent;
  CaptureAttempt saved;
  /// Digest checks that have yet to run, as in SnapshotPool::Capture.
  std::vector<std::function<void(Deadline)>> digest_checks;
};

/// Starts the jobs, and keeps their failures until some call has reported them. Every rank makes
/// the same calls on it, from the publisher's thread.
///
/// The threads:
///   digests   One for a capture that is still running on a GPU. It sets Job::version.
///   delivery  The DeliveryQueue's thread, with its own socket group.
///   saves     One for each save. Each waits for the previous save, so they share a socket group.
/// `pending_` has the same entries on all ranks, so that a bit of RankStatus::Jobs means the same
/// on each.
class BackgroundJobs {
 public:
  explicit BackgroundJobs(double timeout) : timeout_(timeout) {}
  ~BackgroundJobs() {
    const Interrupt::Scope none(nullptr);
    wait(0);
  }
  BackgroundJobs(const BackgroundJobs&) = delete;
  BackgroundJobs& operator=(const BackgroundJobs&) = delete;

  /// Collective. Makes the jobs' socket groups. Call it at the start, and again if one has broken.
  void connect(Group& group);
  bool has_lost_ranks() const { return delivery_queue_.has_lost_ranks() || save_group_->broken(); }

  /// What the delivery and the save of one version share.
  struct Job {
    std::shared_ptr<Update> update;
    Version label;                        // the version without its digest
    std::shared_future<Version> version;  // ready once the digest checks have ended
  };
  /// Runs the digest checks, and computes the version's digest. `is_last` means that no delivery
  /// follows, so a refusal must be reported from here.
  Job identify(const std::shared_ptr<Update>& update, const Version& label, Captures captures,
               bool is_last);
  /// `deliver` and `save` start their job and return. For a version with no snapshot, they return
  /// only when the job has ended. `is_queued` puts the delivery behind those that are under way.
  void deliver(const Job& job, CaptureAttempt sent, Fleet& fleet,
               const std::vector<uint64_t>& pooled, InFlight in_flight, Json adapter,
               bool is_queued);
  void save(const Job& job, CaptureAttempt saved, SaveRequest request, Disk& disk);

  /// Returns how long ranks wait for each other in a save. It is long, because a slow disk, unlike
  /// a dead rank, is no reason to give up.
  double timeout_for_saving(const HeldVersion* captured, const ResumeFiles& state) const;
  /// Collective. As Group::run_on_all, but waits up to a day, so `step` must have its own deadline.
  /// No save may be running.
  void run_on_all_with_long_timeout(const std::function<void()>& step);

  /// Waits for the jobs, except for the latest `saves_left` saves. Every job has its own deadlines.
  void wait(size_t saves_left, bool for_deliveries = true);
  bool has_saves() const { return !saves_.empty(); }
  DeliveryQueue& delivery_queue() { return delivery_queue_; }

  RankStatus::Jobs progress() const;

  struct Unreported {
    std::optional<Error> failure;
    bool of_a_save = false;
  };
  /// Collective. Given the union of all ranks' progress, forgets the jobs that have ended, and
  /// returns the failures that no call has reported.
  Unreported settle(Group& group, const RankStatus::Jobs& all);

 private:
  struct Pending {
    std::shared_ptr<Update> update;
    Update::Part part;
  };

  double timeout_;
  std::shared_ptr<SocketGroup> save_group_;
  SnapshotReader save_reader_;
  std::vector<Pending> pending_;
  std::future<void> digest_checks_;
  DeliveryQueue delivery_queue_;
  std::deque<std::shared_future<void>> saves_;
};

}  // namespace weightsync::trainer_side
