#include "trainer_side/checkpoint/retention.h"

#include <set>

namespace weightsync::trainer_side {
namespace {

using Entries = std::vector<const FolderEntry*>;  // from the oldest to the newest

// Returns the checkpoints of `run` that the retention counts apply to.
Entries checkpoints_of(const std::string& run, const std::vector<FolderEntry>& all) {
  Entries own;
  for (const FolderEntry& each : all) {
    if (each.kind == FolderEntry::kCheckpoint && !each.is_user_made && each.metadata &&
        each.metadata->run == run)
      own.push_back(&each);
  }
  return own;
}

// A model that changed after its last step is saved at `close` under a name that weightsync picks.
bool is_named_by_user(const FolderEntry& each) {
  return each.metadata && each.metadata->is_named && !each.metadata->is_past_step;
}

// Returns whether the user has copied, linked to or write-protected the entry.
bool is_claimed(const FolderEntry& each) {
  return each.is_user_made || each.is_linked_to || each.is_write_protected;
}

// Returns the `retention.best` best checkpoints. The older one wins a tie.
Entries best_of(Entries own, const Retention& retention) {
  std::erase_if(own, [&](const FolderEntry* each) {
    return !each->metadata->metrics.contains(retention.metric);
  });
  std::ranges::sort(own, {}, [&](const FolderEntry* each) {
    const CheckpointMetadata& metadata = *each->metadata;
    const double value = metadata.metrics.at(retention.metric);
    return std::tuple(retention.higher_is_better ? -value : value, metadata.restarts, metadata.step,
                      metadata.time);
  });
  own.resize(std::min<size_t>(own.size(), retention.best));
  return own;
}

std::set<const FolderEntry*> kept_by_counts(const Entries& own, const Retention& retention) {
  const Entries best = best_of(own, retention);
  std::set<const FolderEntry*> kept(best.begin(), best.end());
  std::set<int64_t> multiples;  // steps; only the newest checkpoint of each stays
  int64_t behind = 0;
  for (auto each = own.rbegin(); each != own.rend(); ++each) {
    const CheckpointMetadata& metadata = *(*each)->metadata;
    const bool is_ahead = metadata.step > own.back()->metadata->step;
    const bool is_recent = !is_ahead && behind++ < std::max<int64_t>(retention.last, 1);
    const bool is_multiple = retention.every > 0 && metadata.step % retention.every == 0 &&
                             !metadata.is_named && multiples.insert(metadata.step).second;
    if (is_ahead || is_recent || is_multiple) kept.insert(*each);
  }
  return kept;
}

// Keeps what the counts keep, and what is claimed, named or awaiting an upload. Then keeps the
// newest intact checkpoint that can be resumed, and the newest intact one of any kind. Checkpoints
// are verified only if an older one would otherwise be deleted.
void add_surplus_of_run(const Entries& own, const Retention& retention, const IsIntact& is_intact,
                        std::vector<FolderEntry>& surplus) {
  std::set<const FolderEntry*> kept = kept_by_counts(own, retention);
  for (const FolderEntry* each : own) {
    if (is_claimed(*each) || each->metadata->is_named || !each->upload_marks.empty())
      kept.insert(each);
  }
  for (const bool with_state : {true, false}) {
    const auto counts = [&](size_t i) { return !with_state || own[i]->metadata->can_resume(); };
    size_t oldest_at_risk = 0;
    while (oldest_at_risk < own.size() &&
           (kept.contains(own[oldest_at_risk]) || !counts(oldest_at_risk)))
      ++oldest_at_risk;
    // If a checkpoint is damaged, `resume` falls back to one that the run has not abandoned.
    bool has_met_damage = false;
    for (size_t i = own.size(); i-- > oldest_at_risk;) {
      if (!counts(i)) continue;
      if (!is_intact(*own[i])) {
        has_met_damage = true;
        continue;
      }
      kept.insert(own[i]);
      if (!has_met_damage || !own[i]->is_abandoned) break;
    }
  }
  for (const FolderEntry* each : own) {
    if (!kept.contains(each)) surplus.push_back(*each);
  }
}

// In milliseconds since 1970.
int64_t time_of(const FolderEntry& each) {
  if (each.metadata) return each.metadata->time;
  const auto written = std::chrono::file_clock::to_sys(each.written).time_since_epoch();
  return std::chrono::duration_cast<std::chrono::milliseconds>(written).count();
}

void add_surplus_of_set_aside(const std::vector<FolderEntry>& all, const Retention& retention,
                              std::vector<FolderEntry>& surplus) {
  std::map<std::pair<std::string, std::string>, Entries> groups;  // by run and name
  for (const FolderEntry& each : all) {
    if (each.kind != FolderEntry::kSetAsideCheckpoint || each.has_newer_format ||
        is_claimed(each) || is_named_by_user(each))
      continue;
    const std::string name = each.name.substr(0, each.name.find(kSetAside));
    groups[{each.metadata ? each.metadata->run : "", retention.keeps_all() ? name : ""}].push_back(
        &each);
  }
  for (auto& [key, group] : groups) {
    std::ranges::sort(group, {},
                      [](const FolderEntry* each) { return std::pair(time_of(*each), each); });
    for (size_t i = retention.keeps_all() ? 1 : 0; i + 1 < group.size(); ++i)
      surplus.push_back(*group[i]);
  }
}

// Returns the checksums of the resume files, without the random number generators. Any evaluation
// advances those, which should not make it a different checkpoint.
FileChecksums state_in(const CheckpointMetadata& metadata) {
  FileChecksums state = metadata.files;
  std::erase_if(state, [](const auto& file) {
    return !file.first.starts_with(kResumeFolder) ||
           file.first.starts_with(cat(kResumeFolder, "random-"));
  });
  return state;
}

// Describes how two checkpoints differ. Returns an empty string if they are the same, or one only
// adds to the other.
std::string difference_between(const FolderEntry& old, const FolderEntry& incoming) {
  if (old.metadata->step != incoming.metadata->step)
    return cat("it holds step ", old.metadata->step);
  if (old.digest != incoming.digest) return "it holds other weights";
  if (old.metadata->can_resume() && incoming.metadata->can_resume() &&
      state_in(*old.metadata) != state_in(*incoming.metadata))
    return "it holds other resume state";
  return "";
}

// Decides what to do about an existing entry whose name a new checkpoint might take.
class NameConflict {
 public:
  /// Empty if the entry must stay as it is, so that the next name is tried.
  using Decision = std::optional<NameDecision::Action>;

  NameConflict(const FolderEntry& incoming, const std::vector<FolderEntry>& all,
               const WriterSettings& writer, const IsIntact& is_intact)
      : incoming_(incoming),
        metadata_(*incoming.metadata),
        all_(all),
        writer_(writer),
        is_intact_(is_intact) {}

  Decision decide(const FolderEntry& old) const {
    if (old.kind == FolderEntry::kOther || old.has_newer_format) {
      // Pruning leaves a folder behind if the user has files in it, and a resumed run may reach
      // that step again.
      if (old.name != metadata_.name || (writer_.resumed_step && !writer_.overwrite)) return {};
      if (writer_.overwrite) return NameDecision::kSetAsideAndWrite;
      throw refusal(old, "is no checkpoint that this release can read");
    }
    if (!old.metadata) return decide_for_damaged(old);
    const std::string difference = difference_between(old, incoming_);
    if (difference.empty() && (is_of_this_run(old) || !writer_.overwrite))
      return decide_for_same(old);

    const bool is_superseded = writer_.resumed_step && is_of_this_run(old) &&
                               !is_of_this_process(old) &&
                               old.metadata->step > *writer_.resumed_step;
    if (!writer_.overwrite && !is_superseded && !metadata_.is_past_step) {
      if (old.name != metadata_.name && !is_of_this_process(old)) return {};
      if (!is_intact_(old)) return decide_for_damaged(old);
      throw refusal(old, difference);
    }
    if (is_protected(old)) return {};
    const bool would_be_pruned = !writer_.retention.keeps_all() && !metadata_.is_past_step;
    return writer_.overwrite || would_be_pruned ? NameDecision::kWrite
                                                : NameDecision::kSetAsideAndWrite;
  }

  bool is_of_this_process(const FolderEntry& old) const {
    return is_of_this_run(old) && old.metadata->restarts == metadata_.restarts;
  }

 private:
  bool is_of_this_run(const FolderEntry& old) const {
    return old.metadata && old.metadata->run == metadata_.run;
  }

  static Error refusal(const FolderEntry& old, const std::string& reason) {
    return Error(
        cat(old.path.string(), " already exists, and ", reason,
            ". Move it away, save to another folder, or pass Checkpoints(folder, overwrite=True)"));
  }

  static Decision decide_for_damaged(const FolderEntry& old) {
    return is_claimed(old) ? Decision() : NameDecision::kSetAsideAndWrite;
  }

  Decision decide_for_same(const FolderEntry& old) const {
    if (!is_intact_(old)) return decide_for_damaged(old);
    const bool gains_state = metadata_.can_resume() && !old.metadata->can_resume();
    const bool gains_more =
        !std::ranges::includes(old.metadata->metrics, metadata_.metrics) ||
        (metadata_.is_named && !old.metadata->is_named) ||
        (is_of_this_run(old) && !is_of_this_process(old));  // it becomes the run's newest
    if (!gains_state && !gains_more) return NameDecision::kNothing;
    if (old.is_user_made || old.is_write_protected) return {};
    return gains_state ? NameDecision::kAddState : NameDecision::kAmend;
  }

  bool is_protected(const FolderEntry& old) const {
    if (old.is_user_made || old.is_write_protected) return true;
    if (writer_.overwrite && is_named_by_user(incoming_)) return false;  // as the user asks
    // A link to a name that every save takes, such as "last", is meant to follow the saves.
    const bool is_reused = writer_.overwrite && old.metadata->step != metadata_.step;
    if (is_named_by_user(old) || (old.is_linked_to && !is_reused)) return true;

    Entries own = checkpoints_of(old.metadata->run, all_);
    if (is_of_this_run(old)) own.push_back(&incoming_);
    if (std::ranges::count(best_of(own, writer_.retention), &old) > 0) return is_intact_(old);
    if (!is_of_this_run(old) || metadata_.can_resume() || !old.metadata->can_resume()) return false;
    const auto resumable = std::find_if(own.rbegin(), own.rend(), [&](const FolderEntry* each) {
      return each->metadata->can_resume() && is_intact_(*each);
    });
    return resumable != own.rend() && *resumable == &old;
  }

  const FolderEntry& incoming_;
  const CheckpointMetadata& metadata_;
  const std::vector<FolderEntry>& all_;
  const WriterSettings& writer_;
  const IsIntact& is_intact_;
};

bool is_a_version_of(const std::string& name, const std::string& first) {
  const std::string stem = first + "-v";
  return name.starts_with(stem) &&
         name.find_first_not_of("0123456789", stem.size()) == std::string::npos;
}

}  // namespace

std::vector<FolderEntry> surplus_of(const std::vector<FolderEntry>& all, const Retention& retention,
                                    const IsIntact& is_intact) {
  std::vector<FolderEntry> surplus;
  std::set<std::string> runs;
  for (const FolderEntry& each : all) {
    if (!retention.keeps_all() && each.metadata && runs.insert(each.metadata->run).second)
      add_surplus_of_run(checkpoints_of(each.metadata->run, all), retention, is_intact, surplus);
  }
  add_surplus_of_set_aside(all, retention, surplus);
  return surplus;
}

NameDecision destination_of(const FolderEntry& incoming, const std::vector<FolderEntry>& all,
                            const WriterSettings& writer, const IsIntact& is_intact) {
  const NameConflict conflict(incoming, all, writer, is_intact);
  // A step that is saved again gets the name that it got before.
  for (const FolderEntry* each : checkpoints_of(incoming.metadata->run, all)) {
    if (!conflict.is_of_this_process(*each) || each->metadata->step != incoming.metadata->step ||
        !is_a_version_of(each->name, incoming.name))
      continue;
    if (const auto action = conflict.decide(*each)) return {each->name, *action};
  }
  for (int version = 1;; ++version) {
    const std::string name = version == 1 ? incoming.name : cat(incoming.name, "-v", version);
    const auto old = std::ranges::find(all, name, &FolderEntry::name);
    if (old == all.end()) return {name, NameDecision::kWrite};
    if (const auto action = conflict.decide(*old)) return {name, *action};
  }
}

}  // namespace weightsync::trainer_side
