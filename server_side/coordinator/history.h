// The versions that an engine has served, and the statistics of its updates. Thread-safe.
#pragma once

#include <mutex>
#include <optional>

#include "server_side/coordinator/engine_layout.h"
#include "sync/base/json.h"
#include "sync/protocol/messages.h"
#include "sync/protocol/version.h"
#include "sync/protocol/version_order.h"

namespace weightsync::server_side {

struct ServedVersion {
  Version version;
  std::shared_ptr<const EngineLayout> engine_layout;
  /// One digest for each tensor of the catalog, empty for an idle tensor. The whole list is empty
  /// if the trainer called the loader directly.
  Digests digests;
};

class History {
 public:
  enum Source : uint8_t { kTrainer, kPush, kRollback };

  /// Records a commit, whose answer is `done`.
  void note_commit(ServedVersion served, const VersionOrder& order, Source source,
                   const CommitAnswer& done, std::string_view transport);
  /// Records that a relay's engines have reached `order`. Returns whether the relay was behind it.
  bool advance_to(const VersionOrder& order);
  void note_staged(const Version& version, int64_t bytes, double seconds);
  void note_unstaged();
  void note_failure(const std::string& cause);
  /// Records that the previous version's memory is about to be reused or freed.
  void note_previous_gone();

  std::shared_ptr<const ServedVersion> served() const;
  /// Returns the previous version, or throws an error that says why the engine cannot roll back.
  std::shared_ptr<const ServedVersion> held_previous() const;
  /// Returns the answer to the commit of `version`, if that was the last commit.
  std::optional<CommitAnswer> outcome_of(const Version& version) const;
  /// The last commit's position in the version order, even if the weights are now invalid.
  VersionOrder order() const;

  /// Returns the history's part of the status of an engine that serves `current`.
  Json status(const std::optional<Version>& current);

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const ServedVersion> served_;
  std::string served_digest_;  // the digest of `served_`, computed on first use
  std::shared_ptr<const ServedVersion> previous_;
  bool holds_previous_ = false;
  std::optional<Version> staged_;
  VersionOrder order_;
  std::optional<Version> rolled_back_;  // the version that the last commit rolled back, if any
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
