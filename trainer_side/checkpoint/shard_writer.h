// Writes each rank's bytes into the files of a draft checkpoint.
#pragma once

#include <map>

#include "sync/checkpoint/disk.h"
#include "sync/collective/socket_group.h"

namespace weightsync::trainer_side {

/// A rank sends its bytes towards rank 0 instead of writing them if it cannot see the draft, or if
/// the file is shared and the rank is on another host than rank 0. The first rank on the way that
/// can write them does.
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
  /// Collective. Writes or passes on what other ranks have sent since the last call.
  void relay();
  /// Collective. Syncs the files.
  void finish();

 private:
  bool writes_itself(Kind kind) const;
  void write_here(const std::string& file, Kind kind, std::span<const std::byte> bytes,
                  int64_t offset);

  SocketGroup& socket_group_;
  Disk& disk_;
  Path draft_;
  bool sees_draft_ = false;
  bool is_on_first_host_ = false;
  std::map<std::string, File> files_;
  std::exception_ptr failure_;
};

}  // namespace weightsync::trainer_side
