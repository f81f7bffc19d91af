// A rank's end of the nccl transport. nccl.h describes the steps.
#include <deque>

#include "sync/gpu/memory.h"
#include "sync/transport/frame.h"
#include "sync/transport/nccl/members.h"
#include "sync/transport/nccl/nccl.h"
#include "sync/transport/nccl/packing.h"
#include "sync/transport/nccl/send_queue.h"

namespace weightsync {
namespace {

// What a rank's senders to one engine share. `sockets` is complete before the communicator exists.
struct EngineConnection {
  explicit EngineConnection(const Endpoint& rank)
      : plan(rank.shared->plan()),
        own(plan.ranks.at(rank.rank)),
        device(rank.device.index),
        queue(NcclSendQueue::of(device)),
        pack_buffer(rank.is_sparse ? queue->pack_buffer() : nullptr) {}

  bool is_connected() const { return std::ranges::all_of(sockets, &Socket::connected); }
  // Tells all workers of a failure, and stops the GPU from waiting for them.
  void close() {
    for (Socket& socket : sockets) socket.shut_down();
    communicator.reset();
  }

  const NcclPlan plan;
  const int own;  // the rank in the communicator
  const int device;
  const std::shared_ptr<NcclSendQueue> queue;
  const std::shared_ptr<Memory> pack_buffer;
  std::deque<Socket> sockets;
  bool has_joined = false;
  std::optional<Communicator> communicator;
};

class NcclSender final : public Sender {
 public:
  NcclSender(std::shared_ptr<EngineConnection> engine, int worker, Socket socket)
      : engine_(std::move(engine)),
        worker_(worker),
        socket_(engine_->sockets.emplace_back(std::move(socket))) {}
  ~NcclSender() override { abort(); }

  // NCCL connects two members at their first transfer, which takes a while. So the warm-up covers
  // every member, but not every pair.
  void join(Deadline deadline) override {
    EngineConnection& engine = *engine_;
    const NcclPlan& plan = engine.plan;
    const int cycle = std::min(plan.member_workers, plan.size - plan.member_workers);
    shipment_ = {.sequence = kWarmUpSequence};
    try {
      if (!std::exchange(engine.has_joined, true)) {
        engine.communicator.emplace(engine.device, [&engine] { return engine.is_connected(); });
        engine.communicator->join(plan.id, engine.own, plan.size, deadline);
        engine.communicator->drain(deadline);
      }
      if (worker_ % cycle == (engine.own - plan.member_workers) % cycle) {
        shipment_.snapshot = std::make_shared<Snapshot>(
            Snapshot{.memory = gpu::allocate(engine.device, kAlignment)});
        shipment_.chunks = {{.size = kAlignment}};
      }
    } catch (...) {
      engine.close();
      throw;
    }
    finish(deadline);
  }

  void start(Shipment shipment, Deadline /*deadline*/) override { shipment_ = std::move(shipment); }

  void finish(Deadline deadline) override {
    const Shipment shipment = std::exchange(shipment_, {});
    std::optional<NcclSendQueue::Turn>
        turn;  // after a failure, it is held until the kernels have ended
    try {
      if (!engine_->communicator) throw Error("the connection was closed");
      read_frame(socket_, shipment.sequence, {Frame::kCredit}, deadline);
      if (shipment.chunks.empty()) {
        announce(shipment.sequence, {}, deadline);
      } else {
        const auto while_waiting = [&](bool is_progress) {
          require_connected();
          if (is_progress)
            socket_.send_value(make_frame(Frame::kWaiting, shipment.sequence), deadline);
        };
        send(shipment, turn.emplace(*engine_->queue, while_waiting, deadline), deadline);
        turn.reset();
      }
      read_frame(socket_, shipment.sequence, {Frame::kDone}, deadline);
    } catch (...) {
      engine_->close();
      throw;
    }
  }

  bool connected() const override { return socket_.connected(); }
  void abort() override { socket_.shut_down(); }

 private:
  void require_connected() const {
    if (!connected()) throw Error("the connection was closed");
  }

  void announce(uint64_t sequence, const std::vector<Chunk>& chunks, Deadline deadline) {
    std::vector<Frame> frames{make_frame(Frame::kBegin, sequence)};
    for (const Chunk& chunk : chunks) frames.push_back(make_frame(Frame::kChunk, sequence, chunk));
    frames.push_back(make_frame(Frame::kEnd, sequence));
    socket_.send(std::as_bytes(std::span(frames)), {}, deadline);
  }

  // Waits for the trainer's collectives, and for the capture that fills the snapshot.
  void await_other_work(Deadline deadline) const {
    const gpu::Event all(engine_->device, gpu::driver::record_all(engine_->device));
    gpu::poll([&] { return !connected() || all.is_complete(); }, deadline);
    require_connected();
  }

  void send(const Shipment& shipment, NcclSendQueue::Turn& turn, Deadline deadline) {
    Communicator& communicator = *engine_->communicator;
    gpu::Stream& stream = communicator.stream();
    std::deque<gpu::SharedEvent> sent;
    const auto queue = [&](std::byte* data, int64_t size) {
      const Communicator::Transfer transfer{Communicator::Transfer::kSend, worker_, data, size};
      communicator.queue({&transfer, 1}, deadline);
      sent.push_back(stream.mark());
      if (sent.size() < kMessagesInFlight) return;
      communicator.await(*sent.front(), deadline);
      sent.pop_front();
      turn.note_progress();
    };
    std::byte* snapshot = shipment.snapshot->memory->data();
    stream.hold(shipment.snapshot);
    await_other_work(deadline);
    if (const std::shared_ptr<Memory>& buffer = engine_->pack_buffer) {
      // The stream's order keeps a message from overwriting the one before it.
      const Packing packing = packing_of(shipment.chunks);
      announce(shipment.sequence, packing.chunks, deadline);
      stream.hold(buffer);
      for (const Packing::PackedMessage& message : packing.messages) {
        cuda::Batches copies;
        for (const auto& [chunk, at] : message.copies)
          copies.pack(buffer->data() + at, snapshot + chunk.at, chunk.offset, chunk.size,
                      chunk.gaps);
        stream.launch(copies);
        queue(buffer->data(), message.size);
      }
    } else {
      announce(shipment.sequence, shipment.chunks, deadline);
      for (const NcclMessage& message : messages_of(shipment.chunks))
        queue(snapshot + message.at, message.size);
    }
    communicator.drain(deadline);
  }

  const std::shared_ptr<EngineConnection> engine_;
  const int worker_;  // its rank in the communicator
  Socket& socket_;
  Shipment shipment_;
};

}  // namespace

std::unique_ptr<Sender> dial_nccl(const Endpoint& rank, const std::string& address,
                                  Deadline deadline) {
  const auto engine = rank.shared->state<EngineConnection>(rank);
  const NcclPlan& plan = engine->plan;
  const NcclHello hello{plan.id, plan.size, plan.workers.at(rank.worker), engine->own};
  Socket socket = rank.dial_tcp(address, deadline);
  socket.send_value(hello, deadline);
  return std::make_unique<NcclSender>(engine, hello.worker, std::move(socket));
}

}  // namespace weightsync
