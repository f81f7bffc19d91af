// The interface to the file system for every change to a folder of checkpoints. The tests override
// it to make any call fail, and to lose data that was not synced.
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
  /// Succeeds if the folder already exists.
  virtual void make_folder(const Path& path);
  virtual void rename(const Path& from, const Path& to);
  /// `hard_link` and `symbolic_link` return false if the file system does not support such a link
  /// between these paths.
  virtual bool hard_link(const Path& from, const Path& to);
  virtual bool symbolic_link(const Path& target, const Path& at);
  /// Removes a file or an empty folder, which may already be gone. Returns false if the folder is
  /// not empty.
  virtual bool remove(const Path& path);

  /// Creates the file, and syncs it.
  void write_new_file(const Path& path, std::string_view bytes);
  void sync_folder(const Path& path);
  /// Creates the folder and its parents, and syncs them so that they survive a power cut.
  void make_folders(const Path& path);
  void remove_tree(const Path& path);
};

}  // namespace weightsync
