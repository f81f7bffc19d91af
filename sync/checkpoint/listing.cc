#include "sync/checkpoint/listing.h"

#include <fcntl.h>

#include <ranges>
#include <set>

#include "sync/checkpoint/safetensors.h"

namespace weightsync {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLongestName = 180;  // leaves space for what is added to the name during a save

bool has_our_weights(const Path& file) {
  try {
    if (file.extension() != ".safetensors") return false;
    const auto mapping = File(file, File::kRead).map();
    return is_marked({mapping->data(), static_cast<size_t>(mapping->size())});
  } catch (const std::exception&) {
    return false;
  }
}

fs::file_time_type metadata_time(const Path& checkpoint) {
  std::error_code absent;
  return fs::last_write_time(checkpoint / kMetadataFile, absent);
}

// Returns "" if the entry is hidden. A checkpoint that is being replaced is listed under its
// original name until the replacement exists.
std::string name_of_entry(const Path& entry) {
  std::string name = entry.filename();
  if (name.starts_with('.') && name.ends_with(kReplaced) && name.size() > kReplaced.size()) {
    name = name.substr(1, name.size() - 1 - kReplaced.size());
    if (fs::exists(entry.parent_path() / name)) return "";
  }
  return name.starts_with('.') ? "" : name;
}

// The mode bits are respected even for root, who could write regardless.
bool is_write_protected(const Path& folder) {
  const auto is_read_only = [](const Path& path) {
    std::error_code gone;
    return (fs::status(path, gone).permissions() & fs::perms::owner_write) == fs::perms::none;
  };
  return is_read_only(folder) || is_read_only(folder / kMetadataFile) ||
         (faccessat(AT_FDCWD, folder.c_str(), W_OK, AT_EACCESS) != 0 && errno == EACCES);
}

// Whether the entry has a name that weightsync would have given it.
bool has_its_own_name(const FolderEntry& listed) {
  const size_t end = listed.name.find(kSetAside);
  const std::string stem = listed.name.substr(0, end);
  const bool has_its_stem = !listed.metadata || listed.metadata->name == stem;
  if (end == std::string::npos) return has_its_stem;
  return (has_its_stem || stem == kLatest) &&
         listed.name.find_first_not_of("-0123456789", end + kSetAside.size()) == std::string::npos;
}

// Returns the names of the folder's entries that the symlinks among `entries` point to or into.
std::set<std::string> link_targets(const Path& folder, const std::vector<Path>& entries) {
  std::set<std::string> names;
  std::error_code gone;
  for (const Path& entry : entries) {
    if (entry.filename() == kLatest || !fs::is_symlink(entry, gone)) continue;
    // A link to `latest` moves on with each save, so it protects no checkpoint.
    if (fs::read_symlink(entry, gone).filename() == kLatest) continue;
    const Path within = fs::canonical(entry, gone).lexically_relative(fs::canonical(folder, gone));
    if (!within.empty()) names.insert(*within.begin());
  }
  return names;
}

// Follows each run from its newest checkpoint back through the resumes that led there.
void mark_abandoned(std::vector<FolderEntry>& by_age) {
  struct Ancestry {
    PlaceInRun last;                   // the oldest checkpoint so far that is not abandoned
    std::optional<PlaceInRun> source;  // where the process that saved `last` had resumed from
  };
  std::map<std::string, Ancestry> ancestries;  // by run
  for (FolderEntry& each : std::views::reverse(by_age)) {
    if (!each.metadata) continue;
    const CheckpointMetadata& metadata = *each.metadata;
    const Ancestry own{{metadata.restarts, metadata.step}, metadata.resumed_from};
    Ancestry& ancestry = ancestries.try_emplace(metadata.run, own).first->second;
    const PlaceInRun bound = metadata.restarts == ancestry.last.restarts
                                 ? ancestry.last
                                 : ancestry.source.value_or(ancestry.last);
    each.is_abandoned = metadata.restarts > bound.restarts || metadata.step > bound.step;
    if (!each.is_abandoned) ancestry = own;
  }
}

}  // namespace

bool is_a_checkpoint(const Path& folder) {
  std::error_code unreadable;  // such as lost+found
  if (!fs::is_directory(folder, unreadable)) return false;
  if (fs::is_regular_file(folder / kMetadataFile, unreadable) ||
      fs::exists(folder / kResumeFolder / "rank-0.json", unreadable))
    return true;
  // A run's folder may have a link to a checkpoint's weights, or a copy of them.
  const auto has_metadata = [&](const Path& entry) {
    return fs::is_regular_file(entry / kMetadataFile, unreadable);
  };
  return std::ranges::any_of(fs::directory_iterator(folder, unreadable), has_our_weights) &&
         std::ranges::none_of(fs::directory_iterator(folder, unreadable), has_metadata);
}

FolderEntry entry_from(CheckpointMetadata metadata) {
  FolderEntry listed{.name = metadata.name,
                     .digest = version_digest(metadata.tensors, metadata.digests)};
  metadata.tensors = Manifest();
  metadata.digests = Digests();
  listed.metadata = std::move(metadata);
  return listed;
}

FolderEntry read_entry(const Path& checkpoint) {
  const fs::file_time_type written = metadata_time(checkpoint);
  FolderEntry listed;
  try {
    listed = entry_from(CheckpointMetadata::read(checkpoint));
  } catch (const Error& error) {
    listed.fault = error.what();
    listed.has_newer_format = dynamic_cast<const NewerFormat*>(&error) != nullptr;
  }
  listed.name = checkpoint.filename();
  listed.path = checkpoint;
  listed.written = written;
  listed.is_write_protected = is_write_protected(checkpoint);
  return listed;
}

void sort_by_age(std::vector<FolderEntry>& all) {
  // A run that is here only as the user's copies never counts as newer than a run that saved in
  // this folder.
  using LastSave = std::pair<bool, int64_t>;
  std::map<std::string, LastSave> last_saves;
  for (const FolderEntry& each : all) {
    if (!each.metadata) continue;
    LastSave& last = last_saves[each.metadata->run];
    last = std::max(
        last, {!each.is_user_made && each.kind == FolderEntry::kCheckpoint, each.metadata->time});
  }
  using Age = std::tuple<bool, LastSave, std::string, int64_t, int64_t, int64_t, bool>;
  const auto age_of = [&](const FolderEntry& each) {
    if (!each.metadata) return Age{true, {}, "", 0, 0, 0, false};
    const CheckpointMetadata& metadata = *each.metadata;
    return Age{
        false,         last_saves.at(metadata.run), metadata.run, metadata.restarts, metadata.step,
        metadata.time, !each.is_user_made};
  };
  std::multimap<Age, FolderEntry> sorted;  // a multimap keeps equal entries in order
  for (FolderEntry& each : all) {
    Age age = age_of(each);
    sorted.emplace(std::move(age), std::move(each));
  }
  all.clear();
  for (auto& [age, each] : sorted) all.push_back(std::move(each));
  mark_abandoned(all);
}

std::vector<FolderEntry> list_entries(const Path& folder, const std::vector<FolderEntry>& earlier) {
  if (!fs::exists(folder)) return {};
  std::map<Path, const FolderEntry*> known;
  for (const FolderEntry& each : earlier) {
    if (each.metadata && each.written == metadata_time(each.path)) known[each.path] = &each;
  }
  const std::vector<Path> entries = entries_of(folder);
  const std::set<std::string> linked = link_targets(folder, entries);
  std::map<std::string, std::vector<Path>> marks;
  for (const Path& entry : entries) marks[marked_for_upload(entry)].push_back(entry);

  std::vector<FolderEntry> all;
  for (const Path& entry : entries) {
    std::error_code gone;
    const std::string name = name_of_entry(entry);
    const bool is_link = fs::is_symlink(entry, gone);
    if (name.empty() || (is_link && name == kLatest)) continue;
    if (!is_link && fs::is_directory(entry, gone) && fs::is_empty(entry, gone)) continue;
    if (!is_a_checkpoint(entry)) {
      all.push_back({.name = name, .path = entry, .kind = FolderEntry::kOther});
      continue;
    }
    FolderEntry& listed =
        all.emplace_back(known.contains(entry) ? *known[entry] : read_entry(entry));
    listed.name = name;
    if (name.find(kSetAside) != std::string::npos) listed.kind = FolderEntry::kSetAsideCheckpoint;
    listed.is_user_made = is_link || !has_its_own_name(listed);
    listed.is_linked_to = linked.contains(name);
    listed.is_write_protected = is_write_protected(entry);
    listed.upload_marks = marks[name];
    // A copy in place of the link `latest` is listed only if its original is gone.
    if (name == kLatest && (!listed.metadata || is_a_checkpoint(folder / listed.metadata->name)))
      all.pop_back();
  }
  sort_by_age(all);
  return all;
}

std::vector<FolderEntry> list_checkpoints(const Path& folder,
                                          const std::vector<FolderEntry>& earlier) {
  std::vector<FolderEntry> all = list_entries(folder, earlier);
  std::erase_if(all, [](const FolderEntry& each) { return each.kind != FolderEntry::kCheckpoint; });
  return all;
}

const FolderEntry* newest_of(const std::vector<FolderEntry>& all) {
  const auto found = std::find_if(all.rbegin(), all.rend(), [](const FolderEntry& each) {
    return each.metadata && each.kind == FolderEntry::kCheckpoint;
  });
  return found == all.rend() ? nullptr : &*found;
}

Path resolve_latest(const Path& path) {
  const Path latest = path.has_filename() ? path : path.parent_path();
  if (latest.filename() != kLatest) return path;
  if (fs::exists(latest) && (fs::is_symlink(latest) || !is_a_checkpoint(latest))) return path;
  const std::vector<FolderEntry> all = list_checkpoints(fs::absolute(latest).parent_path());
  const FolderEntry* newest = newest_of(all);
  return newest == nullptr ? path : newest->path;
}

std::string marked_for_upload(const Path& file) {
  const std::string name = file.filename();
  if (!name.starts_with('.') || !name.ends_with(kUploadMark)) return "";
  return file.stem().stem().string().substr(1);
}

void require_checkpoint_name(const std::string& name) {
  const bool is_plain = std::ranges::none_of(
      name, [](char c) { return c == '/' || static_cast<unsigned char>(c) < 0x20; });
  const bool is_reserved = name.starts_with('.') || name.find(kSetAside) != std::string::npos ||
                           name == kLatest || name == kMetadataFile;
  if (is_plain && !is_reserved && !name.empty() && name.size() <= kLongestName) return;
  throw Error(
      Error::kCheckpoint,
      cat("a checkpoint cannot be named '", name.substr(0, kLongestName), "'. A name has 1 to ",
          kLongestName, " bytes and no slash, does not begin with a dot or hold '", kSetAside,
          "', and is neither '", kLatest, "' nor '", kMetadataFile, "'"));
}

}  // namespace weightsync
