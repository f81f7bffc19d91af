// Brings engines that are new or have restarted to the last version, between two of the trainer's
// calls. It has a thread, a crew and sessions of its own, so no call waits for it. The bytes go
// over tcp, which takes a snapshot wherever it lies, and leaves no engine serving that.
#pragma once

#include <condition_variable>

#include "sync/base/interrupt.h"
#include "trainer_side/fleet/health_monitor.h"

namespace weightsync::trainer_side {

/// Every rank has one. Its methods are thread-safe.
class CatchUp {
 public:
  /// Collective. Only rank 0's lookout is asked.
  CatchUp(Group& group, std::shared_ptr<HealthMonitor> monitor, Credentials credentials,
          double timeout);
  ~CatchUp();
  CatchUp(const CatchUp&) = delete;
  CatchUp& operator=(const CatchUp&) = delete;

  /// A version that enough engines have taken. It is leased until it is withdrawn, or a later one
  /// is offered. Once it is, only a delivery that has begun still has a lease.
  void offer(const Delivery& delivery);
  std::optional<Delivery> withdraw();

  /// Before `stop`, that means that the ranks have lost touch.
  bool has_ended() const { return thread_.wait_until(Clock::now()) == std::future_status::ready; }
  /// Waits for a delivery that has begun, unless it `cancels`.
  void stop(bool cancels);

 private:
  void watch();
  /// Empty once it is to stop.
  std::optional<Json> next_job();
  void run(const Json& job);

  const std::shared_ptr<HealthMonitor> monitor_;
  const Credentials credentials_;
  const double timeout_;
  SocketGroup socket_group_;
  Interrupt stopping_;  // ends the waits between deliveries
  Interrupt cancelled_;

  std::mutex mutex_;
  std::condition_variable stopped_;
  std::optional<Delivery> current_;
  bool is_delivering_ = false;
  std::future<void> thread_;
};

/// Withdraws the last version for a capture, which can then reuse its snapshot. If that has not
/// happened by its end, it offers the version again.
class Withdrawal {
 public:
  /// Collective.
  Withdrawal(CatchUp& from, SnapshotPool& pool);
  ~Withdrawal();
  Withdrawal(const Withdrawal&) = delete;
  Withdrawal& operator=(const Withdrawal&) = delete;

 private:
  CatchUp& from_;
  const SnapshotPool& pool_;
  uint64_t captures_ = pool_.captures();
  std::optional<Delivery> delivery_;
  std::shared_ptr<Captured> version_ = std::make_shared<Captured>();
  std::weak_ptr<const Snapshot> snapshot_;
};

}  // namespace weightsync::trainer_side
