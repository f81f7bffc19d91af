// The trainer's side of weightsync. Every rank makes the same calls, from one thread at a time.
#pragma once

#include "trainer_side/background_jobs.h"
#include "trainer_side/fleet/catch_up.h"
#include "trainer_side/gathered/delivery.h"
#include "trainer_side/options.h"
#include "trainer_side/preview.h"

namespace weightsync::trainer_side {

class Publisher {
 public:
  /// Connects, and refuses a model that does not fit the engines.
  Publisher(std::shared_ptr<Group> group, const Describe& describe, PublisherOptions options);
  /// Finishes pending work, with no collective on the trainer's group.
  ~Publisher() = default;
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;

  /// These return once the model is captured, or on a GPU once that is queued. They throw an
  /// earlier failure that no wait reported.
  /// With no `save`, the policy decides.
  std::shared_ptr<Update> publish(const Describe& describe, int64_t step, std::optional<bool> save,
                                  const SaveArgs& save_args = {});
  std::shared_ptr<Update> save(const Describe& describe, int64_t step,
                               const SaveArgs& save_args = {});
  /// Saves the last call's step, unless that is done. If the model has changed since that call, no
  /// one knows its step: it is then saved as "final", not to be resumed, and this returns false.
  bool save_final(const Describe& describe, SaveArgs save_args);

  /// Waits for deliveries, and refuses what `publish` would before it reads any value.
  Preview preview(const Describe& describe);

  /// Finishes pending work, and frees the memory that both sides keep for the next version.
  void release();

  /// Finishes pending work, and throws a failure that no wait reported. Unless `collective`, that
  /// is judged on this rank alone.
  void close(bool collective);
  /// Gives deliveries up, so that `close` waits for saves alone.
  void cancel();

 private:
  /// Where versions in one form are captured.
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
    Captured version;  // with no snapshot, and with no order if the model was not captured
    std::string layout_hash;
  };

  void connect(const GlobalModel& global);
  void begin_catching_up();
  void in_step(const std::function<void()>& call);
  std::shared_ptr<Update> run(Call call);
  void capture_and_start(Call& call, const std::shared_ptr<Update>& update);
  bool may_queue(const Call& call) const;
  GlobalModel open_call(Call& call);
  /// Collective, with no delivery under way.
  void mend_fleet(uint64_t faults, const std::vector<std::string>& urls);
  bool has_receivers() const { return !fleet_->empty() || can_change_; }
  bool has_engines() const { return has_receivers() || !turns_.empty(); }
  Flags flags();
  /// On rank 0: the engines that the user lists now. It notes in `flags` if they are others.
  std::vector<std::string> list_anew(Flags& flags);
  SharedSchema schema_to_store(const Model& model, const SharedSchema& sent);
  /// The rest are collective. `saves` is of the model that is published.
  Captures capture(const GlobalModel& global, const Call& call, bool delivers, bool saves,
                   Update& update);
  CaptureAttempt capture_into(CaptureTarget& store, const GlobalModel& global,
                              const SharedSchema& schema, Placement placement, bool is_read,
                              Captures& captures, const DeltaRequest& delta_request = {});
  CaptureAttempt attempt(SnapshotPool& pool, const GlobalModel& global, const SharedSchema& schema,
                         Placement placement, Captures& captures,
                         const DeltaRequest& delta_request);
  /// `global` is filled, and must live until the save has begun.
  void capture_export(const Call& call, GlobalModel& global, Captures& captures);
  Json notes_on(const VersionSchema& schema);
  void deliver(const GlobalModel& global, const BackgroundJobs::Job& job, CaptureAttempt sent,
               bool is_queued);
  void start_save(const BackgroundJobs::Job& job, CaptureAttempt saved, SaveArgs save_args,
                  bool with_state);
  bool is_as_last_captured(const Describe& describe);

  const std::shared_ptr<Group> trainer_;
  /// For the caller's thread: the trainer's group, unless that would wait for its GPU.
  std::shared_ptr<Group> group_;
  PublisherOptions options_;
  std::string incarnation_;
  uint64_t sequence_ = 0;
  bool closed_ = false;
  bool out_of_step_ = false;

  GlobalModelCache model_cache_;
  GlobalModelCache export_model_cache_;  // of the model that an export of another kind describes
  std::pair<SharedSchema, SharedSchema>
      schemas_;  // one that was sent, and what is stored beside it
  SocketGroup capture_group_;
  Capturers capturers_;
  std::string devices_hash_;
  CaptureTarget main_;
  CaptureTarget recast_;  // for checkpoints that cannot share a snapshot with a delivery
  Saver saver_;
  std::optional<LastCall> last_;
  GatheredDelivery turns_;
  bool can_change_ = false;  // the list of engines
  std::shared_ptr<HealthMonitor> monitor_;
  std::unique_ptr<Fleet> fleet_;
  std::unique_ptr<CatchUp> catch_up_;
  BackgroundJobs background_;  // last, as its jobs use the others
};

}  // namespace weightsync::trainer_side
