// What an engine has been served, and how that went. Thread-safe.
#pragma once

#include <mutex>
#include <optional>

#include "sync/base/json.h"
#include "sync/protocol/version.h"
#include "sync/protocol/version_order.h"
#include "sync/tensor/layout.h"

namespace weightsync::server_side {

struct Catalog {
  Manifest tensors;
  Layout layout;
};

struct ServedVersion {
  Version version;
  std::shared_ptr<const Catalog> catalog;
  /// Of the catalog's tensors: empty for one that is idle, and none if a loader was fed directly.
  std::vector<std::string> digests;
};

class History {
 public:
  enum Source : uint8_t { kTrainer, kPush, kRollback };

  /// Adds the time to `done`. `holds_previous` if the weights that it replaces are still there.
  void note_commit(ServedVersion served, const VersionOrder& order, Source source,
                   bool holds_previous, Json& done);
  /// A relay's engines have come this far. Returns whether that is further than the relay.
  bool advance_to(const VersionOrder& order);
  void note_staged(const Version& version, int64_t bytes, double seconds);
  void note_unstaged();
  void note_failure(const std::string& cause);
  /// The memory of the previous version is about to be reused, or freed.
  void let_previous_go();

  std::shared_ptr<const ServedVersion> served() const;
  /// Throws why the engine cannot go back to it.
  std::shared_ptr<const ServedVersion> held_previous() const;
  /// What its commit has answered, or null unless that was the last.
  Json outcome_of(const Version& version) const;
  /// The place of the last commit, even if the weights have been spoilt since.
  VersionOrder order() const;

  /// Its part of the engine's status, for one that serves `current`.
  Json status(const std::optional<Version>& current);

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const ServedVersion> served_;
  std::string content_;  // its digest, once that has been asked for
  std::shared_ptr<const ServedVersion> previous_;
  bool holds_previous_ = false;
  std::optional<Version> staged_;
  VersionOrder order_;
  std::optional<Version> rolled_back_;  // by the last commit
  Json last_update_;
  std::string last_error_;

  int64_t versions_ = 0;
  int64_t rollbacks_ = 0;
  int64_t failures_ = 0;
  int64_t bytes_ = 0;
  double stage_seconds_ = 0;
  double pause_seconds_ = 0;
};

Json version_json(const std::optional<Version>& version);

}  // namespace weightsync::server_side
