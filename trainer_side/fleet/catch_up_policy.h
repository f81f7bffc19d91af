// Decides which engines get a version by a catch-up, from the statuses that they have given. It has
// no threads and makes no calls.
//
// An engine that restarts forgets all that it knew. So this remembers every later version that an
// engine has shown, and hands out no version which one of those has replaced.
#pragma once

#include <map>
#include <set>

#include "sync/protocol/version.h"
#include "sync/protocol/version_order.h"

namespace weightsync::trainer_side {

/// What an engine has answered to `watch`.
struct EngineState {
  std::string instance;
  /// Of its last commit, or of a later trainer that has taken it over. It is on our own clock, and
  /// never later than the truth.
  VersionOrder order;
  std::string version_id;  // empty if it serves none
  std::string digest;
  bool is_broken = false;
  bool gets_our_versions = false;  // over a session that has sent it some
  std::set<std::string> fenced;    // trainers

  /// `asked` is our own clock when the call began.
  static EngineState from(const Json& answer, double asked);
};

/// The version that a trainer or a relay has for engines that lack it.
struct OfferedVersion {
  Version version;
  VersionOrder order;
  bool was_committed = false;  // by any engine
};

class CatchUpPolicy {
 public:
  void note(const std::string& url, const EngineState& state);
  /// The engine has not answered.
  void note_silence(const std::string& url) { states_.erase(url); }
  /// The engine is no longer listed, and may belong to another trainer from now on.
  void forget(const std::string& url);

  /// The engines that are to get the version. `lease_lapsed` says that a rollback since the last
  /// call may not have waited for us.
  std::vector<std::string> behind(const OfferedVersion& offered, bool lease_lapsed);
  /// Whether an engine has shown something that follows this place.
  bool is_replaced(const VersionOrder& order) const;

 private:
  struct LatestSeen {
    std::string instance;
    VersionOrder order;
    /// On any instance. These need no clock, so they also hold for a trainer that was made only a
    /// call's latency before its successor.
    std::set<std::string> fenced;
  };

  std::map<std::string, EngineState> states_;      // by URL, of those that have answered
  std::map<std::string, LatestSeen> latest_seen_;  // by URL
  std::map<std::string, VersionOrder> overrides_;  // the last push or rollback, by trainer
  std::string offered_;                            // the version's id
  bool was_served_ = false;                        // by any engine, at the last call
  bool is_in_doubt_ = false;
};

}  // namespace weightsync::trainer_side
