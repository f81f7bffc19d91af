// Runs a publisher's deliveries on a thread, one after the other. Every rank has one, and makes the
// same calls on it, from the publisher's thread.
#pragma once

#include <deque>

#include "sync/base/interrupt.h"
#include "trainer_side/fleet/transaction.h"

namespace weightsync::trainer_side {

class DeliveryQueue {
 public:
  /// Gets a version that enough engines have taken, before its update ends.
  std::function<void(const Delivery&)> on_delivered;

  /// Collective, with no delivery under way.
  void connect(Group& group, double timeout);
  bool is_cut_off() const { return socket_group_->broken(); }

  struct QueuedDelivery {
    std::shared_ptr<Update> update;
    int64_t step = 0;
    std::shared_ptr<UpdateTransaction> transaction;
    /// Set if some rank may still be delivering the version before. The courier has then not been
    /// started, and needs these snapshots' ids for that.
    std::optional<std::vector<uint64_t>> queued;
  };
  void send(QueuedDelivery job);
  /// Gives up the version that is queued, if that has not begun on this rank.
  void skip_queued();

  bool is_busy() const;
  /// What is being delivered, if anything.
  std::shared_ptr<const Captured> under_way() const;
  void wait() const;
  /// Fails the delivery under way, and all later ones.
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
  std::deque<QueuedDelivery>
      queue_;  // one that was skipped has no update, and the ranks must still agree
  bool is_working_ = false;
  std::weak_ptr<const Captured> under_way_;
  std::future<void> thread_;
};

}  // namespace weightsync::trainer_side
