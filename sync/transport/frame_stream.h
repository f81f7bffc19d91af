// Sends many frames and small payloads with one system call, and reads them with two. A kBatch
// frame says how many bytes follow that the reader should take at once.
#pragma once

#include "sync/transport/frame.h"

namespace weightsync {

class FrameWriter {
 public:
  FrameWriter(Socket& socket, uint64_t sequence, Deadline deadline)
      : socket_(socket), sequence_(sequence), deadline_(deadline) {}

  void add(const Frame& frame);
  /// Queues a small payload. A large payload is sent at once, with no copy.
  void add(std::span<const std::byte> bytes);
  /// Sends what is queued, followed by `payload`.
  void flush(std::span<const std::byte> payload = {});

 private:
  Socket& socket_;
  uint64_t sequence_;
  Deadline deadline_;
  /// Space for a kBatch frame, and then what is queued, which begins with a frame.
  std::vector<std::byte> batch_ = std::vector<std::byte>(sizeof(Frame));
};

class FrameReader {
 public:
  FrameReader(Socket& socket, uint64_t sequence, Deadline deadline)
      : socket_(socket), sequence_(sequence), deadline_(deadline) {}

  /// Returns the next kChunk, kSource, kWaiting or kEnd.
  Frame next();
  void read(std::span<std::byte> payload);
  /// Reads the bytes that have already arrived, and returns their count. It never blocks.
  size_t read_ready(std::span<std::byte> payload);

 private:
  /// Fills the start of `into` from the batch, and returns the rest.
  std::span<std::byte> take_batched(std::span<std::byte> into);

  Socket& socket_;
  uint64_t sequence_;
  Deadline deadline_;
  std::vector<std::byte> batch_;
  size_t taken_ = 0;
};

}  // namespace weightsync
