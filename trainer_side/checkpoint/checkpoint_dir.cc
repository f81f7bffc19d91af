#include "trainer_side/checkpoint/checkpoint_dir.h"

#include "sync/base/log.h"
#include "sync/checkpoint/integrity.h"
#include "sync/net/socket.h"

namespace weightsync::trainer_side {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraft = ".weightsync-draft";
constexpr std::string_view kPruned = ".weightsync-pruned";

bool is_there(const Path& path) {
  return fs::exists(fs::symlink_status(path));
}

// Returns the folders that hold the files, the deepest first and `root` last.
std::set<Path, std::greater<>> folders_of(const Path& root, const FileChecksums& files) {
  std::set<Path, std::greater<>> folders{root};
  for (const auto& [name, checksum] : files) {
    for (Path within = Path(name).parent_path(); !within.empty(); within = within.parent_path())
      folders.insert(root / within);
  }
  return folders;
}

}  // namespace

CheckpointDir::CheckpointDir(const Path& folder, Disk& disk)
    : folder_(fs::absolute(folder)), disk_(disk) {
  disk_.make_folders(folder_);
  lock_.emplace(folder_);
}

Path CheckpointDir::hidden(const std::string& name, std::string_view suffix) const {
  return folder_ / cat(".", name, suffix);
}

Path CheckpointDir::unique_hidden(const std::string& name, std::string_view suffix) const {
  return hidden(cat(name, ".", random_key().substr(0, 16)), suffix);
}

Path CheckpointDir::hide(const std::string& name, std::string_view suffix) {
  // What could not be deleted earlier must neither block the name, nor come back under it.
  for (const std::string_view earlier : {kReplaced, kPruned}) {
    if (is_there(hidden(name, earlier))) set_aside(hidden(name, earlier), name);
  }
  disk_.rename(folder_ / name, hidden(name, suffix));
  return hidden(name, suffix);
}

void CheckpointDir::try_to_free_space(const std::function<void()>& step) {
  try {
    step();
  } catch (const std::exception& error) {
    if (!logged_.insert(error.what()).second) return;
    log::warning("Saving goes on, but old files stay in ", folder_.string(),
                 " until they can be deleted: ", error.what());
  }
}

void CheckpointDir::recover() {
  disk_.make_folders(folder_);
  lock_->renew();
  const std::vector<Path> entries = entries_of(folder_);
  for (const Path& entry : entries) {
    const std::string file = entry.filename();
    if (!file.starts_with('.')) continue;
    if (file.ends_with(kDraft)) try_to_free_space([&] { disk_.remove_tree(entry); });
    for (const std::string_view suffix : {kReplaced, kPruned}) {
      if (!file.ends_with(suffix) || file.size() < suffix.size() + 2) continue;
      const std::string name = file.substr(1, file.size() - 1 - suffix.size());
      if (suffix == kReplaced && !is_there(folder_ / name)) {
        disk_.rename(entry, folder_ / name);
      } else {
        try_to_free_space([&] { clear_away(entry, name); });
      }
    }
  }
  for (const Path& entry : entries) {
    const std::string name = marked_for_upload(entry);
    if (!name.empty() && !is_a_checkpoint(folder_ / name))
      try_to_free_space([&] { disk_.remove(entry); });
  }
}

Path CheckpointDir::begin(const std::string& name) {
  Path draft = unique_hidden(name, kDraft);
  disk_.make_folder(draft);
  return draft;
}

void CheckpointDir::complete(const Path& draft, const CheckpointMetadata& metadata,
                             const std::string& name) {
  disk_.write_new_file(draft / kMetadataFile, metadata.text());
  for (const Path& each : folders_of(draft, metadata.files)) disk_.sync_folder(each);
  const Path replaced = is_there(folder_ / name) ? hide(name, kReplaced) : Path();
  disk_.rename(draft, folder_ / name);
  disk_.sync_folder(folder_);
  if (!replaced.empty()) try_to_free_space([&] { clear_away(replaced, name); });
}

void CheckpointDir::amend(const std::string& name, const CheckpointMetadata& metadata) {
  const Path draft = unique_hidden(name, kDraft);
  disk_.write_new_file(draft, metadata.text());
  disk_.rename(draft, folder_ / name / kMetadataFile);
  disk_.sync_folder(folder_ / name);
}

void CheckpointDir::mark_for_upload(const std::string& name) {
  disk_.write_new_file(unique_hidden(name, kUploadMark), "");
  disk_.sync_folder(folder_);
}

std::string CheckpointDir::set_aside(const Path& path, const std::string& name) {
  const std::string stem = cat(name.substr(0, name.find(kSetAside)), kSetAside);
  std::string place = stem;
  for (int number = 2; is_there(folder_ / place); ++number) place = cat(stem, "-", number);
  disk_.rename(path, folder_ / place);
  return place;
}

void CheckpointDir::remove(const FolderEntry& checkpoint, const FolderEntry& alike) {
  if (!checkpoint.metadata) {
    CheckpointMetadata metadata = *alike.metadata;
    metadata.name = checkpoint.name.substr(0, checkpoint.name.find(kSetAside));
    amend(checkpoint.name, metadata);
  }
  clear_away(hide(checkpoint.name, kPruned), checkpoint.name);
}

// Deletes our files in a hidden checkpoint, and moves the user's files back under `name`. The
// metadata is deleted last, because it says which files are ours.
void CheckpointDir::clear_away(const Path& path, const std::string& name) {
  disk_.sync_folder(folder_);  // so that it never comes back under its name, half deleted
  if (fs::is_symlink(path)) {
    disk_.remove(path);
    return;
  }
  if (is_there(path / kMetadataFile)) {
    const std::optional<CheckpointMetadata> metadata = read_entry(path).metadata;
    if (!metadata) {
      set_aside(path, name);
      return;
    }
    for (const auto& [file, checksum] : metadata->files) disk_.remove(path / file);
    for (const Path& each : folders_of(path, metadata->files)) {
      if (each == path || !disk_.remove(each)) disk_.sync_folder(each);
    }
    disk_.remove(path / kMetadataFile);
    disk_.sync_folder(path);
  }
  if (disk_.remove(path)) return;
  move_over(path, folder_ / name);
  if (is_there(path)) set_aside(path, name);
}

// Merges `from` into `to`. A file that would overwrite another stays where it is.
void CheckpointDir::move_over(const Path& from, const Path& to) {
  if (!is_there(to)) return disk_.rename(from, to);
  if (!fs::is_directory(fs::symlink_status(from)) || !fs::is_directory(to)) return;
  for (const Path& entry : entries_of(from)) move_over(entry, to / entry.filename());
  disk_.sync_folder(to);
  disk_.remove(from);
}

void CheckpointDir::clear_copy_at_latest() {
  const Path latest = folder_ / kLatest;
  if (fs::is_symlink(latest) || !is_a_checkpoint(latest)) return;
  const FolderEntry copy = read_entry(latest);
  const Path home = copy.metadata ? folder_ / Path(copy.metadata->name).filename() : latest;
  if (!is_there(home)) return disk_.rename(latest, home);
  const FolderEntry aside = read_entry(folder_ / set_aside(latest, kLatest));
  if (aside.is_write_protected) return;
  const std::optional<CheckpointMetadata> original = read_entry(home).metadata;
  if (original && original->files == copy.metadata->files &&
      vital_damage_in(home, *original).empty())
    try_to_free_space([&] { remove(aside, aside); });
}

void CheckpointDir::point_latest_to(const std::string& name) {
  const Path latest = folder_ / kLatest;
  if (is_there(latest) && !fs::is_symlink(latest)) return;
  const Path draft = unique_hidden(kLatest, kDraft);
  if (!disk_.symbolic_link(name, draft)) return;
  disk_.rename(draft, latest);
  disk_.sync_folder(folder_);
}

}  // namespace weightsync::trainer_side
