// The one writer of a run's folder. A crash at any point of any method leaves each checkpoint whole
// or absent, and the next `recover` tidies up. It deletes only files that a record lists, and
// drafts.
#pragma once

#include <functional>
#include <set>

#include "sync/checkpoint/disk.h"
#include "sync/checkpoint/listing.h"
#include "trainer_side/checkpoint/folder_lock.h"

namespace weightsync::trainer_side {

/// One thread at a time may use it.
class CheckpointDir {
 public:
  /// Creates the folder, and refuses one that has another keeper, in any process.
  CheckpointDir(const Path& folder, Disk& disk);

  const Path& folder() const { return folder_; }
  /// Also creates and locks the folder again, if it has been removed.
  void recover();

  /// A new, empty folder that no reader looks at.
  Path begin(const std::string& name);
  /// Adds the record to a draft whose files are synced, and gives it its name. A checkpoint of that
  /// name is replaced, and the user's own files in it are moved over.
  void complete(const Path& draft, const CheckpointMetadata& record, const std::string& name);
  /// Replaces the record alone.
  void amend(const std::string& name, const CheckpointMetadata& record);
  void mark_for_upload(const std::string& name);
  /// Returns the name that it has now.
  std::string set_aside(const Path& path, const std::string& name);
  /// If it has lost its record, the files that `alike` lists count as ours.
  void remove(const FolderEntry& checkpoint, const FolderEntry& alike);

  /// Clears away a copy of a checkpoint that has taken the place of the link `latest`.
  void clear_copy_at_latest();
  /// Leaves a `latest` that is the user's own, and does nothing where there are no links.
  void point_latest_to(const std::string& name);

  /// Runs a step that only frees space. Its failure is logged, once, and is not thrown.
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
