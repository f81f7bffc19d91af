// Writes each rank's bytes into the files of a draft checkpoint.
#pragma once

#include <map>

#include "sync/checkpoint/disk.h"
#include "sync/collective/socket_group.h"

namespace weightsync::trainer_side {

/// A rank sends its bytes to rank 0 instead of writing them if it cannot see the draft, or if the
/// file is shared and the rank is on another host than rank 0.
class ShardWriter {
 public:
  /// Collective. Rank 0 must have made the draft, and the files that several ranks write to.
  ShardWriter(SocketGroup& socket_group, Disk& disk, Path draft);

  /// Whether several ranks write to a file, or only this rank.
  enum Kind : uint8_t { kCommon, kOwn };
  /// A disk error is kept for `finish` to throw, so that the ranks stay in step.
  void write(const std::string& file, Kind kind, std::span<const std::byte> bytes, int64_t offset);
  /// Makes `file` a hard link to `source`. Returns false if the file has to be written instead.
  bool link(const Path& source, const std::string& file);
  /// Collective. Rank 0 writes what the other ranks have sent to it since the last call.
  void relay();
  /// Collective. Syncs the files.
  void finish();

 private:
  struct RankAccess {
    bool sees_draft = false;
    std::array<char, 36> host{};
  };
  bool writes_itself(int rank, Kind kind) const;
  void write_here(const std::string& file, Kind kind, std::span<const std::byte> bytes,
                  int64_t offset);

  SocketGroup& socket_group_;
  Disk& disk_;
  Path draft_;
  std::vector<RankAccess> access_;
  std::map<std::string, File> files_;
  std::exception_ptr failure_;
};

}  // namespace weightsync::trainer_side
