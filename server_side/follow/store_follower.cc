#include "server_side/follow/store_follower.h"

#include "sync/base/log.h"

namespace weightsync::server_side {
namespace {

// A listing costs money, so a large model's store is listed about as often as the model can be
// hashed, and an idle store less often.
constexpr double kHashedPerSecond = 4e9;
constexpr double kShortestListingPause = 0.05;
constexpr double kLongestListingPause = 1;
constexpr double kListingPauseWhenIdle = 5;
constexpr double kPausePerIdleSecond = 0.01;
constexpr double kLongestSilence = 20;

constexpr double kFirstUpdatePause = 0.25;
constexpr double kLongestUpdatePause = 30;

// Whether the engine has that version or a later one straight from its writer, or belongs to
// another trainer.
bool is_overtaken(const StoreEntry& entry, const Json& status) {
  const std::string writer = entry.incarnation();
  const Json& holder = status.at("trainer");
  if (status.at("trainer_connected") == true &&
      (holder.is_null() || holder.at("incarnation") != writer))
    return true;
  // A rollback has the sequence number of the version that it undoes.
  const VersionComparison comparison = compare_with_engine(status, writer, entry.sequence());
  return comparison == VersionComparison::kOutdated ||
         (comparison == VersionComparison::kCurrent && entry.kind != StoreEntry::kRollback);
}

}  // namespace

void StoreFollower::require_readable(const Store& store, bool may_hold_checkpoints) {
  try {
    store.objects().require_bucket();
    if (store.entries().empty() && !may_hold_checkpoints) store.require_no_checkpoints();
  } catch (const PermanentStoreError&) {
    throw;
  } catch (const Error& error) {
    check_interrupt();
    log::warning("the engine starts without the store: ", error.what());
  }
}

void StoreFollower::start(std::shared_ptr<Coordinator> coordinator, int64_t bytes,
                          std::vector<Json> engines) {
  updater_.emplace(store_, std::move(coordinator), timeout_);
  engines_at_start_ = std::move(engines);
  const double interval = std::clamp(static_cast<double>(bytes) / kHashedPerSecond,
                                     kShortestListingPause, kLongestListingPause);
  std::unique_lock lock(mutex_);
  last_listed_ = Clock::now();
  lock.unlock();
  listing_ = std::jthread([this, interval] { keep_listing(interval); });
  updating_ = std::jthread([this] { keep_updating(); });
}

void StoreFollower::stop(const std::function<void()>& close_engine) {
  std::unique_lock lock(mutex_);
  is_stopping_ = true;
  changed_.notify_all();
  lock.unlock();
  // An interrupt before this would keep the update from resuming the engine.
  if (close_engine) close_engine();
  stopped_.raise();
  listing_ = {};
  updating_ = {};
  updater_.reset();
}

void StoreFollower::set_error(std::string& known, const std::string& error) const {
  if (std::exchange(known, error) != error && !error.empty() && !is_stopping_) log::warning(error);
}

void StoreFollower::keep_listing(double interval) {
  const Interrupt::Scope scope(&stopped_);
  Clock::time_point last_news = Clock::now();
  for (std::unique_lock lock(mutex_); !is_stopping_;) {
    lock.unlock();
    std::vector<StoreEntry> entries;
    std::string error;
    try {
      entries = store_->entries();
    } catch (const std::exception& cause) {
      error = cause.what();
    }
    lock.lock();
    last_listed_ = Clock::now();
    if (error.empty() && entries.empty() && !entries_.empty())
      error = cat(store_->shown(), " no longer holds any version");
    set_error(listing_error_, error);
    if (!entries.empty() && (entries_.empty() || entries_.back() < entries.back())) {
      entries_ = std::move(entries);
      last_news = Clock::now();
      changed_.notify_all();
    }
    const double pause =
        std::clamp(kPausePerIdleSecond * seconds_since(last_news),
                   error.empty() ? interval : kLongestListingPause, kListingPauseWhenIdle);
    changed_.wait_until(lock, after(pause).time(), [&] { return is_stopping_; });
  }
}

void StoreFollower::keep_updating() {
  const Interrupt::Scope scope(&stopped_);
  double pause = kFirstUpdatePause;
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(
        lock, [&] { return is_stopping_ || (!entries_.empty() && handled_ < entries_.back()); });
    if (is_stopping_) return;
    const StoreEntry entry = entries_.back();
    awaited_step_.reset();
    lock.unlock();
    std::string error;
    bool is_handled = false;
    try {
      is_handled = serve(entry);
    } catch (const std::exception& cause) {
      error = cause.what();
    }
    lock.lock();
    if (is_handled) {
      handled_ = entry;
      awaited_step_.reset();
      update_error_.clear();
      pause = kFirstUpdatePause;
      continue;
    }
    const std::string version = awaited_step_ ? cat("step ", *awaited_step_) : "the newest version";
    set_error(
        update_error_,
        error.empty() ? "" : cat("cannot serve ", version, " of ", store_->shown(), ": ", error));
    changed_.wait_until(lock, after(pause).time(),
                        [&] { return is_stopping_ || entry < entries_.back(); });
    if (!error.empty()) pause = std::min(2 * pause, kLongestUpdatePause);
  }
}

bool StoreFollower::serve(const StoreEntry& entry) {
  const Json status = updater_->engine_status();
  if (is_overtaken(entry, status)) return true;
  // The writer is still connected to the engine, and will send the version itself unless it dies.
  if (status.at("trainer_connected") == true) return false;
  const Json& served = status.at("version_id");
  if (first_try_.first != entry) first_try_ = {entry, served};
  if (served != first_try_.second && !served.is_null() && status["order"].at("overrides") > 0)
    return true;  // a push or a rollback has come since
  const VersionRecord record = store_->record_of(entry);
  const std::string id = record.version.id();
  std::unique_lock lock(mutex_);
  awaited_step_ = record.version.step;
  lock.unlock();
  if (updater_->engine_status().at("version_id") != served) return false;
  if (served == id && status.at("state") != "broken") return true;
  if (entry.kind == StoreEntry::kRollback && updater_->roll_back_to(record, status)) return true;
  // A relay that starts neither undoes a rollback of its engines, nor swaps them again.
  bool only_holds = false;
  for (const Json& engine : engines_at_start_) {
    const Json& undone = engine.at("rolled_back");
    if (!undone.is_null() && undone.at("version_id") == id) return true;
    only_holds |= engine.at("version_id") == id;
  }
  updater_->update(record, status, only_holds);
  engines_at_start_.clear();
  return true;
}

Json StoreFollower::status() const {
  const std::lock_guard lock(mutex_);
  // A rollback takes the place of the version that it undoes.
  const auto behind = std::ranges::count_if(entries_, [&](const StoreEntry& entry) {
    return handled_ < entry &&
           (entry.kind != StoreEntry::kRollback || (handled_ && handled_->key == entry.key));
  });
  std::string error = update_error_.empty() ? listing_error_ : update_error_;
  // A call to a URL is tried again for long, and one to a network file system may hang.
  if (error.empty() && seconds_since(last_listed_) > kLongestSilence)
    error = cat(store_->shown(), " does not answer");
  return {{"store", store_->shown()},      {"behind", behind > 0 || !error.empty()},
          {"versions_behind", behind},     {"is_empty", entries_.empty()},
          {"awaited_step", awaited_step_}, {"error", error.empty() ? Json() : Json(error)}};
}

}  // namespace weightsync::server_side
