// The one writer of a run's folder. A crash at any point of any method leaves each checkpoint whole
// or absent, and the next `recover` tidies up. It deletes only files that a record lists, and
// drafts.
#pragma once

#include "sync/disk.h"
#include "sync/run_folder.h"

namespace weightsync::trainer_side {

/// One thread at a time may use it.
class Keeper {
 public:
  /// Creates the folder, and refuses one that has another keeper, in any process.
  Keeper(const Path& folder, Disk& disk);
  ~Keeper();
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;

  const Path& folder() const { return folder_; }
  void recover();

  /// A new, empty folder that no reader looks at.
  Path begin(const std::string& name);
  /// Adds the record to a draft whose files are synced, and gives it its name. A checkpoint of that
  /// name is replaced, and the user's own files in it are moved over.
  void complete(const Path& draft, const Record& record, const std::string& name);
  /// Replaces the record alone.
  void amend(const std::string& name, const Record& record);
  void set_aside(const Path& path, const std::string& name);
  void remove(const std::string& name);
  /// Leaves a `latest` that is the user's own, and does nothing where there are no links.
  void point_latest_to(const std::string& name);

 private:
  Path hidden(const std::string& name, std::string_view suffix) const;
  Path draft_for(const std::string& name) const;
  void clear_away(const Path& path, const std::string& name);
  void move_over(const Path& from, const Path& to);

  Path folder_;
  Disk& disk_;
  std::shared_ptr<Mapping> lock_;
};

}  // namespace weightsync::trainer_side
