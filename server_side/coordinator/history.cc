#include "server_side/coordinator/history.h"

namespace weightsync::server_side {
namespace {

std::string digest_of_served(const ServedVersion& served) {
  return served.digests.empty() ? served.version.digest
                                : served.engine_layout->digest_of(served.digests);
}

}  // namespace

Json version_json(const std::optional<Version>& version) {
  if (!version) return {{"version", nullptr}, {"version_id", nullptr}};
  return {{"version", version->step}, {"version_id", version->id()}};
}

void History::note_commit(ServedVersion served, const VersionOrder& order, Source source,
                          const CommitAnswer& done, std::string_view transport) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  const std::lock_guard lock(mutex_);
  order_ = source == kTrainer ? order : later_of(order, order_);
  const bool repairs = served_ && served_->version.id() == served.version.id();
  const auto replaced = std::exchange(served_, std::make_shared<ServedVersion>(std::move(served)));
  if (!repairs) previous_ = replaced;
  holds_previous_ = done.holds_previous && !repairs;
  rolled_back_.reset();
  if (source == kRollback) {
    if (replaced) rolled_back_ = replaced->version;
    previous_.reset();  // or a second rollback would undo this one
  }
  served_digest_.clear();
  staged_.reset();
  last_update_ = done;
  last_update_.update({{"transport", transport}, {"time", now.count()}});
  last_error_.clear();
  ++(source == kRollback ? rollbacks_ : versions_);
  pause_seconds_ += done.pause_seconds;
}

void History::note_staged(const Version& version, int64_t bytes, double seconds) {
  const std::lock_guard lock(mutex_);
  staged_ = version;
  bytes_ += bytes;
  stage_seconds_ += seconds;
}

void History::note_unstaged() {
  const std::lock_guard lock(mutex_);
  staged_.reset();
}

void History::note_failure(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  last_error_ = cause;
  ++failures_;
}

void History::note_previous_gone() {
  const std::lock_guard lock(mutex_);
  holds_previous_ = false;
}

std::shared_ptr<const ServedVersion> History::served() const {
  const std::lock_guard lock(mutex_);
  return served_;
}

std::shared_ptr<const ServedVersion> History::held_previous() const {
  const std::lock_guard lock(mutex_);
  if (!previous_) throw Error("the engine has no earlier version to go back to");
  if (holds_previous_) return previous_;
  throw Error(cat("the engine no longer holds step ", previous_->version.step,
                  ": only a flip or a delta leaves it, until the next version arrives, and a "
                  "loader never keeps it. Run "
                  "`weightsync rollback` with --from and the run's checkpoints"));
}

std::optional<CommitAnswer> History::outcome_of(const Version& version) const {
  const std::lock_guard lock(mutex_);
  if (!served_ || served_->version.id() != version.id()) return std::nullopt;
  return last_update_.get<CommitAnswer>();
}

VersionOrder History::order() const {
  const std::lock_guard lock(mutex_);
  return order_;
}

bool History::advance_to(const VersionOrder& order) {
  const std::lock_guard lock(mutex_);
  if (!order_.precedes(order)) return false;
  order_ = order;
  return true;
}

Json History::status(const std::optional<Version>& current) {
  std::unique_lock lock(mutex_);
  if (const auto served = served_; served && served_digest_.empty()) {
    lock.unlock();  // a commit must not wait for the hashing
    std::string content = digest_of_served(*served);
    lock.lock();
    if (served == served_) served_digest_ = std::move(content);
  }
  const bool is_served = current && served_ && served_->version.id() == current->id();
  Json status = version_json(current);
  status["digest"] = is_served && !served_digest_.empty() ? Json(served_digest_) : Json();
  status["staged"] = staged_ ? version_json(staged_) : Json();
  status["previous"] = previous_ ? version_json(previous_->version) : Json();
  if (previous_) status["previous"]["held"] = holds_previous_;
  status["order"] = order_;
  status["rolled_back"] = rolled_back_ ? version_json(rolled_back_) : Json();
  status["last_update"] = last_update_;
  status["last_error"] = last_error_.empty() ? Json() : Json(last_error_);
  status["totals"] = {{"versions", versions_},           {"rollbacks", rollbacks_},
                      {"failures", failures_},           {"received_bytes", bytes_},
                      {"stage_seconds", stage_seconds_}, {"pause_seconds", pause_seconds_}};
  return status;
}

}  // namespace weightsync::server_side
