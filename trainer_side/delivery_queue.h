// Runs a publisher's deliveries one after the other, on a background thread.
#pragma once

#include <deque>

#include "sync/base/interrupt.h"
#include "sync/delivery/transaction.h"
#include "trainer_side/report/update.h"

namespace weightsync::trainer_side {

/// Every rank has a queue, and makes the same calls on it from the publisher's thread. The
/// thread that runs the jobs has its own socket group. All ranks run the same
/// sequence of jobs: a skipped job stays in the queue as a placeholder, and a version is skipped on
/// all ranks if any rank has skipped it.
class DeliveryQueue {
 public:
  /// Called with each version that enough engines have committed, before its Update finishes.
  std::function<void(const Delivery&)> on_delivered;

  /// Collective. Makes the socket group. No delivery may be under way.
  void connect(Group& group, double timeout);
  bool has_lost_ranks() const { return socket_group_->broken(); }

  struct QueuedDelivery {
    std::shared_ptr<Update> update;
    int64_t step = 0;
    std::shared_ptr<UpdateTransaction> transaction;
    /// Set if some rank may still be delivering the previous version. The transaction has then not
    /// been started, and this holds the snapshot ids for UpdateTransaction::start.
    std::optional<std::vector<uint64_t>> queued;
  };
  void send(QueuedDelivery job);
  /// Skips the last queued version, unless its delivery has begun on this rank.
  void skip_queued();

  bool is_busy() const;
  /// Returns the version that is being delivered, or null.
  std::shared_ptr<const HeldVersion> under_way() const;
  void wait() const;
  /// Makes the current delivery fail, and all later ones.
  void cancel() { cancelled_.raise(); }

 private:
  void work();
  void run(QueuedDelivery job);
  void note_absences(const Report& report, int64_t step);

  double timeout_ = 0;
  std::unique_ptr<SocketGroup> socket_group_;
  Interrupt cancelled_;
  std::map<std::string, std::string> left_behind_;
  mutable std::mutex mutex_;
  std::deque<QueuedDelivery> queue_;  // a skipped job has no update
  bool is_working_ = false;
  std::weak_ptr<const HeldVersion> under_way_;
  Task thread_;
};

}  // namespace weightsync::trainer_side
