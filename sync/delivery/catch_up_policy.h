// Decides which engines get a version through a catch-up, from the states that they have reported.
// The policy has no threads and makes no calls.
//
// An engine forgets its history when it restarts. So the policy remembers the latest version that
// each engine has reported, and never hands out a version that one of those has replaced.
#pragma once

#include <map>
#include <set>

#include "sync/protocol/version.h"
#include "sync/protocol/version_order.h"

namespace weightsync {

/// What an engine has answered to `watch`.
struct EngineState {
  std::string instance;
  /// The place of the engine's last commit, or of a later trainer that has taken the engine over.
  /// Its time is translated to our clock, and errs on the early side.
  VersionOrder order;
  std::string version_id;  // empty if it serves none
  std::string digest;
  bool is_broken = false;
  bool gets_our_versions = false;  // whether it has a session that has carried our versions
  std::set<std::string> fenced;    // incarnations of trainers that have been replaced

  /// Parses the answer. `asked` is the reading of our own clock when the call began.
  static EngineState from(const Json& answer, double asked);
};

/// The version that a trainer or a relay has for engines that lack it.
struct OfferedVersion {
  Version version;
  VersionOrder order;
  bool was_committed = false;  // whether any engine has committed it
};

class CatchUpPolicy {
 public:
  void note(const std::string& url, const EngineState& state);
  /// Records that the engine has not answered.
  void note_silence(const std::string& url) { states_.erase(url); }
  /// Forgets an engine that is no longer listed, and may belong to another trainer from now on.
  void forget(const std::string& url);

  /// Returns the URLs of the engines that should get the version. `lease_lapsed` means that our
  /// watch lease ran out since the last call, so that we may have missed a rollback.
  std::vector<std::string> behind(const OfferedVersion& offered, bool lease_lapsed);
  /// Returns the URLs of the engines that serve the version.
  std::vector<std::string> serving(const Version& version) const;
  /// Returns whether any engine has reported something later than `order`.
  bool is_replaced(const VersionOrder& order) const;

 private:
  std::map<std::string, EngineState> states_;  // by URL, for the engines that answered
  /// By URL: the latest `order`, the `instance` that reported it, and the trainers that any
  /// instance has fenced. That list needs no clock, so it also works for a trainer that started
  /// less than a call's latency before its successor.
  std::map<std::string, EngineState> latest_seen_;
  std::map<std::string, VersionOrder> overrides_;  // the last push or rollback, by trainer
  std::string offered_;                            // the id of the offered version
  bool was_served_ = false;                        // whether any engine served it at the last call
  /// Whether the offered version may have been rolled back unseen.
  bool is_in_doubt_ = false;
};

}  // namespace weightsync
