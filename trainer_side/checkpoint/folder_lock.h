// Keeps a second writer out of a run's folder. The system frees the lock when its process ends,
// however that happens, and a forked child, such as a data loader's worker, does not hold it.
#pragma once

#include "sync/base/file.h"

namespace weightsync::trainer_side {

/// The lock has two parts. A locked file in the folder also keeps out writers on other hosts. A
/// lock on the folder's name, taken in its parent, still holds on this host if the folder is
/// removed and created again. On a file system without such locks, nothing is locked.
class FolderLock {
 public:
  /// Throws if another writer holds the folder, which must exist.
  explicit FolderLock(Path folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

  /// Locks the folder again, if the locked file has been removed.
  void renew();

 private:
  class Descriptor;
  bool has_its_file() const;
  void lock_file();
  void lock_name();

  Path folder_;
  std::unique_ptr<Descriptor> file_;
  std::unique_ptr<Descriptor> parent_;
};

}  // namespace weightsync::trainer_side
