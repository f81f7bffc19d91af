// Passes a snapshot's file descriptor over a local socket, so that the engine can map the snapshot.
#pragma once

#include <map>
#include <mutex>

#include "sync/transport/framed.h"

namespace weightsync {

/// Sends the snapshot's descriptor, and the ids of the snapshots that the trainer may reuse.
void send_snapshot(Socket& socket, const Shipment& shipment, Deadline deadline);

/// An engine's cache of mapped snapshots. Mappings are cached because rebuilding their page tables
/// costs more than hashing their contents. Thread-safe.
class MappedSnapshots {
 public:
  using Map = std::function<std::shared_ptr<Memory>(const Fd& file, int64_t size)>;

  /// Reads what `send_snapshot` sent, and returns that snapshot's mapping. Evicts the snapshots
  /// that the trainer will not reuse.
  std::shared_ptr<MappedSnapshot> receive_snapshot(Socket& socket, const Map& map,
                                                   Deadline deadline);
  void clear();

 private:
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<MappedSnapshot>> mapped_snapshots_;
};

/// Offers the chunks of a mapped snapshot for use in place, and copies those that the sink refuses.
class MappedChunkReader final : public ChunkReader {
 public:
  MappedChunkReader(std::shared_ptr<MappedSnapshot> mapped, ChunkSink& sink)
      : mapped_(std::move(mapped)), sink_(sink) {}
  void take(FrameReader& frames, const Chunk& chunk) override;

 private:
  std::shared_ptr<MappedSnapshot> mapped_;
  ChunkSink& sink_;
};

}  // namespace weightsync
