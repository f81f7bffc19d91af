// One training run in its folder. It carries out what the schedule and retention decide.
#pragma once

#include <set>

#include "trainer_side/checkpoint/checkpoint_dir.h"
#include "trainer_side/checkpoint/retention.h"
#include "trainer_side/checkpoint/schedule.h"

namespace weightsync::trainer_side {

/// Where this process has resumed from, in the folder that it saves to or in that folder's upload.
struct Resumed {
  std::string run;
  int64_t step = 0;
  std::optional<double> epoch;
  int64_t restarts = 0;  // the most that any of the run's checkpoints had
  int64_t number = 0;    // tells this process's resumes apart
  bool is_from_upload = false;
  int64_t own_restarts = 0;  // of that checkpoint
};

/// How a stretch of training began: at the publisher's first call, or with a later resume.
struct RunStart {
  std::optional<Resumed> resumed;
  int64_t step = 0;    // of its first call
  int64_t number = 0;  // tells a publisher's starts apart
};

/// Takes checkpoints elsewhere, on a thread of its own.
class Uploads {
 public:
  virtual ~Uploads() = default;
  /// Deletes the file `mark` once the checkpoint has arrived.
  virtual void add(const Path& checkpoint, const Path& mark) = 0;
  /// Throws a failure that has not been thrown yet. `finish` first waits, up to a deadline.
  virtual void check() = 0;
  virtual void finish() = 0;
};

/// Only rank 0's counts.
struct CheckpointPolicy {
  SaveInterval interval;
  Retention retention;
  bool overwrite = false;
  bool latest = true;
  std::function<std::optional<Resumed>()> resumed;
  /// Given a draft and its files, makes more files that hold their checksums.
  std::function<std::map<std::string, std::string>(const Path&, const std::vector<std::string>&)>
      checksums;
  std::shared_ptr<Uploads> uploads;
};

/// Compares a checkpoint's files with its record, and remembers the result.
IsIntact hashing_each_once();

/// It lives on rank 0. `plan`, `note` and `start` are for the trainer's thread, and the rest for
/// one save at a time.
class TrainingRun {
 public:
  TrainingRun(Path folder, CheckpointPolicy policy, Disk& disk)
      : folder_(std::move(folder)), policy_(std::move(policy)), disk_(disk) {}

  const CheckpointPolicy& policy() const { return policy_; }

  /// If the policy will save, the first call refuses a folder that is not this run's to write. It
  /// also begins the uploads that an earlier process has left unfinished.
  Schedule::Due plan(int64_t step, std::optional<double> epoch, std::optional<bool> save,
                     bool has_state);
  void note(int64_t step, std::optional<double> epoch, const Schedule::Due& done);
  const RunStart& start() const { return start_; }

  /// Makes `record` this run's, settles its name, and returns a draft for it. Returns nothing if
  /// the checkpoint is there already.
  std::optional<Path> begin(const RunStart& start, CheckpointMetadata& record);
  void complete(const Path& draft, const CheckpointMetadata& record);
  /// After `begin` has returned nothing, or after `complete`. Returns the checkpoint's path.
  Path tidy(const std::string& name);
  /// Waits for uploads, and frees the folder for another writer.
  void close();

 private:
  /// What the checkpoints since a start have in common.
  struct RunIdentity {
    int64_t start_number = 0;
    std::string run;
    int64_t restarts = 0;
    std::optional<PlaceInRun> resumed_from;
  };

  void notice_resume(int64_t step, std::optional<double> epoch);
  void start_at(int64_t step, std::optional<double> epoch, const std::optional<Resumed>& resumed);
  /// Locks the folder, and refuses one that holds another run which is further on.
  RunIdentity take_folder(const RunStart& start);
  const std::vector<FolderEntry>& list_anew(const std::string& changed = "");
  void take_over_uploads();
  void hand_over_uploads();
  void prune(const std::string& fresh);

  Path folder_;
  CheckpointPolicy policy_;
  Disk& disk_;

  // Of the trainer's thread.
  RunStart start_;
  int64_t resume_number_ = 0;
  int64_t last_step_ = 0;
  bool has_gone_on_ = false;  // from the step that was resumed
  bool has_looked_ = false;   // at the folder, as the first call does
  std::optional<Schedule> schedule_;

  // Of the save in progress, or of the trainer's thread before the first save and in `close`.
  std::optional<CheckpointDir> checkpoint_dir_;
  std::optional<RunIdentity> identity_;
  std::vector<FolderEntry> listed_;
  std::set<Path> handed_over_;  // upload marks
  Destination destination_;
};

}  // namespace weightsync::trainer_side
