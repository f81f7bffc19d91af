#include "sync/store/store.h"

#include <ranges>

#include "sync/checkpoint/reader.h"

namespace weightsync {
namespace {

template <typename Parsed>
Parsed read_and_parse(ObjectStorage& objects, const std::string& path) {
  const std::string text = objects.read_all(path, kLargestStoreFile);
  const std::string context = cat("cannot read ", objects.shown(), "/", path, ": ");
  try {
    return Parsed::parse(text);
  } catch (const NewerFormat& error) {
    throw NewerFormat(Error::kStore, context + error.what());
  } catch (const Error& error) {
    throw Error(Error::kStore, context + error.what());
  }
}

}  // namespace

std::vector<StoreEntry> Store::entries() const {
  std::vector<StoreEntry> entries;
  for (const std::string& name : objects_->list(kVersionsFolder)) {
    if (const auto entry = StoreEntry::named(name)) entries.push_back(*entry);
  }
  return entries;
}

std::vector<StoreEntry> Store::require_entries() const {
  objects_->require_bucket();
  std::vector<StoreEntry> all = entries();
  if (all.empty()) throw Error(Error::kStore, cat("there is no store with a version at ", shown()));
  return all;
}

VersionRecord Store::record_of(const StoreEntry& entry) const {
  auto record = read_and_parse<VersionRecord>(*objects_, entry.path());
  if (entry.kind == StoreEntry::kRollback ? record.key >= entry.key : record.key != entry.key)
    throw Error(Error::kStore, cat(shown(), "/", entry.path(), " holds another version's record"));
  return record;
}

std::shared_ptr<const AnchorIndex> Store::index_of(const std::string& anchor) const {
  std::unique_lock lock(mutex_);
  if (cached_index_.first == anchor) return cached_index_.second;
  lock.unlock();
  const auto index = std::make_shared<const AnchorIndex>(
      read_and_parse<AnchorIndex>(*objects_, path_in_anchor(anchor, kAnchorFile)));
  lock.lock();
  cached_index_ = {anchor, index};
  return index;
}

void Store::require_no_checkpoints() const {
  constexpr size_t kFoldersToTry = 3;
  const auto has_model = [](const std::vector<std::string>& names) {
    return std::ranges::any_of(names, [](const std::string& name) {
      return name == kMetadataFile || name.ends_with(kSingleSuffix);
    });
  };
  const std::vector<std::string> names = objects_->list("");
  if (is_store_listing(names)) return;
  const auto is_checkpoint = [&](const std::string& name) {
    return stays_inside(name) && std::ranges::count(objects_->list(name), kMetadataFile) > 0;
  };
  if (has_model(names) ||
      std::ranges::any_of(names | std::views::reverse | std::views::take(kFoldersToTry),
                          is_checkpoint)) {
    throw PermanentStoreError(
        cat(shown(),
            " holds a model or checkpoints, and a store needs a folder of its own. "
            "Only a relay follows checkpoints, and only in a folder on its host"));
  }
}

// A damaged record is no reason to refuse, as the writer's first version repairs the store.
void Store::require_same_run(const StoreEntry& entry, const std::string& run_id) const {
  const std::string text = objects_->read_all(entry.path(), kLargestStoreFile);
  std::string theirs;
  try {
    theirs = VersionRecord::parse(text).run_id;
  } catch (const NewerFormat& error) {
    throw restated(error, cat("cannot use ", shown(), ": "));
  } catch (const Error&) {
    return;
  }
  if (theirs.empty() || theirs == run_id) return;
  throw Error(Error::kFenced, cat(shown(), " belongs to the run '", theirs,
                                  "'. Give that run_id, or another store"));
}

// A version needs everything from its anchor on. If the list is stale, an earlier anchor is taken
// for that one, so more is kept.
void Store::prune(const std::vector<StoreEntry>& entries, int64_t keep_last) const {
  if (std::ssize(entries) <= keep_last) return;
  const std::span kept = std::span(entries).last(keep_last);
  std::string needed;
  for (const StoreEntry& entry : entries) {
    if (entry.kind == StoreEntry::kAnchor && entry.key <= kept.front().key) needed = entry.key;
  }
  if (entries.front().key >= needed) return;
  for (const StoreEntry& entry : kept) {
    if (entry.kind == StoreEntry::kRollback) needed = std::min(needed, record_of(entry).anchor);
  }
  // The newest goes first, and the data last, so that a crash leaves no visible version incomplete.
  for (const StoreEntry& entry : std::views::reverse(entries)) {
    if (entry.key < needed) objects_->remove(entry.path());
  }
  std::vector<std::string> surplus;
  for (const char* folder : {kAnchorsFolder, kDeltasFolder, kWritersFolder}) {
    for (const std::string& name : objects_->list(folder)) {
      const bool is_ours = is_key(name) || is_key(key_of(name, 0));
      if (is_ours && name < needed) surplus.push_back(cat(folder, "/", name));
    }
  }
  in_parallel_requests(surplus.size(), [&](size_t i) { objects_->remove(surplus[i]); });
}

Version Store::roll_back() const {
  const std::vector<StoreEntry> all = require_entries();
  if (all.back().kind == StoreEntry::kRollback) {
    throw Error(Error::kStore, cat(shown(),
                                   " is rolled back already, and goes back only one "
                                   "version. Publish an earlier checkpoint to go further"));
  }
  if (all.size() < 2)
    throw Error(Error::kStore, cat(shown(), " has no earlier version to go back to"));
  const VersionRecord previous = record_of(all[all.size() - 2]);
  index_of(previous.anchor);
  objects_->write(StoreEntry{all.back().key, StoreEntry::kRollback}.path(), previous.text());
  return previous.version;
}

bool is_store_listing(const std::vector<std::string>& names) {
  return std::ranges::count(names, kVersionsFolder) > 0 &&
         std::ranges::count(names, kAnchorsFolder) > 0;
}

bool is_store_folder(const Path& folder) {
  std::error_code unreadable;
  return std::filesystem::is_directory(folder / kVersionsFolder, unreadable) &&
         std::filesystem::is_directory(folder / kAnchorsFolder, unreadable);
}

}  // namespace weightsync
