// `weightsync checkpoints`: lists, verifies, prunes or copies the checkpoints of a run.
#include <ctime>
#include <iomanip>
#include <iostream>

#include "cli/downloads.h"
#include "cli/stores.h"
#include "sync/base/progress.h"
#include "sync/checkpoint/integrity.h"
#include "trainer_side/checkpoint/training_run.h"

namespace weightsync::cli {
namespace {

namespace fs = std::filesystem;
using trainer_side::CheckpointDir;

int64_t bytes_of(const CheckpointMetadata& metadata) {
  int64_t total = 0;
  for (const auto& [name, checksum] : metadata.files) total += checksum.bytes;
  return total;
}

std::string damage_of(const FolderEntry& listed, bool hashes,
                      const RemoteCheckpoints* remote = nullptr) {
  if (!listed.metadata) return remote != nullptr ? remote->with_url(listed.fault) : listed.fault;
  if (!hashes) return "";
  const std::shared_ptr<void> files = remote != nullptr ? remote->download(listed) : nullptr;
  const Progress progress("Hashing " + listed.name);
  const auto found = damage_in(listed.path, *listed.metadata);
  return found.empty() ? "" : found.front().text;
}

Json json_of(const FolderEntry& listed, const std::string& damage) {
  Json json = listed.metadata ? listed.metadata->summary() : Json::object();
  json["name"] = listed.name;
  json["path"] = listed.path.string();
  json["resumable"] = listed.metadata && listed.metadata->can_resume();
  json["bytes"] = listed.metadata ? Json(bytes_of(*listed.metadata)) : Json();
  json["damage"] = damage.empty() ? Json() : Json(damage);
  return json;
}

std::string line_of(const CheckpointMetadata& metadata) {
  const std::time_t seconds = metadata.time / 1000;
  std::tm local{};
  localtime_r(&seconds, &local);
  std::string holds = metadata.exported == "none" ? "" : metadata.exported;
  if (metadata.can_resume()) holds += holds.empty() ? "resume state" : ", resume state";
  std::string line =
      cat("step ", std::left, std::setw(8), metadata.step, std::put_time(&local, "%F %R"),
          std::right, std::setw(10), std::fixed, std::setprecision(1),
          static_cast<double>(bytes_of(metadata)) / 1e6, " MB  ", holds);
  if (metadata.epoch) line += cat("  epoch=", *metadata.epoch);
  for (const auto& [metric, value] : metadata.metrics) line += cat("  ", metric, "=", value);
  return line;
}

int list(const std::vector<FolderEntry>& all, const CheckpointsArguments& arguments,
         const RemoteCheckpoints* remote) {
  size_t width = 0;
  for (const FolderEntry& each : all) width = std::max(width, each.name.size());
  Json listed = Json::array();
  bool ok = true;
  for (const FolderEntry& each : all) {
    const std::string damage = damage_of(each, arguments.verify, remote);
    ok = ok && damage.empty();
    listed.push_back(json_of(each, damage));
    if (remote != nullptr) listed.back()["path"] = remote->with_url(each.path);
    if (arguments.as_json) continue;
    std::cout << printable(cat(
                     std::left, std::setw(static_cast<int>(width) + 2), each.name,
                     each.metadata ? line_of(*each.metadata) + "  " : "",
                     damage.empty() ? (arguments.verify ? "intact" : "") : "damaged: " + damage))
              << '\n';
  }
  if (arguments.as_json) std::cout << dump_json(listed, 2) << '\n';
  if (!arguments.as_json && all.empty())
    std::cout << printable(remote != nullptr ? remote->shown() : arguments.folder)
              << " holds no checkpoints\n";
  return ok || !arguments.verify ? 0 : 1;
}

// Returns false if a checkpoint could not be deleted.
bool prune(const CheckpointsArguments& arguments) {
  const trainer_side::Retention& retention = arguments.retention;
  if (retention.keeps_all()) throw Error("--prune needs --keep-last, --keep-every or --keep-best");
  Disk disk;
  std::optional<CheckpointDir> checkpoint_dir;
  if (!arguments.dry_run) checkpoint_dir.emplace(arguments.folder, disk).recover();
  const bool has_latest = fs::exists(fs::symlink_status(Path(arguments.folder) / kLatest));
  if (checkpoint_dir) checkpoint_dir->clear_copy_at_latest();
  const std::vector<FolderEntry> all = list_entries(arguments.folder);
  const FolderEntry* newest = newest_of(all);
  if (newest == nullptr) return true;
  if (checkpoint_dir && has_latest)
    checkpoint_dir->point_latest_to(newest->name);  // a crash may have left the link out of date
  const auto has_metric = [&](const FolderEntry& each) {
    return each.metadata && each.metadata->metrics.contains(retention.metric);
  };
  if (retention.best > 0 && std::ranges::none_of(all, has_metric))
    throw Error(cat("no checkpoint has the metric ", retention.metric, ", so nothing was deleted"));
  bool ok = true;
  for (const FolderEntry& each : surplus_of(all, retention, trainer_side::hashing_each_once())) {
    try {
      if (checkpoint_dir) checkpoint_dir->remove(each, *newest);
      (arguments.as_json ? std::cerr : std::cout)
          << (checkpoint_dir ? "deleted " : "would delete ") << printable(each.name) << '\n';
    } catch (const Error& error) {
      std::cerr << printable(cat("weightsync: ", error.what())) << '\n';
      ok = false;
    }
  }
  return ok;
}

// An edited file is copied as it is, with the original metadata, so the copy also shows as edited.
void copy(const FolderEntry& source, CheckpointDir& checkpoint_dir, Disk& disk) {
  const CheckpointMetadata metadata = CheckpointMetadata::read(source.path);
  const Path place = checkpoint_dir.folder() / source.name;
  if (fs::exists(place)) {
    const FolderEntry found = read_entry(place);
    if (found.metadata && found.metadata->files == metadata.files && damage_of(found, true).empty())
      return;
    throw Error(cat(place.string(), " already exists, and is not the same. Move it away"));
  }
  const Progress progress("Copying " + source.name);
  const Path draft = checkpoint_dir.begin(source.name);
  try {
    for (const auto& [name, checksum] : metadata.files) {
      disk.make_folders((draft / name).parent_path());
      if (!fs::exists(source.path / name)) continue;
      const auto file = File(source.path / name, File::kRead).map();
      disk.write_new_file(draft / name, {reinterpret_cast<const char*>(file->data()),
                                         static_cast<size_t>(file->size())});
    }
    if (const std::string damage = vital_damage_in(draft, metadata); !damage.empty())
      throw Error(cat("the copy of ", source.name, " is damaged: ", damage));
    checkpoint_dir.complete(draft, metadata, source.name);
  } catch (...) {
    disk.remove_tree(draft);
    throw;
  }
}

int copy_newest(const std::vector<FolderEntry>& all, const CheckpointsArguments& arguments,
                const RemoteCheckpoints* remote) {
  Disk disk;
  std::optional<CheckpointDir> checkpoint_dir;
  for (auto each = all.rbegin(); each != all.rend(); ++each) {
    if (checkpoint_dir && !(each->metadata && each->metadata->can_resume())) continue;
    const std::shared_ptr<void> files =
        remote != nullptr && each->metadata ? remote->download(*each) : nullptr;
    const std::string damage =
        each->metadata ? vital_damage_in(each->path, *each->metadata) : each->fault;
    if (!damage.empty()) {
      std::cerr << printable(cat("weightsync: passing over ", each->name, ": ", damage)) << '\n';
      continue;
    }
    if (!checkpoint_dir) checkpoint_dir.emplace(arguments.copy_to, disk).recover();
    copy(*each, *checkpoint_dir, disk);
    std::cout << printable((checkpoint_dir->folder() / each->name).string()) << '\n';
    if (each->metadata->can_resume()) break;
  }
  if (!checkpoint_dir)
    throw Error(
        cat(remote != nullptr ? remote->shown() : arguments.folder, " holds no intact checkpoint"));
  checkpoint_dir->clear_copy_at_latest();
  checkpoint_dir->point_latest_to(newest_of(list_checkpoints(checkpoint_dir->folder()))->name);
  return 0;
}

}  // namespace

int checkpoints(const CheckpointsArguments& arguments) {
  const auto run = arguments.copy_to.empty() ? list : copy_newest;
  if (is_storage_url(arguments.folder)) {
    if (arguments.prune)
      throw Error("--prune needs a folder. Give the bucket a lifecycle rule to expire uploads");
    const RemoteCheckpoints remote(arguments.folder, {});
    return run(remote.entries(), arguments, &remote);
  }
  const Path folder = resolve_latest(arguments.folder);
  if (!fs::is_directory(folder)) throw Error(cat(arguments.folder, " is not a folder"));
  if (is_store_folder(folder)) refuse_store(Store(folder_objects(folder)));
  const bool is_single_checkpoint = is_a_checkpoint(folder);
  if (arguments.prune && is_single_checkpoint)
    throw Error(cat(arguments.folder, " is one checkpoint. Name the folder that it is in"));
  const int status = arguments.prune && !prune(arguments) ? 1 : 0;
  if (arguments.dry_run) return 0;
  const auto all = is_single_checkpoint ? std::vector{read_entry(fs::canonical(folder))}
                                        : list_checkpoints(folder);
  return status | run(all, arguments, nullptr);
}

}  // namespace weightsync::cli
