// Writes each rank's bytes into a draft's files. A rank that cannot see the draft, or is on another
// host than a file's other writers, hands its bytes to rank 0.
#pragma once

#include <map>

#include "sync/checkpoint/disk.h"
#include "trainer_side/collective/socket_group.h"

namespace weightsync::trainer_side {

class ShardWriter {
 public:
  /// Collective. Rank 0 has made the draft, and the files that several ranks write to.
  ShardWriter(SocketGroup& socket_group, Disk& disk, Path draft);

  enum Kind : uint8_t { kCommon, kOwn };
  /// A failure of the disk is kept for `finish`, so that the ranks stay in step.
  void write(const std::string& file, Kind kind, std::span<const std::byte> bytes, int64_t offset);
  /// Returns false if it has to be written instead.
  bool link(const Path& source, const std::string& file);
  /// Collective. Rank 0 writes what the others have handed it since the last call.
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
