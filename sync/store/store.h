// The versions in a store: listing and reading their records, pruning, and rolling back.
#pragma once

#include <mutex>

#include "sync/store/format.h"
#include "sync/store/objects.h"

namespace weightsync {

/// Every method is thread-safe.
class Store {
 public:
  explicit Store(std::shared_ptr<ObjectStorage> objects) : objects_(std::move(objects)) {}

  ObjectStorage& objects() const { return *objects_; }
  const std::string& shown() const { return objects_->shown(); }

  /// Returns the visible versions, from the oldest to the newest.
  std::vector<StoreEntry> entries() const;
  /// Likewise, but throws if the store does not exist or has no version.
  std::vector<StoreEntry> require_entries() const;
  VersionRecord record_of(const StoreEntry& entry) const;
  /// The last index is cached.
  std::shared_ptr<const AnchorIndex> index_of(const std::string& anchor) const;

  /// Throws PermanentStoreError if the location is no store, and holds a model or a run's
  /// checkpoints.
  void require_no_checkpoints() const;
  /// Throws if the entry is of another run, or has a newer format.
  void require_same_run(const StoreEntry& entry, const std::string& run_id) const;
  /// Removes what the last `keep_last` of `entries` do not need.
  void prune(const std::vector<StoreEntry>& entries, int64_t keep_last) const;
  /// Makes the version before the newest one the version to serve, and returns it.
  Version roll_back() const;

 private:
  std::shared_ptr<ObjectStorage> objects_;
  mutable std::mutex mutex_;
  mutable std::pair<std::string, std::shared_ptr<const AnchorIndex>> cached_index_;
};

/// These return whether the names in a location, or a folder on this host, are those of a store
/// that has had a version.
bool is_store_listing(const std::vector<std::string>& names);
bool is_store_folder(const Path& folder);

}  // namespace weightsync
