// One training run's rules for its folder: what it may write there, and what it then removes.
#pragma once

#include <set>

#include "trainer_side/checkpoints/keeper.h"
#include "trainer_side/checkpoints/retention.h"
#include "trainer_side/checkpoints/schedule.h"

namespace weightsync::trainer_side {

/// Where this process has resumed from, in the folder that it saves to.
struct Resumed {
  std::string run;
  int64_t step = 0;
  std::optional<double> epoch;
  bool was_newest = false;  // so that later steps are stale, and give way to this process's
};

/// Takes checkpoints elsewhere, on a thread of its own.
class Uploads {
 public:
  virtual ~Uploads() = default;
  virtual void add(const Path& checkpoint) = 0;
  /// The names of those that have not arrived, which are not pruned.
  virtual std::set<std::string> pending() = 0;
  /// Throws a failure that has not been thrown yet. `finish` first waits, up to a deadline.
  virtual void check() = 0;
  virtual void finish() = 0;
};

/// Only rank 0's counts.
struct Policy {
  Cadence cadence;
  Retention retention;
  bool overwrite = false;
  bool latest = true;
  std::function<std::optional<Resumed>()> resumed;
  /// Given a draft and its files, makes more files that hold their checksums.
  std::function<std::map<std::string, std::string>(const Path&, const std::vector<std::string>&)>
      checksums;
  std::shared_ptr<Uploads> uploads;
};

/// It lives on rank 0. `plan` and `note` are for the trainer's thread, and the rest for one save at
/// a time.
class TrainingRun {
 public:
  TrainingRun(Path folder, Policy policy, Disk& disk)
      : folder_(std::move(folder)), policy_(std::move(policy)), disk_(disk) {}

  const Policy& policy() const { return policy_; }

  /// If the policy will save, the first call refuses a folder that is not this run's to write.
  Schedule::Due plan(int64_t step, std::optional<double> epoch, std::optional<bool> save,
                     bool has_state);
  void note(int64_t step, std::optional<double> epoch, const Schedule::Due& done);

  /// Makes `record` this run's, and returns a draft for it. Returns nothing if a checkpoint of that
  /// name has this content already.
  std::optional<Path> begin(const std::string& name, Record& record);
  void complete(const Path& draft, const Record& record, const std::string& name);
  /// After `begin` has returned nothing, or after `complete`. Returns the checkpoint's path.
  Path tidy(const std::string& name);
  /// Waits for uploads, and frees the folder for another writer.
  void close();

 private:
  void take_folder(int64_t step);
  /// Whether it is still to be written.
  bool judge_existing(const std::string& name, const Record& record);
  void prune(const std::string& fresh);

  Path folder_;
  Policy policy_;
  Disk& disk_;
  std::optional<Resumed> resumed_;
  std::optional<int64_t> first_step_;
  std::optional<Schedule> schedule_;
  std::optional<Keeper> keeper_;
  std::vector<Listed> listed_;
  std::string id_;
  int64_t restarts_ = 0;
  bool has_begun_ = false;
  bool is_in_the_way_ = false;  // a folder with the name of the save in progress
};

}  // namespace weightsync::trainer_side
