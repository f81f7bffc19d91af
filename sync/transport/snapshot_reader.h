// Reads a snapshot's bytes on the host, wherever the snapshot is.
#pragma once

#include <array>
#include <list>
#include <mutex>
#include <optional>
#include <span>

#include "sync/transport/chunk.h"
#include "sync/transport/snapshot.h"

namespace weightsync {

/// A snapshot on a GPU is double-buffered through pinned memory: one buffer fills while the caller
/// reads the other. Only one thread at a time may use a reader.
class SnapshotReader {
 public:
  using Take = std::function<void(std::span<const std::byte>)>;

  /// Calls `take` with bytes [at, at + size), in one or more parts.
  void read(const Snapshot& snapshot, int64_t at, int64_t size, Deadline deadline,
            const Take& take);
  /// Calls `take` with a chunk's bytes, leaving out its gaps.
  void read(const Snapshot& snapshot, const Chunk& chunk, Deadline deadline, const Take& take);

  /// A scope that must enclose all reads of one snapshot. It must end before the snapshot's lease
  /// does, because it waits for the prefetch.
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
    int64_t page = -1;  // which page of the snapshot it holds, or -1
    gpu::SharedEvent filled;
  };
  void fill(Buffer& buffer, const Snapshot& snapshot, int64_t at, int64_t end);
  Buffer& fetch(const Snapshot& snapshot, int64_t page);

  std::array<Buffer, 2> buffers_;
  std::vector<std::byte> packed_;
  std::optional<gpu::Stream> stream_;
};

/// Lends readers to the senders to one engine. So their buffers grow with the threads that send,
/// and not with the engine's workers. Thread-safe.
class SnapshotReaderPool {
 public:
  /// The reader is free again when the result is destroyed.
  std::shared_ptr<SnapshotReader> borrow();

 private:
  std::mutex mutex_;
  std::list<SnapshotReader> all_;
  std::vector<SnapshotReader*> free_;
};

}  // namespace weightsync
