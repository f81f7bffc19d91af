// One training run and its folder of checkpoints. It carries out what Schedule and the retention
// functions decide.
#pragma once

#include <set>

#include "trainer_side/checkpoint/checkpoint_dir.h"
#include "trainer_side/checkpoint/retention.h"
#include "trainer_side/checkpoint/schedule.h"

namespace weightsync::trainer_side {

/// The checkpoint that this process resumed from. It is in the folder that the process saves to, or
/// in that folder's upload destination.
struct Resumed {
  std::string run;
  int64_t step = 0;
  std::optional<double> epoch;
  int64_t restarts = 0;  // the highest count in any of the run's checkpoints
  int64_t number = 0;    // distinguishes the resumes of this process
  bool is_from_upload = false;
  int64_t own_restarts = 0;  // the count in the resumed checkpoint itself
};

/// How a stretch of training began: at the publisher's first call, or with a later resume.
struct RunStart {
  std::optional<Resumed> resumed;
  int64_t step = 0;    // of the first call
  int64_t number = 0;  // distinguishes the starts of one publisher
};

/// Uploads checkpoints, on its own thread.
class Uploads {
 public:
  virtual ~Uploads() = default;
  /// Queues an upload. The marker file `mark` is deleted once the checkpoint has arrived.
  virtual void add(const Path& checkpoint, const Path& mark) = 0;
  /// Both throw a failure that has not been thrown yet. `finish` first waits for the uploads, up to
  /// a deadline.
  virtual void check() = 0;
  virtual void finish() = 0;
};

/// When to save and what to keep. Only rank 0's policy is used.
struct CheckpointPolicy {
  SaveInterval interval;
  Retention retention;
  bool overwrite = false;
  bool latest = true;
  std::function<std::optional<Resumed>()> resumed;
  /// The user's function, which may add, change or remove a draft's files, but not its weights.
  std::function<void(const Path&)> on_export;
  /// Given a draft and the names of its files, returns extra files that hold their checksums.
  std::function<std::map<std::string, std::string>(const Path&, const std::vector<std::string>&)>
      checksums;
  std::shared_ptr<Uploads> uploads;
};

/// Returns a function that verifies a checkpoint's files against its metadata, and caches the
/// result.
IsIntact hashing_each_once();

/// Exists only on rank 0. `plan`, `note` and `start` run on the trainer's thread. `begin`,
/// `complete` and `tidy` run in that order, for one save at a time, usually on the save's thread.
/// There is no lock: the members are divided between the two threads, as marked below.
class TrainingRun {
 public:
  TrainingRun(Path folder, CheckpointPolicy policy, Disk& disk)
      : folder_(std::move(folder)), policy_(std::move(policy)), disk_(disk) {}

  const CheckpointPolicy& policy() const { return policy_; }

  /// Returns what is due at this step. If the policy will ever save, the first call throws for a
  /// folder that this run may not write to. The first call also restarts the uploads that an
  /// earlier process left unfinished.
  Schedule::SaveDecision plan(int64_t step, std::optional<double> epoch, std::optional<bool> save,
                              bool has_state);
  void note(int64_t step, std::optional<double> epoch, const Schedule::SaveDecision& done);
  const RunStart& start() const { return start_; }

  /// Fills in the run's identity and the final name in `metadata`, and returns a draft to write
  /// into. Returns nothing if the checkpoint exists already.
  std::optional<Path> begin(const RunStart& start, CheckpointMetadata& metadata);
  void complete(const Path& draft, const CheckpointMetadata& metadata);
  /// Starts uploads, updates `latest` and prunes. Call it after `complete`, or after `begin` has
  /// returned nothing. Returns the checkpoint's path.
  Path tidy(const std::string& name);
  /// Waits for uploads, and frees the folder for another writer.
  void close();

 private:
  /// What all checkpoints since one RunStart have in common.
  struct RunIdentity {
    int64_t start_number = 0;
    std::string run;
    int64_t restarts = 0;
    std::optional<PlaceInRun> resumed_from;
  };

  void notice_resume(int64_t step, std::optional<double> epoch);
  void start_at(int64_t step, std::optional<double> epoch, const std::optional<Resumed>& resumed);
  /// Locks the folder. Throws if it holds another run that has reached a later step.
  RunIdentity take_folder(const RunStart& start);
  const std::vector<FolderEntry>& relist(const std::string& changed = "");
  void restart_uploads();
  void queue_uploads();
  void prune(const std::string& fresh);

  Path folder_;
  CheckpointPolicy policy_;
  Disk& disk_;

  // Used by the trainer's thread.
  RunStart start_;
  int64_t resume_number_ = 0;
  int64_t last_step_ = 0;
  bool has_reached_resumed_step_ = false;  // whether a call has reached the resumed step
  bool has_inspected_folder_ = false;      // whether the first `plan` has inspected the folder
  std::optional<Schedule> schedule_;

  // Used by the save in progress, or by the trainer's thread before the first save and in `close`.
  std::optional<CheckpointDir> checkpoint_dir_;
  std::optional<RunIdentity> identity_;
  std::vector<FolderEntry> listed_;
  std::set<Path> queued_marks_;  // upload marks whose uploads have been queued
  NameDecision destination_;
};

}  // namespace weightsync::trainer_side
