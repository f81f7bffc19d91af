// The trainer's side of weightsync. docs/architecture.md follows one publish through it.
#pragma once

#include "sync/delivery/catch_up.h"
#include "trainer_side/background_jobs.h"
#include "trainer_side/decisions.h"
#include "trainer_side/gathered/delivery.h"
#include "trainer_side/options.h"
#include "trainer_side/preview.h"

namespace weightsync::trainer_side {

/// Every rank makes the same calls, from one thread at a time.
///
/// States: open; out of step, after a collective has failed or one rank was interrupted; closed.
/// Only `close` works in the last two.
///
/// Threads: the caller's thread describes and captures the model, and is the only one that uses the
/// trainer's process group. BackgroundJobs delivers and saves, and CatchUp serves engines that have
/// restarted, each on threads and socket groups of their own.
///
/// Invariant: all ranks take the same branches, because each decision rests on the options, or on
/// the RankStatus that they have exchanged. An error is therefore thrown on all ranks alike.
class Publisher {
 public:
  /// Connects, and refuses a model that does not fit the engines.
  Publisher(std::shared_ptr<Group> group, const Describe& describe, PublisherOptions options);
  /// Finishes pending work, with no collective on the trainer's group.
  ~Publisher() = default;
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;

  /// `publish` and `save` return once the model is captured, or on a GPU once the capture is
  /// queued. They throw an earlier failure that no wait has reported. If `save` is not given, the
  /// checkpoint policy decides. `publish` also waits for the delivery if there is no snapshot, or
  /// if an engine is in this process or takes whole tensors.
  std::shared_ptr<Update> publish(const Describe& describe, int64_t step, std::optional<bool> save,
                                  const SaveArgs& save_args = {});
  std::shared_ptr<Update> save(const Describe& describe, int64_t step,
                               const SaveArgs& save_args = {});
  /// Saves the last call's step, unless that is done. If the model has changed since that call, its
  /// step is unknown. It is then saved as "final", not to be resumed, and this returns false.
  bool save_final(const Describe& describe, SaveArgs save_args);

  /// Waits for deliveries, and refuses what `publish` would before it reads any value.
  Preview preview(const Describe& describe);

  /// Finishes pending work, and frees the memory that both sides keep for the next version.
  void release();

  /// Finishes pending work, and throws a failure that no wait reported. Unless `collective`, only
  /// this rank's failures count.
  void close(bool collective);
  /// Cancels the deliveries, so that `close` waits only for saves.
  void cancel();

 private:
  /// The memory that versions of one schema are captured in.
  struct CaptureTarget {
    CaptureTarget(SocketGroup& socket_group, Capturers& capturers, int64_t bucket_bytes)
        : snapshots(socket_group, capturers),
          buckets(socket_group, capturers, bucket_bytes, snapshots.digest_reducer()) {}
    SnapshotPool snapshots;
    BucketedCapture buckets;
  };

  struct Call {
    CallHeader header;
    std::optional<bool> save;
    const Describe& describe;
    const SaveArgs& save_args;
    bool is_queued = false;  // behind a delivery that is under way
  };
  /// What `save_final` needs to know of the last call.
  struct LastCall {
    int64_t step = 0;
    Schedule::Due saved;
    std::shared_ptr<Update> update;
    HeldVersion version;  // has no snapshot, and no tensors if the model was not captured
    std::string layout_hash;
  };

  /// `global` must outlive the request.
  PlanRequest plan_request(const GlobalModel& global) const;
  void connect(const GlobalModel& global);
  void begin_catching_up();
  /// Runs a call, and notes whether its failure leaves the ranks out of step.
  void in_step(const std::function<void()>& call);
  std::shared_ptr<Update> run(Call call);
  void capture_and_start(Call& call, const std::shared_ptr<Update>& update);
  bool may_queue(const Call& call) const;
  GlobalModel open_call(Call& call);
  /// Collective. No delivery may be under way.
  void repair_fleet(const RankStatus::FleetChanges& changes, const std::vector<std::string>& urls);
  bool has_receivers() const { return !fleet_->empty() || list_can_change_; }
  bool has_engines() const { return has_receivers() || !gathered_.empty(); }
  RankStatus status();
  /// On rank 0, returns the engines that the user lists now, and notes a change in `status`.
  std::vector<std::string> list_engines_now(RankStatus& status);
  SharedSchema schema_to_store(const Model& model, const SharedSchema& sent);
  /// The methods below are collective.
  Captures capture(const GlobalModel& global, const Call& call, const CallDecision& decision,
                   Update& update);
  CaptureAttempt capture_into(CaptureTarget& target, const GlobalModel& global,
                              const SharedSchema& schema, Placement placement, bool needs_snapshot,
                              Captures& captures, const DeltaRequest& delta_request = {});
  CaptureAttempt capture_snapshot(SnapshotPool& pool, const GlobalModel& global,
                                  const SharedSchema& schema, Placement placement,
                                  Captures& captures, const DeltaRequest& delta_request);
  /// Captures an export that differs from the published model. `global` is filled, and must live
  /// until the save has begun.
  void capture_export(const Call& call, GlobalModel& global, Captures& captures);
  Json adapter_for_loaders(const VersionSchema& schema);
  void deliver(const GlobalModel& global, const BackgroundJobs::Job& job, CaptureAttempt sent,
               bool is_queued);
  void start_save(const BackgroundJobs::Job& job, CaptureAttempt saved, SaveArgs save_args,
                  bool with_state);
  bool is_as_last_captured(const Describe& describe);

  const std::shared_ptr<Group> trainer_;
  /// The group for the caller's thread: the trainer's, unless that would wait for the GPU.
  std::shared_ptr<Group> group_;
  PublisherOptions options_;
  std::string incarnation_;
  uint64_t sequence_ = 0;
  bool closed_ = false;
  bool out_of_step_ = false;

  GlobalModelCache model_cache_;
  GlobalModelCache export_model_cache_;  // for an export that differs from the published model
  /// The last schema that was sent, and the schema of its checkpoints.
  std::pair<SharedSchema, SharedSchema> schemas_;
  SocketGroup capture_group_;
  Capturers capturers_;
  std::string devices_hash_;
  CaptureTarget main_;
  CaptureTarget separate_;  // for checkpoints that cannot share a snapshot with a delivery
  Saver saver_;
  std::optional<LastCall> last_;
  GatheredDelivery gathered_;
  bool list_can_change_ = false;  // whether the user may list other engines later
  std::shared_ptr<HealthMonitor> monitor_;
  std::unique_ptr<Fleet> fleet_;
  std::unique_ptr<CatchUp> catch_up_;
  BackgroundJobs background_;  // declared last, because its jobs use the other members
};

}  // namespace weightsync::trainer_side
