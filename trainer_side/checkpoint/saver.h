// Decides, on the trainer's thread, whether a publisher's call saves, and collects what it saves.
#pragma once

#include "trainer_side/checkpoint/writer.h"
#include "trainer_side/model/call_header.h"

namespace weightsync::trainer_side {

struct SaveOptions {
  Path folder;  // empty if there is none
  CheckpointPolicy policy;
  int64_t shard_bytes = 5'000'000'000;
  std::shared_ptr<Disk> disk = std::make_shared<Disk>();
};

/// What one call would save. The functions run only if it does, on the caller's thread.
struct SaveArgs {
  std::optional<double> epoch;
  bool exports = true;
  /// The weights to export and their sidecars, if they differ from the published weights.
  Describe exported;
  std::function<Sidecars(const VersionSchema&)> sidecars;
  std::function<CheckpointLabel()> label;  // on rank 0
  std::function<ResumeFiles()> state;
  /// Throws for state that could never be saved. It runs whether or not the call saves.
  std::function<void()> check_state;
};

/// Every rank has a Saver, but only rank 0's has the TrainingRun. Each call of the publisher goes
/// through `propose`, `decide`, `request_for` if it saves, and `note`.
class Saver {
 public:
  Saver(int rank, const SaveOptions& options);

  /// Returns this rank's part of the status, which `decide` takes combined. May throw on rank 0.
  RankStatus::Saving propose(const CallHeader& header, std::optional<bool> save,
                             const SaveArgs& save_args);
  static Schedule::Due decide(const RankStatus::Saving& all);
  /// Collective. Returns an upload failure that no call has reported yet.
  std::optional<Error> upload_failure(Group& group, const RankStatus::Saving& all);
  /// Advances the schedule. Call it once the save has begun, or it is known that there is none.
  void note(int64_t step, const SaveArgs& save_args, const Schedule::Due& due);

  /// Collective. `schema` is null if nothing is exported.
  SaveRequest request_for(Group& group, const SaveArgs& save_args, const VersionSchema* schema,
                          bool with_state);
  /// Returns the schema of a model that is exported but not published.
  SharedSchema schema_of(const Model& model, const Encoding& encoding);

  bool has_uploads() const { return run_ && run_->policy().uploads; }
  void close();

 private:
  void throw_upload_failure();

  std::optional<Error> upload_failure_;
  bool is_rank_zero_;
  int64_t shard_bytes_;
  std::optional<TrainingRun> run_;
  std::pair<std::string, SharedSchema> schema_;
};

}  // namespace weightsync::trainer_side
