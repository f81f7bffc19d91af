// Access to files and folders, with errors that name the path.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "sync/base/mapping.h"

namespace weightsync {

using Path = std::filesystem::path;

/// An open file. Every error names it.
class File {
 public:
  enum Mode : uint8_t { kRead, kWrite, kCreate };
  File(Path path, Mode mode);

  const Path& path() const { return path_; }
  /// `size` and `map` throw unless this is a regular file.
  int64_t size() const;
  std::shared_ptr<Mapping> map() const;
  /// Throws on an I/O error, whereas a failed read through a mapping kills the process.
  void read(std::span<std::byte> into, int64_t offset) const;
  void write(std::span<const std::byte> bytes, int64_t offset);
  /// Makes a file's bytes, or a folder's entries, survive a power cut.
  void sync();

 private:
  Path path_;
  Fd fd_;
};

/// Reads a whole file. Throws if it has more than `limit` bytes.
std::string read_text(const Path& path, size_t limit);

/// Returns whether the path is on tmpfs.
bool is_in_memory(const Path& path);

/// Returns the folder's entries, sorted by name.
std::vector<Path> entries_of(const Path& folder);

}  // namespace weightsync
