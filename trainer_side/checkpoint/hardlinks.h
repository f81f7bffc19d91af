// Finds a file of frozen weights in other checkpoints, so that a new one can link to it.
#pragma once

#include <mutex>

#include "sync/checkpoint/listing.h"

namespace weightsync::trainer_side {

/// Thread-safe.
class HardlinkIndex {
 public:
  /// Each is a checkpoint, or a folder of them.
  explicit HardlinkIndex(const std::vector<Path>& places) {
    for (const Path& place : places) places_[place];
  }

  /// By the records alone, and by what `find` has learnt.
  bool may_have(const FileChecksum& checksum);
  /// One that is intact. Each is hashed once, for as long as it does not change.
  std::optional<Path> find(const FileChecksum& checksum);

 private:
  using FileIdentity = std::array<int64_t, 5>;
  std::vector<std::pair<Path, FileIdentity>> candidates(const FileChecksum& checksum);

  std::mutex mutex_;
  std::map<Path, std::vector<FolderEntry>> places_;
  std::map<FileIdentity, bool> is_intact_;
};

}  // namespace weightsync::trainer_side
