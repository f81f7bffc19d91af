// The trainer's side of weightsync. docs/architecture.md follows one publish through it.
#pragma once

#include "trainer_side/decisions.h"
#include "trainer_side/fleet_consumer.h"
#include "trainer_side/pending_jobs.h"
#include "trainer_side/store/store_consumer.h"
#include "trainer_side/version_capturer.h"

namespace weightsync::trainer_side {

/// Every rank makes the same calls, from one thread at a time.
///
/// States: open; out of step, after a collective has failed or one rank was interrupted; closed.
/// Only `close` works in the last two.
///
/// Threads: the caller's thread describes and captures the model, and is the only one that uses the
/// trainer's process group. The consumers deliver and save on threads and socket groups of their
/// own.
///
/// Invariant: all ranks take the same branches, because each decision rests on the options, or on
/// the RankStatus that they have exchanged. An error is therefore thrown on all ranks alike.
class Publisher {
 public:
  /// Connects, and refuses a model that does not fit the engines.
  Publisher(std::shared_ptr<Group> group, const ModelSource& source, PublisherOptions options);
  /// Finishes pending work, with no collective on the trainer's group.
  ~Publisher() = default;
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;

  /// `publish` and `save` return once the model is captured, or on a GPU once the capture is
  /// queued. They throw an earlier failure that no wait has reported. If `save` is not given, the
  /// checkpoint policy decides. `publish` also waits for the delivery if there is no snapshot, or
  /// if an engine is in this process or takes whole tensors.
  std::shared_ptr<Update> publish(const ModelSource& source, int64_t step, std::optional<bool> save,
                                  const SaveArgs& save_args = {});
  std::shared_ptr<Update> save(const ModelSource& source, int64_t step,
                               const SaveArgs& save_args = {});
  /// Saves the last call's step, unless that is done. If the model has changed since that call, its
  /// step is unknown. It is then saved as "final", not to be resumed, and this returns false.
  bool save_final(const ModelSource& source, SaveArgs save_args);

  /// Waits for deliveries, and refuses what `publish` would before it reads any value.
  Preview preview(const ModelSource& source);

  /// Finishes pending work, and frees the memory that both sides keep for the next version.
  void release();

  /// Finishes pending work, and throws a failure that no wait reported. Unless `collective`, only
  /// this rank's failures count.
  void close(bool collective);
  /// Cancels the deliveries and the writes to the store, so that `close` waits only for saves.
  void cancel();

 private:
  /// What `save_final` needs to know of the last call.
  struct LastCall {
    int64_t step = 0;
    Schedule::SaveDecision saved;
    std::shared_ptr<Update> update;
    std::string layout_hash;
    SharedSchema schema;  // null if the published model was not captured
    SharedDigests digests;
  };

  /// In the order in which they are asked, and in which those of one part take a version.
  std::array<Consumer*, 4> consumers() { return {&*fleet_, &gathered_, &store_, &saver_}; }
  bool has_engines() const { return fleet_->has_receivers() || !gathered_.empty(); }
  RankStatus status();
  void wait();
  /// Runs a call, and notes whether its failure leaves the ranks out of step.
  void in_step(const std::function<void()>& call);

  /// The methods below are collective.
  void connect(const GlobalModel& global);
  std::shared_ptr<Update> run(const CallHeader& header, const ModelSource& source,
                              std::optional<bool> save, const SaveArgs& save_args);
  void open_call(PublishCall& call, const ModelSource& source, std::optional<bool> save);
  /// Returns why the version cannot be sent, if it is to be delivered.
  std::optional<Error> plan(PublishCall& call, bool delivers);
  /// Returns a result for each consumer, and adds to `failures`.
  std::vector<CaptureResult> capture(const PublishCall& call, Update::Failures& failures,
                                     LastCall& last, const EarlyTaker& fleet_takes_early);
  /// Like `capture`, but the fleet takes the version as the capture begins. The engines stage it
  /// only once it has passed all checks. Otherwise this returns after they have dropped it.
  std::vector<CaptureResult> capture_while_sending(PublishCall& call, Update::Failures& failures,
                                                   LastCall& last);
  void capture_and_hand_over(PublishCall& call, double waited);
  bool is_as_last_captured(const ModelSource& source);

  const std::shared_ptr<Group> trainer_;
  PublisherOptions options_;
  SocketGroup capture_group_;
  /// The group for the caller's thread. Unlike the trainer's, it never waits for the GPU.
  SocketGroup group_;
  std::string incarnation_;
  uint64_t sequence_ = 0;
  bool closed_ = false;
  bool out_of_step_ = false;
  GlobalModelCache model_cache_;
  std::optional<LastCall> last_;

  /// Each of these may have a thread that uses the members before it.
  VersionCapturer capturer_;
  Saver saver_;
  StoreConsumer store_;
  GatheredDelivery gathered_;
  std::optional<FleetConsumer> fleet_;
  PendingJobs jobs_;
};

}  // namespace weightsync::trainer_side
