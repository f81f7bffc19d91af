// Brings an engine to one version of a store, through the coordinator's usual steps.
#pragma once

#include "server_side/coordinator/coordinator.h"
#include "sync/delivery/link_deadlines.h"

namespace weightsync::server_side {

/// Acts as a push that the workers read by themselves. So it never fences a trainer, and is refused
/// while a live trainer holds the engine. One thread at a time may use it.
class StoreUpdater {
 public:
  StoreUpdater(std::shared_ptr<const Store> store, std::shared_ptr<Coordinator> coordinator,
               double timeout);

  Json engine_status() const { return ask(control_, calls::kStatus, {}, after(timeout_)); }
  /// Goes from what the engine serves, or else from the anchor, to the record's version in one
  /// swap. `status` is the engine's. With `only_holds`, a relay takes a version that its engines
  /// have already.
  void update(const VersionRecord& record, const Json& status, bool only_holds);
  /// Goes back to the version from the engine's own memory. Returns false if that cannot be done.
  bool roll_back_to(const VersionRecord& record, const Json& status);

 private:
  /// What is the same for an anchor and the deltas after it.
  struct Plan {
    std::string anchor;
    std::shared_ptr<const AnchorIndex> index;
    PlannedEngine engine;
  };
  /// After the anchor has failed, it is not read again for ten times as long as that try took.
  struct FailedAnchor {
    std::string key;
    Deadline until;
    Error cause;
  };

  void plan_for_anchor(const std::string& anchor);
  /// Opens a session, and returns whether the workers have staged the version.
  bool stage(const VersionRecord& record, const Credentials& credentials, StoreReadRequest read);
  void stage_from_anchor(const VersionRecord& record, const Credentials& credentials);
  UpdateRequest request_for(const VersionRecord& record) const;
  /// Runs a call of the session, for as long as the engine makes progress.
  void while_progressing(const std::function<void(Deadline)>& call);

  const std::shared_ptr<const Store> store_;
  const std::shared_ptr<Coordinator> coordinator_;
  const Control control_;
  const double timeout_;
  const std::string sender_ = random_key();
  SingleRankGroup single_rank_;
  SocketGroup socket_group_{single_rank_, after(1)};
  EngineLink link_;  // only its control and its session are set
  std::optional<Plan> plan_;
  std::optional<FailedAnchor> failed_anchor_;
  bool wants_full_ = false;  // as in the answer to the last commit
};

}  // namespace weightsync::server_side
