// Makes sure that a sender learns when its version has been replaced.
//
// The sender of the engine's last version offers that version to engines that restart. It must stop
// doing so once a push or a rollback has replaced the version here, and a restart of this engine
// would erase the evidence. So a push or a rollback returns only when the sender has acknowledged
// it, or when the sender's lease has expired. Each `watch` call renews the lease. Thread-safe.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>

#include "sync/base/deadline.h"

namespace weightsync::server_side {

class WatchLease {
 public:
  /// Gives the lease to a sender that has just committed a version here. After a catch-up the
  /// trainer has no connection, so `shows_trainer` makes the lease count as proof that it is alive.
  void grant(const std::string& sender, bool shows_trainer);
  /// Returns the sender while its lease proves a live trainer, and otherwise an empty string.
  std::string live_trainer() const;
  /// Renews the lease. Returns a key, or an empty string if nothing waits for the sender. The
  /// sender passes the key back as `acknowledged` once it has processed a status read after this
  /// call.
  std::string renew(const std::string& sender, const std::string& acknowledged);
  void end(const std::string& sender);

  /// Call after a push or a rollback. Waits for the sender's acknowledgement, the end of its lease,
  /// or the deadline.
  void await_acknowledgement(Deadline deadline);

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::string sender_;
  Deadline expires_ = Deadline::min();
  bool shows_trainer_ = false;
  std::string unacknowledged_;  // the random key that the sender has yet to pass back
};

}  // namespace weightsync::server_side
