// The file operations on a run's folder of checkpoints.
#pragma once

#include <functional>
#include <set>

#include "sync/checkpoint/disk.h"
#include "sync/checkpoint/listing.h"
#include "trainer_side/checkpoint/folder_lock.h"

namespace weightsync::trainer_side {

/// The only writer of its folder. One thread at a time may use it.
///
/// A checkpoint is written as a hidden draft, and then renamed. A checkpoint that is replaced or
/// pruned is first renamed to a hidden name, and then deleted. So a crash at any point leaves each
/// checkpoint whole or absent, and the next `recover` cleans up. Only drafts, and files that a
/// checkpoint's metadata lists, are ever deleted.
class CheckpointDir {
 public:
  /// Creates and locks the folder. Throws if another writer, in any process, holds it.
  CheckpointDir(const Path& folder, Disk& disk);

  const Path& folder() const { return folder_; }
  /// Cleans up after a crash. Also creates and locks the folder again if it has been removed.
  void recover();

  /// Returns a draft: a new, empty folder that readers ignore.
  Path begin(const std::string& name);
  /// Adds the metadata to a draft whose files are synced, and renames the draft to `name`. An
  /// existing checkpoint of that name is replaced, and the user's own files in it are moved over.
  void complete(const Path& draft, const CheckpointMetadata& metadata, const std::string& name);
  /// Replaces only a checkpoint's metadata.
  void amend(const std::string& name, const CheckpointMetadata& metadata);
  void mark_for_upload(const std::string& name);
  /// Renames `path` to a free name with the kSetAside suffix, and returns that name.
  std::string set_aside(const Path& path, const std::string& name);
  /// Deletes a checkpoint. If it has lost its metadata, the files that `alike` lists count as ours.
  void remove(const FolderEntry& checkpoint, const FolderEntry& alike);

  /// Moves or removes a copy of a checkpoint that has replaced the symbolic link `latest`.
  void clear_copy_at_latest();
  /// Does nothing if `latest` is the user's own file or folder, or the file system has no links.
  void point_latest_to(const std::string& name);

  /// Runs a step that only frees space. A failure is logged once, and is not thrown.
  void try_to_free_space(const std::function<void()>& step);

 private:
  Path hidden(const std::string& name, std::string_view suffix) const;
  Path unique_hidden(const std::string& name, std::string_view suffix) const;
  Path hide(const std::string& name, std::string_view suffix);
  void clear_away(const Path& path, const std::string& name);
  void move_over(const Path& from, const Path& to);

  Path folder_;
  Disk& disk_;
  std::optional<FolderLock> lock_;
  std::set<std::string> logged_;
};

}  // namespace weightsync::trainer_side
