// The sender of the engine's last version offers that version to engines that restart. It must stop
// once a push or a rollback has replaced the version here, and a restart of this engine would erase
// the evidence. So a push or a rollback returns only when the sender has acknowledged it, or when
// the sender's lease has run out. Each `watch` call renews the lease. Thread-safe.
#pragma once

#include <condition_variable>
#include <mutex>
#include <string>

#include "sync/base/deadline.h"

namespace weightsync::server_side {

class WatchLease {
 public:
  /// The sender has committed a version here. After a catch-up it has no connection, and so the
  /// lease `shows_trainer` to be alive.
  void grant(const std::string& sender, bool shows_trainer);
  /// The sender, while its lease shows a live trainer; otherwise empty.
  std::string live_trainer() const;
  /// Returns what the sender is to acknowledge once it has taken note of a status that was read
  /// after this call. That is empty if nothing waits for the sender.
  std::string renew(const std::string& sender, const std::string& acknowledged);
  void end(const std::string& sender);

  /// Follows a push or a rollback.
  void await_acknowledgement(Deadline deadline);

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::string sender_;
  Deadline expires_ = Deadline::min();
  bool shows_trainer_ = false;
  std::string unacknowledged_;  // random
};

}  // namespace weightsync::server_side
