// Finds an identical file of frozen weights in other checkpoints, for a new checkpoint to
// hard-link.
#pragma once

#include <mutex>

#include "sync/checkpoint/listing.h"

namespace weightsync::trainer_side {

/// Thread-safe.
class HardlinkIndex {
 public:
  /// Each of `places` is a checkpoint, or a folder of checkpoints.
  explicit HardlinkIndex(const std::vector<Path>& places) {
    for (const Path& place : places) places_[place];
  }

  /// Returns whether a file with this checksum is listed and not known to be damaged. Hashes
  /// nothing.
  bool may_have(const FileChecksum& checksum);
  /// Returns an intact file with this checksum. A file is hashed only once, unless it changes.
  std::optional<Path> find(const FileChecksum& checksum);

 private:
  using FileIdentity = std::array<int64_t, 5>;
  std::vector<std::pair<Path, FileIdentity>> candidates(const FileChecksum& checksum);

  std::mutex mutex_;
  std::map<Path, std::vector<FolderEntry>> places_;
  std::map<FileIdentity, bool> is_intact_;
};

}  // namespace weightsync::trainer_side
