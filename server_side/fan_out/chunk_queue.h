// The chunks that a worker has received, and has yet to pass on.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <shared_mutex>

#include "sync/transport/transport.h"

namespace weightsync::server_side {

/// A raw chunk names its place in the staging buffer, so the queue holds no copy of it, and a slow
/// peer never holds the receiving threads up. Thread-safe.
class ChunkQueue {
 public:
  /// `unsettled` is the sink, if its copies into the buffer may still be under way when a chunk is
  /// pushed. It must live until `close`.
  explicit ChunkQueue(ChunkSink* unsettled) : unsettled_(unsettled) {}

  void push(const Chunk& chunk);
  void push(CodedChunk chunk);
  /// Says that no more chunks will come. Unless `is_whole`, the queued chunks are dropped.
  void close(bool is_whole);

  /// A Shipment::More. It needs no deadline, because `close` follows the end of the receive.
  bool take(Shipment& to, const std::function<void()>& before_waiting);

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Chunk> raw_;
  std::deque<CodedChunk> coded_;
  bool is_closed_ = false;

  std::shared_mutex sink_mutex_;
  ChunkSink* unsettled_;
};

}  // namespace weightsync::server_side
