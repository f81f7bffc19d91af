// Keeps an engine at the newest version of a store.
#pragma once

#include <condition_variable>

#include "server_side/follow/store_update.h"

namespace weightsync::server_side {

/// Runs on worker 0. One thread lists the store, and another updates the engine, so that the status
/// stays current during a long update.
///
/// An entry is *handled* once it has been served, or passed over because a trainer or a push has
/// given the engine that version or a later one. Only an entry that follows the handled one is
/// served. So a stale listing never takes the engine back, and a push or a rollback on the engine
/// lasts until the store's next version.
class StoreFollower {
 public:
  StoreFollower(std::shared_ptr<const Store> store, double timeout)
      : store_(std::move(store)), timeout_(timeout) {}
  ~StoreFollower() { stop(); }
  StoreFollower(const StoreFollower&) = delete;
  StoreFollower& operator=(const StoreFollower&) = delete;

  /// Throws if the store can never be read, as with wrong credentials. It may be empty or down.
  static void require_readable(const Store& store, bool may_hold_checkpoints = false);

  /// `bytes` is the model's size. For a relay, `engines` has the statuses of its engines.
  void start(std::shared_ptr<Coordinator> coordinator, int64_t bytes, std::vector<Json> engines);
  /// Runs `close_engine`, which must fail the update in progress, and waits for both threads.
  void stop(const std::function<void()>& close_engine = nullptr);

  /// Returns the "follow" object of the engine's status. Any thread may call it.
  Json status() const;

 private:
  void keep_listing(double interval);
  void keep_updating();
  /// Returns whether the entry is handled now.
  bool serve(const StoreEntry& entry);
  /// Needs `mutex_`. Logs an error that is new.
  void set_error(std::string& known, const std::string& error) const;

  const std::shared_ptr<const Store> store_;
  const double timeout_;
  std::optional<StoreUpdater> updater_;  // it and the next two are for the updating thread
  std::vector<Json> engines_at_start_;
  /// The entry that is being tried, and the id of the version that was served at the first try.
  std::pair<std::optional<StoreEntry>, Json> first_try_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool is_stopping_ = false;
  std::vector<StoreEntry> entries_;  // of the listing that has the newest entry
  std::optional<StoreEntry> handled_;
  std::optional<int64_t> awaited_step_;
  Clock::time_point last_listed_ = Clock::now();
  std::string listing_error_;
  std::string update_error_;

  Interrupt stopped_;
  std::jthread listing_;
  std::jthread updating_;
};

}  // namespace weightsync::server_side
