// What the transports that announce each chunk share: frames, credits and completion. They differ
// only in how a chunk's bytes cross.
#pragma once

#include "sync/transport/snapshot_reader.h"
#include "sync/transport/socket_receiver.h"

namespace weightsync {

/// How many bytes a sender may be ahead of what the engine has taken.
constexpr int64_t kWindow = 32 << 20;

class FramedSender : public Sender {
 public:
  /// Chunks are cut to `largest_chunk` bytes, a multiple of 64. Unless they are `lent`, their bytes
  /// follow their frames.
  FramedSender(Socket socket, int64_t largest_chunk, bool lent)
      : socket_(std::move(socket)), largest_chunk_(largest_chunk), lent_(lent) {}
  ~FramedSender() override { socket_.shut_down(); }

  void start(Shipment shipment, Deadline deadline) final;
  void finish(Deadline deadline) final;
  double seconds_taken() const final { return seconds_taken_; }
  bool connected() const final { return socket_.connected(); }
  void abort() final { socket_.shut_down(); }

 private:
  void send_deltas(const Shipment& shipment, Deadline deadline);
  void send_chunks(const Shipment& shipment, int64_t credit, Deadline deadline);

  Socket socket_;
  int64_t largest_chunk_;
  bool lent_;
  Shipment shipment_;
  SnapshotReader reader_;
  double seconds_taken_ = 0;
};

class FramedReceiver : public SocketReceiver {
 public:
  FramedReceiver(std::shared_ptr<Listener> listener, std::string key, int64_t window = kWindow)
      : SocketReceiver(std::move(listener), std::move(key)), window_(window) {}

  void receive(uint64_t sequence, Sink& sink, Deadline deadline) final;

 protected:
  /// These two run on one thread for each sender. The first reads what precedes lent chunks.
  virtual std::shared_ptr<MappedSnapshot> borrow(Socket& /*socket*/, Deadline /*deadline*/) {
    return nullptr;
  }
  virtual void take(Socket& socket, const std::shared_ptr<MappedSnapshot>& mapped,
                    const Chunk& chunk, Sink& sink, Deadline deadline) = 0;

 private:
  void drain(Socket& socket, uint64_t sequence, Sink& sink, Deadline deadline);

  int64_t window_;
};

}  // namespace weightsync
