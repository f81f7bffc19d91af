// The engines of one publisher, and its link to each.
#pragma once

#include <list>

#include "trainer_side/fleet/transaction.h"

namespace weightsync::trainer_side {

/// What the engines are to take, and from where.
struct PlanRequest {
  std::string key;  // which changes with anything that `fit` depends on
  /// As schema_for.
  std::function<SharedSchema(std::span<PlannedEngine* const>)> fit;
  Device device;
  std::string devices_hash;
};
/// `global` must outlive it.
PlanRequest plan_request_for(const GlobalModel& global, const Encoding& encoding);
/// Of a version that has been captured already, whose form no engine can change.
PlanRequest plan_request_for(const SharedSchema& schema, Device device);

/// What an engine has said of itself.
struct HealthReport {
  Clock::time_point asked;
  bool is_linked = false;  // to this publisher
};

/// Every rank has one, and makes the same calls on it, one at a time. While a courier is out, only
/// const ones. Errors begin with an engine's name.
class Fleet {
 public:
  struct Options {
    std::string transport;
    Credentials credentials;
    Requirement requirement;
    bool on_one_host = true;  // of the ranks
    /// Engines that have no link, and count as present.
    size_t others = 0;
    /// The latest of the engine with that name, if this rank has any.
    std::function<std::optional<HealthReport>(const std::string&)> health;
    std::optional<bool> delta = false;    // as the publisher's
    std::function<void()> before_commit;  // as in UpdateTransaction::Participants
  };
  Fleet(std::vector<Engine> engines, Options options);

  bool empty() const { return links_.empty(); }
  bool has_a_loader() const;
  bool sends_by_kernel() const;
  const Credentials& credentials() const { return options_.credentials; }
  /// For a relay, before `connect`: the next version is sent in that trainer's or push's name.
  void act_for(const Credentials& credentials);
  /// Those that are reached by a URL, in order.
  std::vector<std::string> urls() const;
  /// Makes these the ones. `drop_lost_links` must follow.
  void relist(std::vector<Engine> engines);

  /// Whether a connection of this rank's has ended.
  bool has_lost_a_link() const;
  /// Whether an engine that was absent may be able to take part again.
  bool has_recovered_engine() const;
  /// Collective. Ends each link that any rank has lost. Returns those of the `pooled` snapshots
  /// that their engines may be serving, which must never be written again.
  std::vector<uint64_t> drop_lost_links(Group& group, const std::vector<uint64_t>& pooled);

  /// Collective. Plans the cargo for every engine, and connects to those that have no link. Throws
  /// unless enough are there. Each step may take `timeout` seconds.
  void connect(Group& group, const PlanRequest& request, double timeout);
  bool is_planned_for(const PlanRequest& request) const;
  /// The form that the engines took when last heard from, if they fit the cargo, and else its own.
  SharedSchema schema(const PlanRequest& request) const;
  Placement placement() const;
  /// The highest of the links'.
  double densest_delta() const;

  /// Refuses tensors whose values differ, if too many engines tie them.
  void require_equal_tied(const Captured& captured) const;
  /// Who takes part in a version, as of the last `connect`.
  UpdateTransaction::Participants participants();

  /// Has the engines free what they keep for the next version.
  void release(Deadline deadline);
  /// Ends this publisher's claim on the engines.
  void leave();
  void disconnect();

 private:
  size_t listed() const;
  /// Of links that reach one receiver, all but the first are aliases, and are left out of all else.
  void find_aliases();
  size_t required() const { return options_.requirement.of(listed()); }
  std::vector<EngineFailure> absences() const;
  void require_enough(const std::vector<EngineFailure>& absent) const;
  std::vector<Link*> present();
  bool is_lost(const Link& link) const;
  bool has_answered(const Link& link) const;

  /// These two are collective. This one returns whether any has answered.
  bool hear_from(Group& group, const std::vector<Link*>& links, const PlanRequest& request,
                 double timeout);
  void handshake_with(Group& group, Link& link, const PlanRequest& request, Deadline deadline);
  /// A trainer that a newer one has replaced on any engine takes no further engine.
  void yield_to_newer_trainer(const std::vector<Link*>& connected);
  void plan(const PlanRequest& request);
  void plan_one_by_one(const PlanRequest& request);
  void tell(const std::string& call, Deadline deadline);

  Options options_;
  std::list<Link> links_;
  SharedSchema schema_;
  std::string planned_for_;  // the key of the cargo that has that form
  std::string devices_hash_;
};

}  // namespace weightsync::trainer_side
