// The protocol that the tcp, rdma, shm and cuda_ipc transports share. They differ only in how a
// chunk's bytes get across. For each version:
// 1. The sender sends kBegin, and the snapshot's descriptor if the engine maps it.
// 2. The engine grants credit, in bytes, with kCredit frames, and grants more as it consumes
//    chunks. If the version has come from a peer, the engine answers kDone instead.
// 3. The sender sends its deltas, then a kChunk for each raw chunk as credit allows, then kEnd.
//    A worker that passes chunks on sends kWaiting whenever it has run out of them.
// 4. The engine answers kDone once it has consumed every chunk.
#pragma once

#include "sync/transport/frame_stream.h"
#include "sync/transport/snapshot_reader.h"
#include "sync/transport/socket_receiver.h"

namespace weightsync {

/// The flow-control window: how many bytes a sender may be ahead of what the engine has consumed.
constexpr int64_t kWindow = 32 << 20;
/// The window of a transport whose chunks do not pass through the socket.
constexpr int64_t kNoWindow = int64_t{1} << 60;

class FramedSender : public Sender {
 public:
  /// Chunks are split to at most `largest_chunk` bytes, a multiple of 64. With `readers`, each
  /// chunk's bytes follow its frame. Otherwise the engine maps or reads the snapshot.
  FramedSender(Socket socket, int64_t largest_chunk,
               std::shared_ptr<SnapshotReaderPool> readers = nullptr)
      : socket_(std::move(socket)), largest_chunk_(largest_chunk), readers_(std::move(readers)) {}
  ~FramedSender() override { socket_.shut_down(); }

  void start(Shipment shipment, Deadline deadline) final;
  void finish(Deadline deadline) final;
  double seconds_taken() const final { return seconds_taken_; }
  bool was_declined() const final { return was_declined_; }
  bool connected() const final { return socket_.connected(); }
  void abort() final { socket_.shut_down(); }

 protected:
  /// Runs after kBegin. By default, it sends the descriptor of a snapshot that the engine maps.
  virtual void send_descriptor(const Shipment& shipment, Deadline deadline);
  /// Runs before the frames of a shipment that may have raw chunks.
  virtual void announce(const Shipment& /*shipment*/, FrameWriter& /*frames*/) {}
  /// Runs at the end of `finish`, while the shipment still holds its lease.
  virtual void end_shipment(const Shipment& /*shipment*/, bool /*has_failed*/) {}

 private:
  void send(Shipment& shipment, int64_t credit, Deadline deadline);
  static void send_coded_chunks(const Shipment& shipment, FrameWriter& frames);
  void await_capture(const Snapshot& snapshot, int64_t end, Deadline deadline) const;
  void send_chunks(const Shipment& shipment, int64_t& credit, FrameWriter& frames,
                   Deadline deadline);

  Socket socket_;
  int64_t largest_chunk_;
  std::shared_ptr<SnapshotReaderPool> readers_;
  Shipment shipment_;
  double seconds_taken_ = 0;
  bool was_declined_ = false;
};

/// Delivers the raw chunks of one sender's shipment to the sink.
class ChunkReader {
 public:
  virtual ~ChunkReader() = default;
  /// It may put the delivery off until a later call, or until `flush`.
  virtual void take(FrameReader& frames, const Chunk& chunk) = 0;
  /// Reads what follows a kSource frame.
  virtual void take_source(FrameReader& /*frames*/, const Frame& /*frame*/) {
    throw damaged_frame();
  }
  virtual void flush() {}
};

/// One sender's shipment, as it begins to arrive.
struct IncomingShipment {
  Socket& socket;
  size_t thread;  // a sender always has the same one
  ChunkSink& sink;
  Deadline deadline;
};

/// Copies a chunk that lies in host memory, without its gaps.
void copy_to_sink(const Chunk& chunk, const Memory& from, ChunkSink& sink);
/// Reads a chunk whose bytes follow its frame.
void read_to_sink(FrameReader& frames, const Chunk& chunk, ChunkSink& sink);

class FramedReceiver : public SocketReceiver {
 public:
  FramedReceiver(std::shared_ptr<Listener> listener, std::string key, int64_t window = kWindow,
                 size_t most_threads = 16)
      : SocketReceiver(std::move(listener), std::move(key)),
        window_(window),
        most_threads_(most_threads) {}

  void receive(uint64_t sequence, ChunkSink& sink, Deadline deadline) final;
  void decline(uint64_t sequence, Deadline deadline) final;

 protected:
  /// Reads what the sender's `send_descriptor` has sent. It runs on several threads at once.
  virtual std::unique_ptr<ChunkReader> begin_shipment(const IncomingShipment& incoming) = 0;

 private:
  void receive_on(size_t thread, uint64_t sequence, ChunkSink& sink, Deadline deadline);
  void receive_chunks(Socket& socket, ChunkReader& reader, uint64_t sequence, ChunkSink& sink,
                      Deadline deadline);

  int64_t window_;
  size_t most_threads_;
};

}  // namespace weightsync
