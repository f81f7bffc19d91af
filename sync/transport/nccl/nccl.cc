// The nccl transport. The bytes travel over a communicator that belongs to this link alone. A TCP
// socket to each rank carries the handshake and the list of chunks, and shows when a peer has gone.
#include <deque>
#include <optional>

#include "sync/gpu/memory.h"
#include "sync/transport/frame.h"
#include "sync/transport/nccl/communicator.h"
#include "sync/transport/nccl/packing.h"
#include "sync/transport/nccl/rank_info.h"
#include "sync/transport/socket_receiver.h"

namespace weightsync {
namespace {

using Transfer = Communicator::Transfer;

constexpr size_t kRoundsInFlight = 3;
constexpr size_t kMostChunks = 1 << 22;

// Runs `step`. If it fails, closes the link, so that the peers learn of the failure and the GPU
// stops waiting for them.
template <typename EngineLink, typename Step>
void on_link(EngineLink& link, std::optional<Communicator>& communicator, const Step& step) {
  try {
    if (!communicator) throw Error("the connection was closed");
    step();
  } catch (...) {
    link.abort();
    communicator.reset();
    throw;
  }
}

class NcclSender final : public Sender {
 public:
  NcclSender(const Endpoint& rank, Socket socket)
      : rank_(rank),
        socket_(std::move(socket)),
        // Allocate now, because a later allocation could have to wait for another link's sends.
        pack_buffer_(rank.is_sparse ? gpu::allocate(rank.device.index, batch_bytes(rank.senders))
                                    : nullptr),
        communicator_(std::in_place, rank.device.index, [this] { return connected(); }) {}
  ~NcclSender() override { abort(); }

  void join(Deadline deadline) override {
    on_link(*this, communicator_, [&] {
      const auto id = socket_.receive_value<gpu::nccl::Id>(deadline);
      communicator_->connect(id, rank_.rank + 1, rank_.senders + 1, deadline);
    });
  }

  // Each NCCL group waits, on the GPU, for the part of the capture that it carries.
  void start(Shipment shipment, Deadline deadline) override {
    if (!communicator_) throw Error("the connection was closed");
    try {
      communicator_->stream().hold(shipment.snapshot);
      sequence_ = shipment.sequence;
      chunks_ = std::move(shipment.chunks);
      pack_buffer_ ? queue_packed(*shipment.snapshot, deadline)
                   : queue_in_place(*shipment.snapshot, deadline);
    } catch (...) {
      // Leave the communicator for `finish` to destroy, because other links' sends may delay that.
      abort();
      throw;
    }
  }

  void finish(Deadline deadline) override {
    on_link(*this, communicator_, [&] {
      std::vector<Frame> frames{make_frame(Frame::kBegin, sequence_)};
      for (const Chunk& chunk : chunks_)
        frames.push_back(make_frame(Frame::kChunk, sequence_, chunk));
      frames.push_back(make_frame(Frame::kEnd, sequence_));
      socket_.send(std::as_bytes(std::span(frames)), {}, deadline);
      communicator_->drain(deadline);
      read_frame(socket_, sequence_, {Frame::kDone}, deadline);
    });
  }

  bool connected() const override { return socket_.connected(); }
  void abort() override { socket_.shut_down(); }

 private:
  void queue_in_place(const Snapshot& snapshot, Deadline deadline) {
    const auto mark_of = [&](const NcclMessage& message) {
      return snapshot.event_for(message.at + message.size);
    };
    const std::vector<NcclMessage> messages = messages_of(chunks_, rank_.senders);
    for (auto next = messages.begin(); next != messages.end();) {
      const gpu::Event* captured = mark_of(*next);
      std::vector<Transfer> group;
      for (; next != messages.end() && mark_of(*next) == captured; ++next)
        group.push_back({Transfer::kSend, 0, snapshot.memory->data() + next->at, next->size});
      if (captured != nullptr) communicator_->stream().wait_for(*captured);
      communicator_->queue(group, deadline);
    }
  }

  // Packs the chunks into one buffer, a batch at a time. The stream's order keeps a batch from
  // overwriting the buffer before the previous batch has been sent.
  void queue_packed(const Snapshot& snapshot, Deadline deadline) {
    Packing packing = packing_of(std::move(chunks_), rank_.senders);
    chunks_ = std::move(packing.chunks);
    gpu::Stream& stream = communicator_->stream();
    stream.hold(pack_buffer_);
    for (const Packing::PackedBatch& batch : packing.batches) {
      cuda::Batches copies;
      for (const auto& [chunk, at] : batch.copies) {
        copies.pack(pack_buffer_->data() + at, snapshot.memory->data() + chunk.at, chunk.offset,
                    chunk.size, chunk.gaps);
      }
      std::vector<Transfer> group;
      group.reserve(batch.messages.size());
      for (const NcclMessage& message : batch.messages)
        group.push_back({Transfer::kSend, 0, pack_buffer_->data() + message.at, message.size});
      if (const gpu::Event* captured = snapshot.event_for(batch.end)) stream.wait_for(*captured);
      stream.launch(copies);
      communicator_->queue(group, deadline);
    }
  }

  Endpoint rank_;
  Socket socket_;
  std::shared_ptr<Memory> pack_buffer_;
  std::optional<Communicator> communicator_;
  uint64_t sequence_ = 0;
  std::vector<Chunk> chunks_;
};

class NcclReceiver final : public SocketReceiver {
 public:
  explicit NcclReceiver(const Endpoint& engine)
      : SocketReceiver(engine.tcp_listener(), engine.key), device_(engine.device.index) {}

  void join(Deadline deadline) override {
    try {
      communicator_.emplace(device_, [this] { return connected(); });
    } catch (...) {
      abort();
      throw;
    }
    on_link(*this, communicator_, [&] {
      const gpu::nccl::Id id = gpu::nccl::new_id();
      for (Socket* socket : by_rank_) socket->send_value(id, deadline);
      communicator_->connect(id, 0, senders() + 1, deadline);
    });
  }

  void receive(uint64_t sequence, ChunkSink& sink, Deadline deadline) override {
    on_link(*this, communicator_, [&] {
      std::vector<std::vector<NcclMessage>> messages;
      messages.reserve(by_rank_.size());
      for (Socket* socket : by_rank_)
        messages.push_back(messages_of(read_chunks(*socket, sequence, deadline), senders()));
      receive_rounds(messages, sink, deadline);
      sink.settle(deadline);
      for (Socket* socket : by_rank_)
        socket->send_value(make_frame(Frame::kDone, sequence), deadline);
    });
  }

  void release() override { window_.reset(); }

 protected:
  void read_handshakes(Deadline deadline) override {
    std::vector<RankInfo> ranks(sockets().size() + 1, RankInfo::of(0, device_));
    by_rank_.resize(sockets().size());
    for (Socket& socket : sockets()) {
      const auto info = socket.receive_value<RankInfo>(deadline);
      if (info.rank < 1 || info.rank > senders()) throw Error("a sender claims an impossible rank");
      ranks[info.rank] = info;
      by_rank_[info.rank - 1] = &socket;
    }
    require_compatible(ranks);
  }

 private:
  int senders() const { return static_cast<int>(by_rank_.size()); }

  static std::vector<Chunk> read_chunks(Socket& socket, uint64_t sequence, Deadline deadline) {
    read_frame(socket, sequence, {Frame::kBegin}, deadline);
    for (std::vector<Chunk> chunks; chunks.size() <= kMostChunks;) {
      const Frame frame = read_frame(socket, sequence, {Frame::kChunk, Frame::kEnd}, deadline);
      if (frame.kind == Frame::kEnd) return chunks;
      chunks.push_back(frame.chunk);
    }
    throw Error(cat("a sender has more than ", kMostChunks, " chunks"));
  }

  // Each round receives the next message of every sender into one part of `window_`, a ring of
  // kRoundsInFlight parts. The sink copies from that part while later rounds arrive, and the part
  // is reused once the copy is done.
  void receive_rounds(const std::vector<std::vector<NcclMessage>>& messages, ChunkSink& sink,
                      Deadline deadline) {
    size_t rounds = 0;
    int64_t stride = 0;
    for (const std::vector<NcclMessage>& of_sender : messages) {
      rounds = std::max(rounds, of_sender.size());
      for (const NcclMessage& message : of_sender)
        stride = std::max(stride, align_up(message.size));
    }
    const auto size = stride * senders() * static_cast<int64_t>(std::min(rounds, kRoundsInFlight));
    if (!window_ || window_->size() < size) window_ = gpu::allocate(device_, size);
    gpu::Stream& stream = communicator_->stream();
    stream.hold(window_);

    std::deque<gpu::SharedEvent> copied;
    for (size_t round = 0; round < rounds; ++round) {
      if (copied.size() == kRoundsInFlight) {
        communicator_->await(*copied.front(), deadline);
        copied.pop_front();
        note_received();
      }
      std::vector<Transfer> group;
      std::vector<Chunk> chunks;
      for (int sender = 0; sender < senders(); ++sender) {
        if (round >= messages[sender].size()) continue;
        const NcclMessage& message = messages[sender][round];
        const int64_t at =
            (static_cast<int64_t>(round % kRoundsInFlight) * senders() + sender) * stride;
        group.push_back({Transfer::kReceive, sender + 1, window_->data() + at, message.size});
        for (const Chunk& chunk : message.chunks)
          chunks.push_back({chunk.slot, chunk.offset, chunk.size, at + chunk.at});
      }
      communicator_->queue(group, deadline);
      copied.push_back(sink.copy(chunks, window_, stream.mark().get()));
    }
    if (!copied.empty()) communicator_->await(*copied.back(), deadline);
    communicator_->drain(deadline);
    note_received();
  }

  int device_;
  std::vector<Socket*> by_rank_;
  std::shared_ptr<Memory> window_;
  std::optional<Communicator> communicator_;
};

std::unique_ptr<TransportReceiver> listen_nccl(const Endpoint& engine) {
  require_gpu(engine);
  gpu::nccl::version();
  return std::make_unique<NcclReceiver>(engine);
}

std::unique_ptr<Sender> dial_nccl(const Endpoint& rank, const std::string& address,
                                  Deadline deadline) {
  if (address.ends_with(kEncryptedPort) && !rank.is_named) throw Error(kNcclDoesNotEncrypt);
  RankInfo own = RankInfo::of(rank.rank + 1, rank.device.index);
  own.trainer_rank = rank.trainer_rank;
  Socket socket = rank.dial_tcp(address, deadline);
  socket.send_value(own, deadline);
  return std::make_unique<NcclSender>(rank, std::move(socket));
}

}  // namespace

Transport nccl_transport() {
  return {.name = "nccl",
          .placement = Placement::kGpu,
          .maps_snapshot = false,
          .crosses_hosts = true,
          .sends_by_kernel = true,
          .listen = listen_nccl,
          .dial = dial_nccl};
}

}  // namespace weightsync
