// The engines with receivers that one trainer or relay sends to, and the link to each.
#pragma once

#include <list>

#include "sync/delivery/transaction.h"

namespace weightsync {

/// What is to be sent to the engines, and from which devices.
struct PlanRequest {
  std::string key;  // changes whenever anything that `fit` depends on changes
  /// Sets the engines' name matches, and returns the tensors that they all take. Throws
  /// EngineMismatch.
  std::function<SharedTensors(std::span<PlannedEngine* const>)> fit;
  Device device;
  std::string devices_hash;
};
/// Returns the request for a version that is already captured, so that its tensors are fixed.
PlanRequest plan_request_for(const SharedTensors& tensors, Device device);

/// The result of the latest successful poll of an engine.
struct HealthReport {
  Clock::time_point asked;
  bool is_linked = false;  // whether the engine has a session with this sender
};

/// Connects to the engines and keeps their plans. Every rank has a Fleet, and makes the same calls
/// on it, one at a time. While an UpdateTransaction is under way, only const methods may be called.
/// Error messages begin with an engine's name.
///
/// Each link is in one of these states:
///   connected     It has senders.
///   disconnected  It has no senders. The next `connect` shakes hands again.
///   absent        `absence` says why it misses the next version. `connect` tries it again.
///   alias         It reaches the same receiver as an earlier link, and is not counted.
class Fleet {
 public:
  struct Options {
    std::string transport;
    Credentials credentials;
    Requirement requirement;
    bool on_one_host = true;  // whether all ranks are on one host
    /// The number of engines that have no link (stock engines and sinks). They count as present.
    size_t others = 0;
    /// Returns the latest report on the named engine, if this rank has one.
    std::function<std::optional<HealthReport>(const std::string&)> health;
    std::optional<bool> delta = false;    // if unset, deltas are used where they are faster
    std::function<void()> before_commit;  // as in UpdateTransaction::Participants
    Locality locality = own_locality();
    std::optional<bool> fan_out = false;  // as FanOutPolicy::setting
  };
  Fleet(std::vector<EngineHandle> engines, Options options);

  bool empty() const { return links_.empty(); }
  bool has_a_loader() const;
  bool sends_by_kernel() const;
  /// Whether no engine would lose anything by receiving a version that is then refused.
  bool is_refusal_harmless() const;
  const Credentials& credentials() const { return options_.credentials; }
  /// For a relay, before `connect`: sends the next version under a trainer's or a push's
  /// credentials.
  void act_for(const Credentials& credentials);
  /// Returns the sorted URLs of the engines that have one.
  std::vector<std::string> urls() const;
  /// Replaces the engines that have URLs. `drop_lost_links` must be called next.
  void relist(std::vector<EngineHandle> engines);

  /// Returns whether any of this rank's connections has ended.
  bool has_lost_a_link() const;
  /// Whether an engine that was absent may be able to take part again.
  bool has_recovered_engine() const;
  /// Collective. Closes each link that any rank has lost. Returns the ids in `pooled` of the
  /// snapshots that those engines may still be serving, which must never be written again.
  std::vector<uint64_t> drop_lost_links(Group& group, const std::vector<uint64_t>& pooled);

  /// Collective. Plans the request for every engine, and connects to those that are not connected.
  /// Throws unless enough engines are present. Each step may take `timeout` seconds.
  void connect(Group& group, const PlanRequest& request, double timeout);
  bool is_planned_for(const PlanRequest& request) const;
  /// Returns the tensors for the engines' last known slots. If those do not fit the request,
  /// returns the model's own tensors.
  SharedTensors tensors(const PlanRequest& request) const;
  Placement placement() const;
  /// Absent engines count too, so that an outage does not change the result.
  Colocation colocation() const;
  /// Returns the highest `densest_delta` of the links that are not absent.
  double densest_delta() const;

  /// Throws if too many engines tie tensors whose values differ in this version.
  void require_equal_tied(const HeldVersion& held) const;
  /// Returns the engines that take part in the next version, as of the last `connect`.
  UpdateTransaction::Participants participants();

  /// Tells the engines to free the memory that they keep for the next version.
  void release(Deadline deadline);
  /// Ends this sender's claim on the engines.
  void leave();
  void disconnect();

 private:
  size_t listed() const;
  /// Among links that reach the same receiver, marks all but the first as aliases.
  void find_aliases();
  size_t required() const { return options_.requirement.of(listed()); }
  std::vector<EngineFailure> absences() const;
  void require_enough(const std::vector<EngineFailure>& absent) const;
  std::vector<EngineLink*> present();
  bool is_lost(const EngineLink& link) const;
  bool has_answered(const EngineLink& link) const;

  /// Collective. Fetches the slots of these engines. Returns whether any of them is now present.
  bool fetch_slots(Group& group, const std::vector<EngineLink*>& links, const PlanRequest& request,
                   double timeout);
  /// Collective.
  void handshake_with(Group& group, EngineLink& link, const PlanRequest& request,
                      Deadline deadline);
  /// Once a newer trainer has replaced this one on any engine, this one gives up the engines that
  /// it has just connected to, unless it held them before.
  void yield_to_newer_trainer(const std::vector<EngineLink*>& connected);
  FanOutPolicy fan_out_policy() const;
  void plan(const PlanRequest& request);
  void plan_one_by_one(const PlanRequest& request);
  void notify_engines(const std::function<void(const Control&)>& call);

  Options options_;
  std::list<EngineLink> links_;
  SharedTensors tensors_;
  std::string planned_for_;  // the key of the request that `tensors_` was made for
  std::string devices_hash_;
  std::vector<Locality> rank_localities_;  // known from the first handshake on
};

}  // namespace weightsync
