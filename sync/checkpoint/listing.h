// The checkpoints in a run's folder, as a reader sees them. It needs no lock.
#pragma once

#include "sync/checkpoint/metadata.h"

namespace weightsync {

constexpr const char* kLatest = "latest";
/// While a checkpoint is replaced, the old one is ".NAME" and this.
constexpr std::string_view kReplaced = ".weightsync-replaced";
/// A checkpoint that was in a save's way is "NAME" and this, and perhaps a number. No reader takes
/// it by itself.
constexpr std::string_view kSetAside = ".set-aside";
/// An empty file ".NAME.KEY" and this marks a checkpoint that has yet to be uploaded.
constexpr std::string_view kUploadMark = ".weightsync-upload";

/// An entry of a run's folder.
struct FolderEntry {
  enum Kind : uint8_t { kCheckpoint, kSetAsideCheckpoint, kOther };

  std::string name;
  Path path;
  std::optional<CheckpointMetadata> record;  // with no tensors
  std::string digest;                        // the version digest of the exported tensors
  std::string fault;                         // why there is no record
  Kind kind = kCheckpoint;
  bool has_newer_format = false;
  bool is_users = false;      // a link, a copy, or one that was renamed
  bool is_linked_to = false;  // by a link in the same folder
  bool is_write_protected = false;
  /// The run has gone back to an earlier checkpoint, and its newest does not descend from this one.
  bool is_abandoned = false;
  std::vector<Path> upload_marks;
  std::filesystem::file_time_type written;  // of the record
};

/// Whether weightsync has written the folder, as its record or its other files show.
bool is_a_checkpoint(const Path& folder);
FolderEntry look_at(const Path& checkpoint);
/// The entry that a checkpoint with this record would be.
FolderEntry listed_from(CheckpointMetadata record);

/// Sorts from the oldest to the newest. Runs are in the order in which they last saved, and one
/// run's checkpoints in the order of restarts, step and time. Entries with no record come last.
/// It also sets `is_abandoned`.
void sort_by_age(std::vector<FolderEntry>& all);

/// All entries but hidden ones, empty folders and the link `latest`, sorted by age. A folder that
/// does not exist has none. Records that an `earlier` list has are not read again.
std::vector<FolderEntry> list_entries(const Path& folder,
                                      const std::vector<FolderEntry>& earlier = {});
/// The entries that are checkpoints, and are not set aside.
std::vector<FolderEntry> list_checkpoints(const Path& folder,
                                          const std::vector<FolderEntry>& earlier = {});
/// The last checkpoint that has a record, or null.
const FolderEntry* newest_of(const std::vector<FolderEntry>& all);

/// A copy of a run's folder may have an outdated checkpoint in place of the link `latest`, or lack
/// the link. Given such a `latest`, this returns the newest checkpoint. Other paths stay as they
/// are.
Path resolve_latest(const Path& path);

/// The name of the checkpoint that the file marks for upload, or else an empty string.
std::string marked_for_upload(const Path& file);

/// Refuses what is not one plain name, or is a name that the folder has another use for.
void require_checkpoint_name(const std::string& name);

}  // namespace weightsync
