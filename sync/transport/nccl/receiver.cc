// A worker's end of the nccl transport. nccl.h describes the steps.
#include <deque>
#include <map>

#include "sync/gpu/memory.h"
#include "sync/transport/frame.h"
#include "sync/transport/nccl/members.h"
#include "sync/transport/nccl/messages.h"
#include "sync/transport/nccl/nccl.h"
#include "sync/transport/socket_receiver.h"

namespace weightsync {
namespace {

constexpr size_t kMostChunks = 1 << 22;
constexpr int kMostMembers = 4096;
// One half of the window takes a message while the sink copies from the other half.
constexpr int64_t kWindowBytes = 2 * kMessageBytes;

// NCCL allocates memory of its own, so the window must leave some free.
void require_room_for_window(int device) {
  const auto [free, total] = gpu::driver::memory_info(device);
  const int64_t needed = kWindowBytes + total / 80;
  if (free >= needed) return;
  throw Error(cat("NCCL needs ", needed >> 20, " MiB of the engine's GPU memory, and only ",
                  free >> 20, " MiB are free"));
}

class NcclReceiver final : public SocketReceiver {
 public:
  NcclReceiver(const Endpoint& engine, NcclMember own)
      : SocketReceiver(engine.tcp_listener(), engine.key),
        device_(engine.device.index),
        own_(std::move(own)) {}

  Json description() const override { return own_; }

  void join(Deadline deadline) override {
    or_close([&] {
      window_ = gpu::allocate(device_, kWindowBytes);
      communicator_.emplace(device_, [this] { return connected(); });
      communicator_->join(hello_.id, hello_.worker, hello_.size, deadline);
      receive_from_all(kWarmUpSequence, nullptr, deadline);
    });
  }

  void receive(uint64_t sequence, ChunkSink& sink, Deadline deadline) override {
    or_close([&] {
      if (!communicator_) throw Error("the connection was closed");
      if (!window_) {
        require_room_for_window(device_);
        window_ = gpu::allocate(device_, kWindowBytes);
      }
      receive_from_all(sequence, &sink, deadline);
      sink.settle(deadline);
    });
  }

  void release() override { window_.reset(); }

 protected:
  void read_handshakes(Deadline deadline) override {
    std::set<int> members;
    for (Socket& socket : sockets()) {
      const auto hello = socket.receive_value<NcclHello>(deadline);
      if (members.empty()) members.insert((hello_ = hello).worker);
      const bool agrees =
          hello.id == hello_.id && hello.size == hello_.size && hello.worker == hello_.worker;
      if (!agrees || !members.insert(hello.sender).second || *members.begin() < 0 ||
          *members.rbegin() >= hello.size || hello.size > kMostMembers) {
        throw Error("the senders disagree about the NCCL communicator");
      }
      senders_[&socket] = hello.sender;
    }
  }

 private:
  // If `step` fails, closes the link, so that the ranks learn of the failure and the GPU stops
  // waiting for them.
  void or_close(const std::function<void()>& step) {
    try {
      step();
    } catch (...) {
      abort();
      communicator_.reset();
      throw;
    }
  }

  static std::vector<Chunk> read_chunks(Socket& socket, uint64_t sequence, Deadline deadline) {
    for (std::vector<Chunk> chunks; chunks.size() <= kMostChunks;) {
      const Frame frame = read_frame(socket, sequence, {Frame::kChunk, Frame::kEnd}, deadline);
      if (frame.kind == Frame::kEnd) return chunks;
      chunks.push_back(frame.chunk);
    }
    throw Error(cat("a sender has more than ", kMostChunks, " chunks"));
  }

  // With no sink, the bytes are dropped.
  void receive_from_all(uint64_t sequence, ChunkSink* sink, Deadline deadline) {
    std::vector<Socket*> left;
    for (Socket& socket : sockets())
      left.emplace_back(&socket)->send_value(make_frame(Frame::kCredit, sequence), deadline);
    communicator_->stream().hold(window_);
    std::deque<gpu::SharedEvent> copied;
    while (!left.empty()) {
      Socket& socket = Socket::await_readable(left, deadline);
      const Frame first = read_frame(socket, sequence, {Frame::kWaiting, Frame::kBegin}, deadline);
      if (sink != nullptr) note_received();
      if (first.kind == Frame::kWaiting) continue;
      for (NcclMessage& message : messages_of(read_chunks(socket, sequence, deadline)))
        receive_message(senders_.at(&socket), message, sink, copied, deadline);
      socket.send_value(make_frame(Frame::kDone, sequence), deadline);
      std::erase(left, &socket);
    }
    if (!copied.empty()) communicator_->await(*copied.back(), deadline);
    communicator_->drain(deadline);
  }

  // `copied` has an event for each message in flight, which completes when its half of the window
  // is free again.
  void receive_message(int sender, NcclMessage& message, ChunkSink* sink,
                       std::deque<gpu::SharedEvent>& copied, Deadline deadline) {
    if (copied.size() == kMessagesInFlight) {
      communicator_->await(*copied.front(), deadline);
      copied.pop_front();
      note_received();
    }
    gpu::Stream& stream = communicator_->stream();
    if (copied.size() >= 2) stream.wait_for(**(copied.end() - 2));
    half_ = kMessageBytes - half_;
    const Communicator::Transfer transfer{Communicator::Transfer::kReceive, sender,
                                          window_->data() + half_, message.size};
    communicator_->queue({&transfer, 1}, deadline);
    for (Chunk& chunk : message.chunks) chunk.at += half_;
    const gpu::SharedEvent received = stream.mark();
    copied.push_back(sink != nullptr ? sink->copy(message.chunks, window_, received.get())
                                     : received);
  }

  int device_;
  NcclMember own_;
  NcclHello hello_;
  std::map<const Socket*, int> senders_;  // their ranks in the communicator
  std::shared_ptr<Memory> window_;
  int64_t half_ = 0;  // the offset of the half that took the last message
  std::optional<Communicator> communicator_;
};

}  // namespace

std::unique_ptr<TransportReceiver> listen_nccl(const Endpoint& engine) {
  require_gpu(engine);
  NcclMember own = NcclMember::of(engine.device.index, engine.certificate != nullptr);
  require_room_for_window(engine.device.index);
  return std::make_unique<NcclReceiver>(engine, std::move(own));
}

}  // namespace weightsync
