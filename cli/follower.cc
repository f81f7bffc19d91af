#include "cli/follower.h"

#include <ranges>
#include <regex>

#include "cli/source.h"
#include "sync/protocol/version_order.h"

namespace weightsync::cli {
namespace {

constexpr double kRetryAfter = 10;  // seconds, after the engines have refused a checkpoint
constexpr double kFirstRereadAfter = 1;
constexpr double kLongestRereadAfter = 600;

// Returns a fingerprint that keeps changing while a copy of the checkpoint is being written.
std::string sizes_and_times_in(const Path& checkpoint) {
  std::set<std::string> files;
  std::error_code gone;
  for (const auto& file : std::filesystem::directory_iterator(checkpoint, gone)) {
    files.insert(cat(file.path().filename(), file.file_size(gone), " ",
                     file.last_write_time(gone).time_since_epoch().count(), " ",
                     static_cast<int>(file.status(gone).permissions())));
  }
  return dump_json(files);
}

// Returns whether the relay has, or may have, a newer version from a trainer. That can hold even
// after the trainer has gone.
bool is_outdated(const std::string& version_id, const Json& relay) {
  const Version version = Version::from_id(version_id);
  return relay.at("trainer_connected") == true ||
         compare_with_engine(relay, version.incarnation, version.sequence) !=
             VersionComparison::kNew;
}

// Returns whether serving a checkpoint that existed before the relay started would undo what the
// engine serves. Nothing shows whether it was saved before the engine got its version, so the steps
// decide.
bool would_roll_back(const CheckpointMetadata& metadata, const Json& engine) {
  const Json& rolled_back = engine.at("rolled_back");
  if (!rolled_back.is_null() && rolled_back.at("version") == metadata.step) return true;
  if (engine.at("version").is_null()) return false;
  if (has_fenced(engine, Version::from_id(metadata.version_id).incarnation)) return true;
  if (engine["version"] != metadata.step) return engine["version"] > metadata.step;
  const bool was_pushed = engine.at("order").at("overrides") > 0;  // perhaps in another dtype
  return !was_pushed && !is_same_version(engine, metadata.step, metadata.version_id);
}

}  // namespace

CheckpointFollower::CheckpointFollower(const std::string& folder, double timeout)
    : folder_(folder), timeout_(timeout) {
  if (std::filesystem::exists(folder_) && !std::filesystem::is_directory(folder_))
    throw Error(cat("--follow needs a run's folder of checkpoints, unlike ", folder));
  if (is_a_checkpoint(folder_))
    throw Error(cat("--follow needs a run's folder, and ", folder, " is one of its checkpoints"));
}

void CheckpointFollower::list() {
  if (!std::filesystem::exists(folder_)) throw Error("the folder does not exist");
  listed_ = list_checkpoints(folder_, listed_);
  const FolderEntry* newest = newest_of(listed_);
  for (const Json& engine : std::exchange(engines_at_start_, {})) {
    for (const FolderEntry& each : listed_) {
      if (!each.metadata || handled_.contains(each.metadata->version_id) ||
          !would_roll_back(*each.metadata, engine))
        continue;
      mark_handled(each);
      if (&each != newest) continue;
      log::info("the engines stay at step ", engine["version"], ", as ", each.path.string(),
                " is older or was rolled back. The next checkpoint will be served");
    }
  }
}

void CheckpointFollower::start(const std::vector<Json>& engines) {
  engines_at_start_ = engines;
  try {
    list();
  } catch (const std::exception& error) {
    report(std::nullopt, error.what());
  }
}

void CheckpointFollower::mark_handled(const FolderEntry& checkpoint) {
  for (const FolderEntry& each : listed_) {
    if (each.metadata) {
      handled_.insert(each.metadata->version_id);
      failed_reads_.erase(each.metadata->version_id);
    }
    if (&each == &checkpoint) return;
  }
}

std::string CheckpointFollower::serve(const FolderEntry& checkpoint, const Control& relay) {
  const std::string& id = checkpoint.metadata->version_id;
  const auto is_wanted = [&] {
    return !is_outdated(id, ask(relay, calls::kStatus, {}, after(timeout_)));
  };
  if (!is_wanted()) return "";
  const std::string files = sizes_and_times_in(checkpoint.path);
  FailedRead& last = failed_reads_[id];
  if (last.files != files) last = {.files = files};
  if (Clock::now() < last.next_read) return last.cause;
  if (const std::lock_guard lock(mutex_); !awaited_step_) awaited_step_ = checkpoint.metadata->step;
  std::optional<Source> source;
  try {
    source = source_in(checkpoint.path);
  } catch (const std::exception& error) {
    last.interval = std::clamp(2 * last.interval, kFirstRereadAfter, kLongestRereadAfter);
    last.next_read = after(last.interval);
    return last.cause = error.what();
  }
  try {
    if (is_wanted()) {
      push_to(*source, ask(relay, calls::kSlots, {}, after(timeout_)), {},
              {.receivers = {relay}, .snapshot = false, .timeout = timeout_});
    }
  } catch (const std::exception& error) {
    retry_at_ = after(kRetryAfter);
    // The publisher's error names the relay as an in-process receiver, so reword it.
    throw Error(std::regex_replace(
        error.what(), std::regex("publish (step \\S+) to receiver 0 of rank 0"), "serve $1"));
  }
  return "";
}

std::string CheckpointFollower::serve_newest(const Control& relay) {
  list();
  auto newest_metadata_time = std::filesystem::file_time_type::min();
  for (const FolderEntry& each : listed_) {
    if (each.metadata) newest_metadata_time = std::max(newest_metadata_time, each.written);
  }
  const auto holds_a_model = [](const FolderEntry& each) {
    return each.metadata && each.metadata->exported == "model";
  };
  std::string first_failure;
  for (const FolderEntry& each : std::views::reverse(listed_)) {
    std::string failure;
    // Without metadata it has no position in the order, so its time shows whether it is new.
    if (!each.metadata) {
      std::error_code gone;
      if (std::filesystem::last_write_time(each.path, gone) >= newest_metadata_time)
        failure = each.fault;
    } else if (handled_.contains(each.metadata->version_id)) {
      break;
    } else if (holds_a_model(each)) {
      failure = serve(each, relay);
      if (failure.empty()) {
        mark_handled(each);
        break;
      }
    } else if (std::ranges::none_of(listed_, holds_a_model)) {
      failure = cat(each.path.string(), " holds no whole model. Save with export=\"model\"");
    }
    if (first_failure.empty()) first_failure = failure;
  }
  return first_failure;
}

void CheckpointFollower::poll(const Control& relay) {
  if (Clock::now() < retry_at_) return;
  std::string failure;
  try {
    failure = serve_newest(relay);
  } catch (const std::exception& error) {
    failure = error.what();
  }
  std::optional<int64_t> awaited;
  for (const FolderEntry& each : listed_) {
    if (each.metadata && each.metadata->exported == "model" &&
        !handled_.contains(each.metadata->version_id))
      awaited = each.metadata->step;
  }
  report(awaited, failure);
}

void CheckpointFollower::report(std::optional<int64_t> awaited, const std::string& error) {
  const std::lock_guard lock(mutex_);
  awaited_step_ = awaited;
  if (std::exchange(error_, error) != error && !error.empty())
    log::warning("cannot follow ", folder_.string(), ": ", error);
}

Json CheckpointFollower::status() const {
  const std::lock_guard lock(mutex_);
  return {{"folder", folder_.string()},
          {"behind", awaited_step_.has_value() || !error_.empty()},
          {"awaited_step", awaited_step_ ? Json(*awaited_step_) : Json()},
          {"error", error_.empty() ? Json() : Json(error_)}};
}

}  // namespace weightsync::cli
