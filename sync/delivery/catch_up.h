// Brings new or restarted engines up to the last version, between two versions.
#pragma once

#include <condition_variable>

#include "sync/base/interrupt.h"
#include "sync/delivery/health_monitor.h"

namespace weightsync {

/// Has its own thread, socket group and sessions, so that no delivery waits for it. It
/// sends over tcp, which can read a snapshot on any device and leaves the engine with no lease on
/// it. With fan-out, an engine that serves the version sends it instead, if it can. Every rank has
/// a CatchUp. Its methods are thread-safe.
///
/// The thread alternates between two states:
///   idle        Rank 0 polls the engines, and the other ranks wait for it to broadcast a job.
///   delivering  All ranks run an UpdateTransaction, if they all still offer the job's version.
/// The thread ends on `stop`, or when the socket group fails.
class CatchUp {
 public:
  /// Collective. Only rank 0's monitor is used.
  CatchUp(Group& group, std::shared_ptr<HealthMonitor> monitor, Credentials credentials,
          double timeout, std::optional<bool> fan_out, Locality locality = own_locality());
  ~CatchUp();
  CatchUp(const CatchUp&) = delete;
  CatchUp& operator=(const CatchUp&) = delete;

  /// Offers a version that enough engines have committed. Its snapshot is leased until it is
  /// withdrawn or a later version is offered. After that, only a delivery that has already begun
  /// holds a lease.
  void offer(const Delivery& delivery);
  std::optional<Delivery> withdraw();

  /// If this is true before `stop`, the ranks have lost contact with each other.
  bool has_ended() const { return thread_.wait_until(Clock::now()) == std::future_status::ready; }
  /// Ends the thread. A delivery that has begun is cancelled if `cancels`, and otherwise awaited.
  void stop(bool cancels);

 private:
  void watch();
  /// On rank 0: polls until some engine is behind. Returns nothing once `stop` is called.
  std::optional<Json> next_job();
  void run(const Json& job);

  const std::shared_ptr<HealthMonitor> monitor_;
  const Credentials credentials_;
  const double timeout_;
  const std::optional<bool> fan_out_;
  const Locality locality_;
  SocketGroup socket_group_;
  Interrupt stopping_;  // ends the waits between deliveries
  Interrupt cancelled_;

  std::mutex mutex_;
  std::condition_variable stopped_;
  std::optional<Delivery> current_;
  bool is_delivering_ = false;
  std::future<void> thread_;
};

}  // namespace weightsync
