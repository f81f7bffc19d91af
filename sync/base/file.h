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
  /// These two are of a regular file.
  int64_t size() const;
  std::shared_ptr<Mapping> map() const;
  /// Unlike a mapping's, a failure of this does not end the process.
  void read(std::span<std::byte> into, int64_t offset) const;
  void write(std::span<const std::byte> bytes, int64_t offset);
  /// Makes a file's bytes, or a folder's entries, survive a power cut.
  void sync();

 private:
  Path path_;
  Fd fd_;
};

/// Refuses a file of more than `limit` bytes.
std::string read_text(const Path& path, size_t limit);

/// Whether it lies on tmpfs.
bool is_in_memory(const Path& path);

/// In the order of their names.
std::vector<Path> entries_of(const Path& folder);

}  // namespace weightsync
