// A publisher's side of saving, on the trainer's thread: whether a call saves, and with what.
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
  /// The weights to export, if they are not those that are published, and their sidecars.
  Describe exported;
  std::function<Sidecars(const VersionSchema&)> sidecars;
  std::function<CheckpointLabel()> label;  // on rank 0
  std::function<ResumeFiles()> state;
  /// Refuses state that could never be saved. It runs whether or not the call saves.
  std::function<void()> check_state;
};

class Saver {
 public:
  Saver(int rank, const SaveOptions& options);

  /// This rank's say, as flags of which `decide` takes the union. Rank 0's may throw.
  uint64_t propose(const CallHeader& header, std::optional<bool> save, const SaveArgs& save_args);
  static Schedule::Due decide(uint64_t flags);
  /// Collective. One that no call has reported.
  std::optional<Error> upload_failure(Group& group, uint64_t flags);
  /// Once the call's save has begun, or is known not to.
  void note(int64_t step, const SaveArgs& save_args, const Schedule::Due& due);

  /// Collective. `schema` is null if nothing is exported.
  SaveRequest request_for(Group& group, const SaveArgs& save_args, const VersionSchema* schema,
                          bool with_state);
  /// The form of a model that is exported and not published.
  SharedSchema schema_of(const Model& model, const Encoding& encoding);

  bool has_uploads() const { return run_ && run_->policy().uploads; }
  void close();

 private:
  void throw_upload_failure();

  std::optional<Error> upload_failure_;
  bool leads_;
  int64_t shard_bytes_;
  std::optional<TrainingRun> run_;
  std::pair<std::string, SharedSchema> schema_;
};

}  // namespace weightsync::trainer_side
