#include "trainer_side/checkpoints/training_run.h"

#include "sync/deadline.h"
#include "sync/integrity.h"
#include "sync/socket.h"

namespace weightsync::trainer_side {
namespace {

namespace fs = std::filesystem;

Moment now_at(int64_t step, std::optional<double> epoch) {
  return {step, epoch, seconds_since({}) / 60};
}

// Random number generators move on with any evaluation, which makes no new checkpoint.
Stamps state_in(const Record& record) {
  Stamps state = record.files;
  std::erase_if(state, [](const auto& file) {
    return !file.first.starts_with(kResumeFolder) ||
           file.first.starts_with(cat(kResumeFolder, "random-"));
  });
  return state;
}

// Or nothing, if one of the two has all that the other has.
std::string difference_between(const Record& old, const Record& record) {
  if (old.step != record.step) return cat("it holds step ", old.step);
  if (version_digest(old.tensors, old.digests) != version_digest(record.tensors, record.digests))
    return "it holds other weights";
  if (old.can_resume() && record.can_resume() && state_in(old) != state_in(record))
    return "it holds other resume state";
  return "";
}

}  // namespace

Schedule::Due TrainingRun::plan(int64_t step, std::optional<double> epoch, std::optional<bool> save,
                                bool has_state) {
  if (policy_.cadence.epochs > 0 && !save && !epoch)
    throw Error(Error::kCheckpoint, "every_epochs needs epoch= in each publish");
  if (!schedule_) {
    if (policy_.resumed) resumed_ = policy_.resumed();
    const auto is_theirs = [&](const Listed& each) {
      return each.record && each.record->run == resumed_->run;
    };
    if (resumed_ && std::ranges::none_of(list_checkpoints(folder_), is_theirs)) resumed_.reset();
    first_step_ = step;
    if (policy_.cadence.is_set()) take_folder(step);
    schedule_.emplace(policy_.cadence,
                      resumed_ ? now_at(resumed_->step, resumed_->epoch) : now_at(step, epoch),
                      resumed_.has_value());
  }
  return schedule_->at(now_at(step, epoch), save, has_state);
}

void TrainingRun::note(int64_t step, std::optional<double> epoch, const Schedule::Due& done) {
  schedule_->note(now_at(step, epoch), done);
}

void TrainingRun::take_folder(int64_t step) {
  keeper_.emplace(folder_, disk_);
  try {
    std::vector<Listed> all = list_checkpoints(folder_);
    std::erase_if(all, [](const Listed& each) { return !each.record; });
    id_ = resumed_ ? resumed_->run : random_key().substr(0, 16);
    if (all.empty()) return;
    const Record& newest = *all.back().record;
    const bool is_afresh = !resumed_ && first_step_.value_or(step) < newest.step;
    if (is_afresh && !policy_.overwrite) {
      throw Error(Error::kCheckpoint,
                  cat(folder_.string(), " holds another run, up to step ", newest.step,
                      ". Go on with it by weightsync.resume, or save to another folder, or pass "
                      "Checkpoints(folder, overwrite=True)"));
    }
    restarts_ = newest.restarts + (resumed_ || is_afresh ? 1 : 0);
  } catch (...) {
    keeper_.reset();
    throw;
  }
}

bool TrainingRun::judge_existing(const std::string& name, const Record& record) {
  const Path path = folder_ / name;
  if (fs::is_directory(path) && fs::is_empty(path)) return true;
  const Listed found = look_at(path);
  const bool is_ours = is_a_checkpoint(path) && !found.has_newer_format;
  std::string difference = is_ours ? "" : "is no checkpoint that this release can read";
  if (is_ours) {
    is_in_the_way_ = !found.record;
    if (is_in_the_way_) return true;
    Record old = Record::read(path);
    difference = difference_between(old, record);
    const bool is_stale = resumed_ && resumed_->was_newest && old.run == id_ &&
                          old.restarts < restarts_ && old.step > resumed_->step;
    const bool would_be_pruned = !policy_.retention.keeps_all() && !old.is_named;
    if (!difference.empty() && (policy_.overwrite || (is_stale && would_be_pruned))) return true;
    is_in_the_way_ = (!difference.empty() && (is_stale || record.is_past_step)) ||
                     !vital_damage_in(path, old).empty();
    if (is_in_the_way_) return true;
    if (difference.empty()) {
      const Metrics before = old.metrics;
      for (const auto& [metric, value] : record.metrics) old.metrics[metric] = value;
      if (old.metrics != before) keeper_->amend(name, old);
      return record.can_resume() && !old.can_resume();
    }
  }
  is_in_the_way_ = policy_.overwrite;
  if (is_in_the_way_) return true;
  throw Error(
      cat(path.string(), " already exists, and ", difference,
          ". Move it away, save to another folder, or pass Checkpoints(folder, overwrite=True)"));
}

std::optional<Path> TrainingRun::begin(const std::string& name, Record& record) {
  require_checkpoint_name(name);
  if (keeper_ && !fs::exists(folder_)) keeper_.reset();
  if (!std::exchange(has_begun_, true) && resumed_ && record.step < resumed_->step) {
    resumed_.reset();  // by some other run of this process
    keeper_.reset();
    first_step_ = record.step;
  }
  if (!keeper_) take_folder(record.step);
  keeper_->recover();
  record.name = name;
  record.run = id_;
  record.restarts = restarts_;
  record.time = std::chrono::duration_cast<std::chrono::milliseconds>(
                    std::chrono::system_clock::now().time_since_epoch())
                    .count();
  is_in_the_way_ = false;
  if (fs::exists(fs::symlink_status(folder_ / name))) {
    if (!judge_existing(name, record)) return std::nullopt;
    const std::optional<Record> old = look_at(folder_ / name).record;
    const bool gains_state = !is_in_the_way_ && old && old->step == record.step &&
                             old->run == id_ && !old->can_resume() && record.can_resume();
    if (gains_state) record.metrics.insert(old->metrics.begin(), old->metrics.end());
  }
  return keeper_->begin(name);
}

void TrainingRun::complete(const Path& draft, const Record& record, const std::string& name) {
  if (is_in_the_way_) keeper_->set_aside(folder_ / name, name);
  keeper_->complete(draft, record, name);
}

Path TrainingRun::tidy(const std::string& name) {
  try {
    if (policy_.uploads) policy_.uploads->add(folder_ / name);
    prune(name);
  } catch (const std::exception& error) {
    throw restated(error, cat(name, " itself is saved, but: "));
  }
  return folder_ / name;
}

void TrainingRun::prune(const std::string& fresh) {
  std::erase_if(listed_, [&](const Listed& each) { return each.name == fresh; });
  std::vector<Listed> all = listed_ = list_checkpoints(folder_, listed_);
  std::erase_if(all, [](const Listed& each) { return !each.record; });
  if (policy_.latest && !all.empty()) keeper_->point_latest_to(all.back().name);
  std::erase_if(all, [&](const Listed& each) { return each.record->run != id_; });
  std::set<std::string> spared =
      policy_.uploads ? policy_.uploads->pending() : std::set<std::string>();
  spared.insert(fresh);
  const auto is_intact = [&](const Listed& each) {
    return each.name == fresh || vital_damage_in(each.path, *each.record).empty();
  };
  for (const Listed& each : surplus_of(all, policy_.retention, is_intact)) {
    if (!spared.contains(each.name)) keeper_->remove(each.name);
  }
}

void TrainingRun::close() {
  try {
    if (policy_.uploads) policy_.uploads->finish();
    if (policy_.uploads && keeper_) prune("");
  } catch (...) {
    keeper_.reset();
    throw;
  }
  keeper_.reset();
}

}  // namespace weightsync::trainer_side
