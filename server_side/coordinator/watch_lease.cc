#include "server_side/coordinator/watch_lease.h"

#include "sync/net/socket.h"
#include "sync/protocol/credentials.h"

namespace weightsync::server_side {

std::string WatchLease::live_trainer() const {
  const std::lock_guard lock(mutex_);
  return shows_trainer_ && Clock::now() < expires_ ? sender_ : "";
}

void WatchLease::grant(const std::string& sender, bool shows_trainer) {
  const std::lock_guard lock(mutex_);
  shows_trainer_ = shows_trainer;
  sender_ = sender;
  expires_ = after(kWatchLease);
  unacknowledged_.clear();
  changed_.notify_all();
}

std::string WatchLease::renew(const std::string& sender, const std::string& acknowledged) {
  const std::lock_guard lock(mutex_);
  if (sender_.empty() || sender != sender_) return "";
  expires_ = after(kWatchLease);
  if (acknowledged == unacknowledged_) unacknowledged_.clear();
  changed_.notify_all();
  return unacknowledged_;
}

void WatchLease::end(const std::string& sender) {
  const std::lock_guard lock(mutex_);
  if (sender != sender_) return;
  sender_.clear();
  expires_ = Deadline::min();
  changed_.notify_all();
}

void WatchLease::await_acknowledgement(Deadline deadline) {
  std::unique_lock lock(mutex_);
  unacknowledged_ = random_key();
  while (!unacknowledged_.empty() && Clock::now() < std::min(expires_, deadline))
    changed_.wait_until(lock, std::min(expires_, deadline).time());
}

}  // namespace weightsync::server_side
