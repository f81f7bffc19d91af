// Delivers a publisher's versions to the engines that have receivers.
#pragma once

#include "sync/delivery/withdrawal.h"
#include "trainer_side/delivery_queue.h"
#include "trainer_side/engine_discovery.h"

namespace weightsync::trainer_side {

/// Keeps the Fleet in repair between versions, and starts an UpdateTransaction for each version.
/// Its methods run on the publisher's thread. The DeliveryQueue and the CatchUp each have a thread
/// and a socket group of their own.
///
/// Invariant: the fleet's links change only while no delivery is under way.
class FleetConsumer final : public Consumer {
 public:
  /// Collective. `group`, `options` and `pool` must outlive this object.
  FleetConsumer(Group& group, const PublisherOptions& options, EngineList list,
                const std::string& incarnation, bool on_one_host, SnapshotPool& pool);

  bool has_receivers() const { return !fleet_.empty() || list_can_change_; }
  /// Whether a version may be queued behind the one that is being delivered.
  bool may_queue() const { return options_.backlog == Backlog::kSkip && !fleet_.sends_by_kernel(); }
  /// Call it only while no delivery is under way.
  bool is_refusal_harmless() const { return fleet_.is_refusal_harmless(); }
  /// On rank 0, lists the user's engines again, and notes a change in `status`.
  void list_again(RankStatus& status);
  /// Collective. Acts on what the ranks have found. No delivery may be under way if they found any.
  void repair(const RankStatus::FleetChanges& changes);
  bool is_planned_for(const GlobalModel& global) const;

  /// Collective. Connects to the engines. Throws unless enough are present.
  void connect(const GlobalModel& global);
  /// Sets the call's schema and placement, for the engines' last known slots.
  void plan(PublishCall& call) const;

  /// Returns this rank's plan for a snapshot that holds only its own outputs.
  CapturePlan own_plan(const GlobalModel& global, const SharedSchema& schema) const;

  /// Collective. Starts offering each delivered version to engines that restart.
  void begin_catching_up();
  /// While the result lives, a capture may reuse the snapshot that is offered for catch-up.
  std::optional<Withdrawal> withdraw_for(const PublishCall& call);
  /// Stops offering the last version, which ends that lease on its snapshot.
  void withdraw();
  /// Lets no further catch-up begin. With `cancels`, it also fails every delivery.
  void stop(bool cancels);

  CaptureRequest request(const PublishCall& call) override;
  void check(const PublishCall& call, const HeldVersion& captured) const override;
  void take(const PublishCall& call, std::shared_ptr<const HeldVersion> captured) override;
  void preview(const GlobalModel& global, Preview& preview) override;
  void add_status(RankStatus& status) const override;
  void wait() override { queue_.wait(); }
  void release() override { fleet_.release(after(options_.timeout)); }
  void disconnect(bool leaves) override;

 private:
  /// `global` must outlive the request.
  PlanRequest plan_request(const GlobalModel& global) const;
  SharedSchema schema_for_engines(const GlobalModel& global) const;
  Colocation colocation() const;
  Json adapter_for_loaders(const VersionSchema& schema);

  Group& group_;
  const PublisherOptions& options_;
  SnapshotPool& pool_;
  const bool list_can_change_;  // whether the user may list other engines later
  const bool has_sinks_;        // whether other engines take whole tensors
  const std::shared_ptr<HealthMonitor> monitor_;
  std::vector<std::string> listed_;  // by the last `list_again`
  Fleet fleet_;
  std::unique_ptr<CatchUp> catch_up_;
  DeliveryQueue queue_;  // declared last, because its thread uses the other members
};

}  // namespace weightsync::trainer_side
