#pragma once

#include <array>
#include <optional>
#include <span>

#include "sync/transport/chunk.h"
#include "sync/transport/snapshot.h"

namespace weightsync {

/// Gives the host a snapshot's bytes. From a GPU they pass through two pinned buffers, of which one
/// fills while the other is used. One thread at a time may use it.
class SnapshotReader {
 public:
  using Take = std::function<void(std::span<const std::byte>)>;

  /// Calls `take` with bytes [at, at + size), in one or more parts.
  void read(const Snapshot& snapshot, int64_t at, int64_t size, Deadline deadline,
            const Take& take);
  /// Likewise with a chunk's bytes, and none from its gaps.
  void read(const Snapshot& snapshot, const Chunk& chunk, Deadline deadline, const Take& take);

  /// One snapshot's reads lie within one of these, which must end before the lease does.
  class Reading {
   public:
    explicit Reading(SnapshotReader& reader) : reader_(reader) {}
    ~Reading();
    Reading(const Reading&) = delete;
    Reading& operator=(const Reading&) = delete;

   private:
    SnapshotReader& reader_;
  };

 private:
  struct Buffer {
    std::shared_ptr<Memory> memory;
    int64_t page = -1;  // of the snapshot
    gpu::Mark filled;
  };
  Buffer& fetch(const Snapshot& snapshot, int64_t page);

  std::array<Buffer, 2> buffers_;
  std::vector<std::byte> packed_;
  std::optional<gpu::Stream> stream_;
};

}  // namespace weightsync
