// Lists the checkpoints in a run's folder. It only reads, and needs no lock.
#pragma once

#include "sync/checkpoint/metadata.h"

namespace weightsync {

constexpr const char* kLatest = "latest";
/// While a checkpoint is being replaced, the old one is named ".NAME" plus this suffix.
constexpr std::string_view kReplaced = ".weightsync-replaced";
/// A checkpoint whose name a save needed is renamed to "NAME" plus this suffix, and perhaps a
/// number. No reader picks it unless the user names it.
constexpr std::string_view kSetAside = ".set-aside";
/// An empty file named ".NAME.KEY" plus this suffix marks a checkpoint that has yet to be uploaded.
constexpr std::string_view kUploadMark = ".weightsync-upload";

/// An entry of a run's folder.
struct FolderEntry {
  enum Kind : uint8_t { kCheckpoint, kSetAsideCheckpoint, kOther };

  std::string name;
  Path path;
  std::optional<CheckpointMetadata> metadata;  // without its list of tensors
  std::string digest;                          // the version digest of the exported tensors
  std::string fault;                           // why the metadata could not be read
  Kind kind = kCheckpoint;
  bool has_newer_format = false;
  bool is_user_made = false;  // the user made it: a link, a copy or a renamed checkpoint
  bool is_linked_to = false;  // a symlink in the same folder points to it
  bool is_write_protected = false;
  /// The run has resumed from an earlier checkpoint, and its newest checkpoint does not descend
  /// from this one.
  bool is_abandoned = false;
  std::vector<Path> upload_marks;
  std::filesystem::file_time_type written;  // the modification time of the metadata file
};

/// Returns whether weightsync wrote the folder, as its metadata or its other files show.
bool is_a_checkpoint(const Path& folder);
/// Reads the entry of one checkpoint. A failure to read its metadata is stored in `fault`.
FolderEntry read_entry(const Path& checkpoint);
/// Returns the entry for a checkpoint with this metadata.
FolderEntry entry_from(CheckpointMetadata metadata);

/// Sorts from oldest to newest, and sets `is_abandoned`. Runs are ordered by their last save, and
/// one run's checkpoints by restarts, step and time. Entries without metadata come last.
void sort_by_age(std::vector<FolderEntry>& all);

/// Returns the folder's entries, sorted by age, except for hidden ones, empty folders and the link
/// `latest`. A missing folder has no entries. Unchanged metadata in `earlier` is not read again.
std::vector<FolderEntry> list_entries(const Path& folder,
                                      const std::vector<FolderEntry>& earlier = {});
/// Returns the entries that are checkpoints and are not set aside.
std::vector<FolderEntry> list_checkpoints(const Path& folder,
                                          const std::vector<FolderEntry>& earlier = {});
/// Returns the last checkpoint that has metadata, or null.
const FolderEntry* newest_of(const std::vector<FolderEntry>& all);

/// A copy of a run's folder may have an outdated checkpoint in place of the link `latest`, or lack
/// the link. Given such a `latest`, this returns the newest checkpoint. Other paths stay as they
/// are.
Path resolve_latest(const Path& path);

/// Returns the name of the checkpoint that `file` marks for upload, or "" if it is no such mark.
std::string marked_for_upload(const Path& file);

/// Throws unless `name` is a single plain file name that is not reserved in a run's folder.
void require_checkpoint_name(const std::string& name);

}  // namespace weightsync
