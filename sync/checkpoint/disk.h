// The seam to the file system, for all that changes a folder of checkpoints. The tests override it
// to fail any call, and to lose what was not synced.
#pragma once

#include "sync/base/file.h"

namespace weightsync {

/// Thread-safe. Every error names its file.
class Disk {
 public:
  Disk() = default;
  virtual ~Disk() = default;
  Disk(const Disk&) = delete;
  Disk& operator=(const Disk&) = delete;

  virtual File open(const Path& path, File::Mode mode) { return {path, mode}; }
  virtual void write(File& file, std::span<const std::byte> bytes, int64_t offset) {
    file.write(bytes, offset);
  }
  virtual void sync(File& file) { file.sync(); }
  /// It may exist already.
  virtual void make_folder(const Path& path);
  virtual void rename(const Path& from, const Path& to);
  /// These two return false where the file system has no such links, or none between the two.
  virtual bool hard_link(const Path& from, const Path& to);
  virtual bool symbolic_link(const Path& target, const Path& at);
  /// Of a file or an empty folder, which may be gone already. Returns false if the folder has
  /// files.
  virtual bool remove(const Path& path);

  /// Creates the file, and syncs it.
  void write_new_file(const Path& path, std::string_view bytes);
  void sync_folder(const Path& path);
  /// With its parents, and so that all of them survive a power cut.
  void make_folders(const Path& path);
  void remove_tree(const Path& path);
};

}  // namespace weightsync
