// What the transports over sockets share: frames, credits and completion. They differ only in how
// a chunk's bytes cross.
#pragma once

#include <optional>

#include "sync/socket.h"
#include "sync/transport/transport.h"

namespace weightsync {

class StreamSender : public Sender {
 public:
  /// Chunks are cut to `largest_chunk` bytes, a multiple of 64.
  StreamSender(Socket socket, int64_t largest_chunk)
      : socket_(std::move(socket)), largest_chunk_(largest_chunk) {}
  ~StreamSender() override { socket_.shut_down(); }

  void start(Shipment shipment, Deadline deadline) final;
  void finish(Deadline deadline) final;
  bool connected() const final { return socket_.connected(); }
  void abort() final { socket_.shut_down(); }

 protected:
  /// Sends whatever must precede a shipment's chunks.
  virtual void introduce(Socket& /*socket*/, const Shipment& /*shipment*/, Deadline /*deadline*/) {}
  /// The bytes that follow a chunk's frame.
  virtual std::span<const std::byte> payload(const Snapshot& snapshot, const Chunk& chunk) = 0;

 private:
  void send_chunks(const Shipment& shipment, Deadline deadline);

  Socket socket_;
  int64_t largest_chunk_;
  Shipment shipment_;
};

class StreamInlet : public Inlet {
 public:
  StreamInlet(Listener listener, std::string key)
      : address_(listener.address()), listener_(std::move(listener)), key_(std::move(key)) {}
  ~StreamInlet() override { abort(); }

  std::string address() const final { return address_; }
  void accept(int senders, Deadline deadline) final;
  void receive(uint64_t sequence, Sink& sink, Deadline deadline) final;
  bool connected() const final;
  void abort() final;

 protected:
  /// Reads what `introduce` sent. These two run on one thread for each sender.
  virtual std::shared_ptr<Loan> read_introduction(Socket& /*socket*/, Deadline /*deadline*/) {
    return nullptr;
  }
  virtual void take(Socket& socket, const std::shared_ptr<Loan>& loan, const Chunk& chunk,
                    Sink& sink, Deadline deadline) = 0;

 private:
  void drain(Socket& socket, uint64_t sequence, Sink& sink, Deadline deadline);

  std::string address_;
  std::optional<Listener> listener_;
  std::string key_;
  std::vector<Socket> sockets_;
};

}  // namespace weightsync
