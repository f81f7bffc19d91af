#include "trainer_side/checkpoint/training_run.h"

#include "sync/base/deadline.h"
#include "sync/checkpoint/integrity.h"
#include "sync/collective/group.h"
#include "sync/net/socket.h"

namespace weightsync::trainer_side {
namespace {

namespace fs = std::filesystem;

TrainingProgress now_at(int64_t step, std::optional<double> epoch) {
  return {step, epoch, seconds_since({}) / 60};
}

// Returns a time later than that of every checkpoint in the folder, even if this host's clock is
// behind.
int64_t time_after(const std::vector<FolderEntry>& all) {
  int64_t time = unix_milliseconds();
  for (const FolderEntry& each : all) {
    if (each.metadata) time = std::max(time, each.metadata->time + 1);
  }
  return time;
}

// Returns whether `resume` would pick the resumed checkpoint by default.
bool is_newest_resumable(const Resumed& resumed, const std::vector<FolderEntry>& all) {
  const auto newest = std::find_if(all.rbegin(), all.rend(), [](const FolderEntry& each) {
    return each.metadata && each.metadata->can_resume();
  });
  return newest != all.rend() && newest->metadata->run == resumed.run &&
         newest->metadata->step == resumed.step;
}

}  // namespace

IsIntact hashing_each_once() {
  return [results = std::make_shared<std::map<Path, bool>>()](const FolderEntry& each) {
    const auto [result, is_new] = results->try_emplace(each.path);
    if (is_new) result->second = vital_damage_in(each.path, *each.metadata).empty();
    return result->second;
  };
}

Schedule::SaveDecision TrainingRun::plan(int64_t step, std::optional<double> epoch,
                                         std::optional<bool> save, bool has_state) {
  if (policy_.interval.epochs > 0 && !save && !epoch)
    throw Error(Error::kCheckpoint, "every_epochs needs epoch= in each publish");
  if (has_state && !save && !policy_.interval.is_set()) {
    throw Error(Error::kCheckpoint,
                "the state would never be saved, as nothing says when to save. Pass save=, or give "
                "the Publisher a policy such as Checkpoints(folder, every=100)");
  }
  if (!schedule_ || step <= last_step_) notice_resume(step, epoch);
  last_step_ = step;
  if (start_.resumed && !has_reached_resumed_step_) {
    // A step below the resumed one starts another run in this process, unless the call only
    // publishes step 0 to the engines.
    has_reached_resumed_step_ = step >= start_.resumed->step;
    if (!has_reached_resumed_step_ && (step > 0 || save == true))
      start_at(step, epoch, std::nullopt);
  }
  if (!has_inspected_folder_) {
    if (policy_.interval.is_set()) take_folder(start_);
    restart_uploads();
    has_inspected_folder_ = true;
  }
  return schedule_->at(now_at(step, epoch), save, has_state);
}

void TrainingRun::notice_resume(int64_t step, std::optional<double> epoch) {
  std::optional<Resumed> resumed = policy_.resumed ? policy_.resumed() : std::nullopt;
  if (schedule_ && (!resumed || resumed->number == resume_number_)) return;
  if (!resumed) return start_at(step, epoch, std::nullopt);
  const std::vector<FolderEntry> all = list_checkpoints(folder_);
  resume_number_ = resumed->number;
  const auto is_theirs = [&](const FolderEntry& each) {
    return each.metadata && each.metadata->run == resumed->run;
  };
  if (!resumed->is_from_upload && std::ranges::none_of(all, is_theirs)) resumed.reset();
  start_at(step, epoch, resumed);
  // Save state soon, or the next resume would pick a checkpoint that this run has abandoned.
  if (resumed && !is_newest_resumable(*resumed, all)) schedule_->require_state();
}

void TrainingRun::start_at(int64_t step, std::optional<double> epoch,
                           const std::optional<Resumed>& resumed) {
  start_ = {resumed, step, start_.number + 1};
  has_reached_resumed_step_ = false;
  schedule_.emplace(policy_.interval,
                    resumed ? now_at(resumed->step, resumed->epoch) : now_at(step, epoch),
                    resumed.has_value());
}

void TrainingRun::note(int64_t step, std::optional<double> epoch,
                       const Schedule::SaveDecision& done) {
  schedule_->note(now_at(step, epoch), done);
}

const std::vector<FolderEntry>& TrainingRun::relist(const std::string& changed) {
  std::erase_if(listed_, [&](const FolderEntry& each) { return each.name == changed; });
  return listed_ = list_entries(folder_, listed_);
}

TrainingRun::RunIdentity TrainingRun::take_folder(const RunStart& start) {
  if (fs::is_regular_file(folder_ / kMetadataFile)) {
    throw Error(Error::kCheckpoint, cat(folder_.string(),
                                        " is one checkpoint, and cannot hold others. Save to the "
                                        "folder that it is in, or to a new one"));
  }
  if (!checkpoint_dir_) checkpoint_dir_.emplace(folder_, disk_);
  const std::vector<FolderEntry>& all = relist();
  if (const std::optional<Resumed>& resumed = start.resumed) {
    int64_t restarts = resumed->restarts;
    for (const FolderEntry& each : all) {
      if (each.metadata && each.metadata->run == resumed->run)
        restarts = std::max(restarts, each.metadata->restarts);
    }
    return {start.number, resumed->run, restarts + 1,
            PlaceInRun{resumed->own_restarts, resumed->step}};
  }
  const FolderEntry* newest = newest_of(all);
  if (newest != nullptr && start.step < newest->metadata->step && !policy_.overwrite) {
    checkpoint_dir_.reset();
    throw Error(Error::kCheckpoint,
                cat(folder_.string(), " holds another run, up to step ", newest->metadata->step,
                    ". Go on with it by weightsync.resume, or save to another folder, or pass "
                    "Checkpoints(folder, overwrite=True)"));
  }
  return {start.number, random_key().substr(0, 16)};
}

std::optional<Path> TrainingRun::begin(const RunStart& start, CheckpointMetadata& metadata) {
  require_checkpoint_name(metadata.name);
  if (!checkpoint_dir_ || !identity_ || identity_->start_number != start.number)
    identity_ = take_folder(start);
  checkpoint_dir_->recover();
  if (policy_.latest) checkpoint_dir_->clear_copy_at_latest();
  const std::vector<FolderEntry>& all = relist(metadata.name);
  metadata.run = identity_->run;
  metadata.restarts = identity_->restarts;
  metadata.resumed_from = identity_->resumed_from;
  metadata.time = time_after(all);
  const auto resumed_step =
      metadata.resumed_from ? std::optional(metadata.resumed_from->step) : std::nullopt;
  destination_ =
      destination_of(entry_from(metadata), all,
                     {policy_.retention, policy_.overwrite, resumed_step}, hashing_each_once());
  metadata.name = destination_.name;
  const NameDecision::Action action = destination_.action;
  if (action == NameDecision::kWrite || action == NameDecision::kSetAsideAndWrite)
    return checkpoint_dir_->begin(metadata.name);

  CheckpointMetadata old = CheckpointMetadata::read(folder_ / metadata.name);
  metadata.metrics.merge(old.metrics);
  metadata.is_named |= old.is_named;
  if (action == NameDecision::kAddState) return checkpoint_dir_->begin(metadata.name);
  if (policy_.uploads) checkpoint_dir_->mark_for_upload(metadata.name);
  if (action == NameDecision::kAmend) {
    old.metrics = metadata.metrics;
    old.is_named = metadata.is_named;
    if (old.run == metadata.run && old.restarts != metadata.restarts) {
      old.restarts = metadata.restarts;
      old.resumed_from = metadata.resumed_from;
      old.time = metadata.time;
    }
    checkpoint_dir_->amend(metadata.name, old);
  }
  return std::nullopt;
}

void TrainingRun::complete(const Path& draft, const CheckpointMetadata& metadata) {
  if (policy_.uploads) checkpoint_dir_->mark_for_upload(metadata.name);
  if (destination_.action == NameDecision::kSetAsideAndWrite)
    checkpoint_dir_->set_aside(folder_ / metadata.name, metadata.name);
  checkpoint_dir_->complete(draft, metadata, metadata.name);
}

Path TrainingRun::tidy(const std::string& name) {
  try {
    const FolderEntry* newest = newest_of(relist(name));
    queue_uploads();
    if (policy_.latest && newest != nullptr) checkpoint_dir_->point_latest_to(newest->name);
  } catch (const std::exception& error) {
    throw restated(error, cat(name, " itself is saved, but: "));
  }
  prune(name);
  return folder_ / name;
}

// Restarts the marked uploads of an earlier process. If another writer holds the folder, they are
// left to that writer.
void TrainingRun::restart_uploads() {
  if (!policy_.uploads || !fs::is_directory(folder_)) return;
  if (std::ranges::all_of(entries_of(folder_), &std::string::empty, marked_for_upload)) return;
  if (!checkpoint_dir_ && failure_of([&] { checkpoint_dir_.emplace(folder_, disk_); })) return;
  checkpoint_dir_->recover();
  relist();
  queue_uploads();
}

void TrainingRun::queue_uploads() {
  if (!policy_.uploads) return;
  std::set<Path> marks;
  for (const FolderEntry& each : listed_) {
    for (const Path& mark : each.upload_marks) {
      marks.insert(mark);
      if (!queued_marks_.contains(mark)) policy_.uploads->add(folder_ / each.name, mark);
    }
  }
  queued_marks_ = std::move(marks);
}

void TrainingRun::prune(const std::string& fresh) {
  std::vector<FolderEntry> own = listed_;
  std::erase_if(own, [&](const FolderEntry& each) {
    return each.metadata && each.metadata->run != identity_->run;
  });
  const FolderEntry* newest = newest_of(own);
  if (newest == nullptr) return;
  const auto is_intact = [&, hash = hashing_each_once()](const FolderEntry& each) {
    return each.name == fresh || hash(each);
  };
  for (const FolderEntry& each : surplus_of(own, policy_.retention, is_intact)) {
    if (each.name != fresh)
      checkpoint_dir_->try_to_free_space([&] { checkpoint_dir_->remove(each, *newest); });
  }
}

void TrainingRun::close() {
  const std::optional<Error> failure = failure_of([&] {
    if (!policy_.uploads) return;
    if (!has_inspected_folder_) restart_uploads();
    policy_.uploads->finish();
    if (!checkpoint_dir_ || !identity_) return;
    relist();
    prune("");
  });
  checkpoint_dir_.reset();
  if (failure) throw Error(*failure);
}

}  // namespace weightsync::trainer_side
