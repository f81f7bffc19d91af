// The protocol that the tcp, shm and cuda_ipc transports share. They differ only in how a chunk's
// bytes get across. For each version:
// 1. The sender sends kBegin, and the snapshot's descriptor if the engine maps it.
// 2. The engine grants credit, in bytes, with kCredit frames, and grants more as it consumes
//    chunks.
// 3. The sender sends its deltas, then a kChunk for each raw chunk as credit allows, then kEnd.
// 4. The engine answers kDone once it has consumed every chunk.
#pragma once

#include "sync/transport/frame_stream.h"
#include "sync/transport/snapshot_reader.h"
#include "sync/transport/socket_receiver.h"

namespace weightsync {

/// The flow-control window: how many bytes a sender may be ahead of what the engine has consumed.
constexpr int64_t kWindow = 32 << 20;

class FramedSender : public Sender {
 public:
  /// Chunks are split to at most `largest_chunk` bytes, a multiple of 64. With `readers`, each
  /// chunk's bytes follow its frame. Otherwise the engine maps the snapshot.
  FramedSender(Socket socket, int64_t largest_chunk,
               std::shared_ptr<SnapshotReaderPool> readers = nullptr)
      : socket_(std::move(socket)), largest_chunk_(largest_chunk), readers_(std::move(readers)) {}
  ~FramedSender() override { socket_.shut_down(); }

  void start(Shipment shipment, Deadline deadline) final;
  void finish(Deadline deadline) final;
  double seconds_taken() const final { return seconds_taken_; }
  bool connected() const final { return socket_.connected(); }
  void abort() final { socket_.shut_down(); }

 private:
  static void send_deltas(const Shipment& shipment, FrameWriter& frames);
  void await_capture(const Snapshot& snapshot, int64_t end, Deadline deadline) const;
  void send_chunks(const Shipment& shipment, int64_t credit, FrameWriter& frames,
                   Deadline deadline);

  Socket socket_;
  int64_t largest_chunk_;
  std::shared_ptr<SnapshotReaderPool> readers_;
  Shipment shipment_;
  double seconds_taken_ = 0;
};

class FramedReceiver : public SocketReceiver {
 public:
  FramedReceiver(std::shared_ptr<Listener> listener, std::string key, int64_t window = kWindow)
      : SocketReceiver(std::move(listener), std::move(key)), window_(window) {}

  void receive(uint64_t sequence, ChunkSink& sink, Deadline deadline) final;

 protected:
  /// Reads the descriptor that precedes the chunks, and maps the snapshot. Returns null if the
  /// transport maps none. This method and `receive_chunk` run on several threads at once.
  virtual std::shared_ptr<MappedSnapshot> receive_snapshot(Socket& /*socket*/,
                                                           Deadline /*deadline*/) {
    return nullptr;
  }
  /// Delivers the bytes of one raw chunk to the sink.
  virtual void receive_chunk(FrameReader& frames, const std::shared_ptr<MappedSnapshot>& mapped,
                             const Chunk& chunk, ChunkSink& sink) = 0;

 private:
  void receive_from(std::vector<Socket*> senders, uint64_t sequence, ChunkSink& sink,
                    Deadline deadline);
  void receive_chunks(Socket& socket, const std::shared_ptr<MappedSnapshot>& mapped,
                      uint64_t sequence, ChunkSink& sink, Deadline deadline);

  int64_t window_;
};

}  // namespace weightsync
