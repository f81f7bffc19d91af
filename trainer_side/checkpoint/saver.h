// Decides whether a publisher's call saves, collects what it saves, and starts the write.
#pragma once

#include <deque>

#include "trainer_side/checkpoint/writer.h"
#include "trainer_side/consumer/consumer.h"

namespace weightsync::trainer_side {

struct SaveOptions {
  Path folder;  // empty if there is none
  CheckpointPolicy policy;
  int64_t shard_bytes = 5'000'000'000;
  std::shared_ptr<Disk> disk = std::make_shared<Disk>();
  Encoding encoding = Encoding();
  /// Makes the files that are saved beside the weights. Called on rank 0, on the caller's thread.
  std::function<Sidecars(const VersionSchema&)> sidecars;
};

/// What one call would save. The functions run only if it does, on the caller's thread.
struct SaveArgs {
  std::optional<double> epoch;
  bool exports = true;
  /// The weights to export and their sidecars, if they differ from the published weights.
  ModelSource exported;
  std::function<Sidecars(const VersionSchema&)> sidecars;
  std::function<CheckpointLabel()> label;  // on rank 0
  std::function<ResumeFiles()> state;
  /// Throws for state that could never be saved. It runs whether or not the call saves.
  std::function<void()> check_state;
};

/// Every rank has a Saver, but only rank 0's has the TrainingRun. Each call of the publisher goes
/// through `propose`, `decide`, the Consumer's methods, and `note`.
///
/// Each save has a thread, which first waits for the previous save. So the saves can share one
/// socket group.
class Saver final : public Consumer {
 public:
  /// `capture_group` is the group in which a version with no snapshot is captured.
  Saver(Group& group, SocketGroup& capture_group, const SaveOptions& options, double timeout);
  /// Collective. Makes the saves' socket group. Call it at the start, and again if that has broken.
  void connect() { save_group_ = std::make_shared<SocketGroup>(group_, after(timeout_)); }

  /// Whether tensors that are sent in FP8 are also stored in FP8, if the options name no dtype.
  bool keeps_fp8 = false;

  /// Returns this rank's part of the status, which `decide` takes combined. May throw on rank 0.
  RankStatus::Saving propose(const CallHeader& header, std::optional<bool> save,
                             const SaveArgs& save_args);
  static Schedule::SaveDecision decide(const RankStatus::Saving& all);
  /// Collective. Returns an upload failure that no call has reported yet.
  std::optional<Error> upload_failure(const RankStatus::Saving& all);
  /// Advances the schedule. Call it once the save has begun, or it is known that there is none.
  void note(int64_t step, const SaveArgs& save_args, const Schedule::SaveDecision& due);

  Update::Part part() const override { return Update::kSaved; }
  CaptureRequest request(const PublishCall& call) override;
  void take(const PublishCall& call, std::shared_ptr<const HeldVersion> captured) override;
  void add_status(RankStatus& status) const override;
  void wait() override { wait_until_left(0); }
  bool has_saves() const { return !saves_.empty(); }
  void wait_until_left(size_t saves);

  bool has_uploads() const { return run_ && run_->policy().uploads; }
  /// Waits for the uploads, and frees the folder. With `together` it is collective, so that all
  /// ranks wait, and all get a failure.
  void close(bool together);

 private:
  void throw_upload_failure();
  /// Collective.
  SaveRequest save_request(const PublishCall& call, bool has_weights);
  /// Returns how long ranks wait for each other in a save. It is long, because a slow disk, unlike
  /// a dead rank, is no reason to give up.
  double timeout_for(const HeldVersion* captured, const ResumeFiles& state) const;

  Group& group_;
  SocketGroup& capture_group_;
  const SaveOptions options_;
  const double timeout_;
  std::optional<Error> upload_failure_;
  std::optional<TrainingRun> run_;

  GlobalModelCache export_cache_;
  std::string schema_key_;  // what `schema_` was made for
  SharedSchema schema_;

  std::shared_ptr<SocketGroup> save_group_;
  SnapshotReader reader_;
  std::deque<std::shared_future<void>> saves_;  // declared last, because they use the other members
};

}  // namespace weightsync::trainer_side
