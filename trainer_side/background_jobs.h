// What follows a capture on other threads: its verdict, its delivery and its save. It also keeps
// track of their failures until some call has reported them. Every rank makes the same calls on it,
// from the publisher's thread.
#pragma once

#include <deque>
#include <future>

#include "trainer_side/checkpoint/writer.h"
#include "trainer_side/fleet/delivery_queue.h"
#include "trainer_side/fleet/fleet.h"

namespace weightsync::trainer_side {

/// A capture, or why there is none. One that was not asked for has neither.
struct CaptureAttempt {
  std::shared_ptr<const Captured> captured;
  std::optional<Error> failure;
};

struct Captures {
  CaptureAttempt sent;
  CaptureAttempt saved;
  std::vector<std::function<void(Deadline)>> judges;
};

class BackgroundJobs {
 public:
  explicit BackgroundJobs(double timeout) : timeout_(timeout) {}
  ~BackgroundJobs() {
    const Interrupt::Scope none(nullptr);
    wait(0);
  }
  BackgroundJobs(const BackgroundJobs&) = delete;
  BackgroundJobs& operator=(const BackgroundJobs&) = delete;

  /// Collective. Gives the jobs their own ways to the other ranks, at first and after `is_cut_off`.
  void connect(Group& group);
  bool is_cut_off() const { return delivery_queue_.is_cut_off() || save_group_->broken(); }

  /// One version's jobs.
  struct Job {
    std::shared_ptr<Update> update;
    Version label;                        // with no digest
    std::shared_future<Version> version;  // follows the verdicts
  };
  /// `is_last` if no delivery follows, which would report a refusal.
  Job identify(const std::shared_ptr<Update>& update, const Version& label, Captures captures,
               bool is_last);
  /// For a version with no snapshot, these two return once they have ended. One that `is_queued`
  /// goes behind those that are under way.
  void deliver(const Job& job, CaptureAttempt sent, Fleet& fleet,
               const std::vector<uint64_t>& pooled, Json notes, bool is_queued);
  void save(const Job& job, CaptureAttempt saved, SaveRequest request, Disk& disk);

  /// For a slow disk, which is no reason to give up, unlike a rank that has died.
  double timeout_for_saving(const Captured* captured, const ResumeFiles& state) const;
  /// Collective, once no save is left. `step` has a deadline of its own.
  void agree_slowly(const std::function<void()>& step);

  /// For all but the latest saves. Every job has deadlines of its own.
  void wait(size_t saves_left, bool for_deliveries = true);
  bool has_saves() const { return !saves_.empty(); }
  DeliveryQueue& delivery_queue() { return delivery_queue_; }

  /// A bit for each part of an update that the ranks have not yet all seen the end of.
  struct Progress {
    uint64_t running = 0;
    uint64_t failed = 0;
    uint64_t reported = 0;
  };
  Progress progress() const;

  struct Unreported {
    std::optional<Error> failure;
    bool of_a_save = false;
  };
  /// Collective. Takes the union of all ranks' progress, and forgets what has ended.
  Unreported settle(Group& group, const Progress& all);

 private:
  struct Pending {
    std::shared_ptr<Update> update;
    Update::Part part;
  };

  double timeout_;
  std::shared_ptr<SocketGroup> save_group_;
  SnapshotReader save_reader_;
  std::vector<Pending> pending_;
  std::future<void> verdicts_;
  DeliveryQueue delivery_queue_;
  std::deque<std::shared_future<void>> saves_;
};

}  // namespace weightsync::trainer_side
