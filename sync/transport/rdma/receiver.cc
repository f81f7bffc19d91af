// A worker's end of the rdma transport. rdma.h describes the steps.
#include <deque>
#include <list>
#include <map>

#include "sync/base/host_id.h"
#include "sync/gpu/memory.h"
#include "sync/transport/framed.h"
#include "sync/transport/rdma/rdma.h"

namespace weightsync {
namespace {

constexpr size_t kReadingThreads = 4;
constexpr size_t kBuffersPerThread = 3;
// A sender alternates between a few snapshots, and its older ones are forgotten.
constexpr size_t kMostKnownSnapshots = 4;
constexpr int64_t kLargestMetadata = 1 << 20;
constexpr double kProbeSeconds = 15;

RdmaSource read_source(FrameReader& frames, const Frame& frame) {
  if (frame.kind != Frame::kSource || frame.chunk.size <= 0 || frame.chunk.size > kLargestMetadata)
    throw damaged_frame();
  RdmaSource source{.metadata = std::string(frame.chunk.size, '\0')};
  frames.read(std::as_writable_bytes(std::span(&source.region, 1)));
  frames.read(std::as_writable_bytes(std::span(source.metadata)));
  return source;
}

void await_read(nixl::Read& read, const Socket& socket, Deadline deadline) {
  gpu::poll(
      [&] {
        if (!socket.connected()) throw Error("the connection was closed");
        return read.is_done();
      },
      deadline, "an RDMA read");
}

// One receiving thread's buffers, in one piece of registered memory.
struct ReadBuffers {
  std::shared_ptr<Memory> memory;
  std::array<gpu::SharedEvent, kBuffersPerThread> emptied;  // on a GPU

  nixl::MemoryRegion region(size_t buffer) const {
    nixl::MemoryRegion part = nixl::MemoryRegion::of(*memory);
    part.start += buffer * kReadBytes;
    return part;
  }
};

// A snapshot of a sender, and the reads of its last shipment. The next shipment of the same plan
// posts these reads again.
struct KnownSnapshot {
  struct PreparedRead {
    nixl::MemoryRegion to;
    std::vector<ReadRange> ranges;
    std::unique_ptr<nixl::Read> read;
  };

  RdmaSource source;
  std::string peer;
  std::deque<PreparedRead> reads;
};

// All that a receiver keeps from one version to the next. A thread uses only its own buffers, and
// the snapshots of its own senders.
struct ReadState {
  nixl::Agent agent{nixl::Agent::kReader};
  std::array<ReadBuffers, kReadingThreads> on_host;
  std::array<ReadBuffers, kReadingThreads> on_gpu;
  std::map<const Socket*, std::list<KnownSnapshot>> snapshots;  // the last used first

  // Returns buffers on the host if the device is a GPU with too little free memory.
  ReadBuffers& buffers_for(size_t thread, Device device) {
    constexpr int64_t kSize = kBuffersPerThread * kReadBytes;
    ReadBuffers& buffers = device.is_gpu() ? on_gpu[thread] : on_host[thread];
    if (buffers.memory) return buffers;
    std::shared_ptr<Memory> memory =
        device.is_gpu() ? gpu::allocate_if_spare(device.index, kSize) : Mapping::anonymous(kSize);
    if (!memory) return buffers_for(thread, Device());
    agent.register_memory(memory);
    buffers.memory = std::move(memory);
    return buffers;
  }

  KnownSnapshot& snapshot_of(const Socket& socket, RdmaSource source) {
    std::list<KnownSnapshot>& known = snapshots.at(&socket);
    const auto found = std::ranges::find(known, source, &KnownSnapshot::source);
    if (found != known.end()) {
      known.splice(known.begin(), known, found);
      return known.front();
    }
    if (known.size() == kMostKnownSnapshots) {
      known.back().reads.clear();
      agent.remove_peer(known.back().peer);
      known.pop_back();
    }
    std::string peer = agent.add_peer(source.metadata);
    return known.emplace_front(KnownSnapshot{std::move(source), std::move(peer)});
  }
};

// Joins one shipment's chunks into reads, and keeps a read in flight for each buffer.
class RdmaChunkReader final : public ChunkReader {
 public:
  RdmaChunkReader(ReadState& state, const IncomingShipment& incoming, Device device)
      : state_(state), incoming_(incoming), device_(device) {}

  void take_source(FrameReader& frames, const Frame& frame) override {
    if (snapshot_ != nullptr) throw damaged_frame();
    snapshot_ = &state_.snapshot_of(incoming_.socket, read_source(frames, frame));
    buffers_ = &state_.buffers_for(incoming_.thread, device_);
  }

  void take(FrameReader& /*frames*/, const Chunk& chunk) override {
    if (snapshot_ == nullptr || !chunk.lies_within(snapshot_->source.region.size) ||
        chunk.size > kLargestReservation) {
      throw Error("a chunk lies outside its snapshot");
    }
    for (int64_t done = next_.add(chunk); done < chunk.size;) {
      post();
      done += next_.add(chunk.part(done, chunk.size - done));
    }
  }

  void flush() override {
    if (!next_.chunks.empty()) post();
    while (!in_flight_.empty()) deliver_oldest();
  }

 private:
  struct InFlight {
    nixl::Read* read;
    size_t buffer;
    std::vector<Chunk> chunks;
  };

  void post() {
    if (in_flight_.size() == kBuffersPerThread) deliver_oldest();
    const size_t buffer = posted_ % kBuffersPerThread;
    if (const gpu::SharedEvent emptied = std::move(buffers_->emptied[buffer]))
      emptied->wait(incoming_.deadline);
    if (posted_ == snapshot_->reads.size()) snapshot_->reads.emplace_back();
    KnownSnapshot::PreparedRead& prepared = snapshot_->reads[posted_++];
    const nixl::MemoryRegion to = buffers_->region(buffer);
    ReadPlan plan = std::exchange(next_, {});
    if (prepared.to != to || prepared.ranges != plan.ranges) {
      auto read = std::make_unique<nixl::Read>(state_.agent, snapshot_->peer,
                                               snapshot_->source.region, to, plan.ranges);
      prepared = {to, std::move(plan.ranges), std::move(read)};
    }
    prepared.read->post();
    in_flight_.push_back({prepared.read.get(), buffer, std::move(plan.chunks)});
  }

  void deliver_oldest() {
    auto [read, buffer, chunks] = std::move(in_flight_.front());
    in_flight_.pop_front();
    await_read(*read, incoming_.socket, incoming_.deadline);
    for (Chunk& chunk : chunks) chunk.at += static_cast<int64_t>(buffer) * kReadBytes;
    const std::shared_ptr<Memory>& memory = buffers_->memory;
    if (memory->device().is_gpu()) {
      buffers_->emptied[buffer] = incoming_.sink.copy(chunks, memory, nullptr);
      return;
    }
    for (const Chunk& chunk : chunks) {
      copy_to_sink(chunk, *memory, incoming_.sink);
      if (!in_flight_.empty()) in_flight_.front().read->is_done();  // UCX has no thread here
    }
  }

  ReadState& state_;
  const IncomingShipment incoming_;
  const Device device_;
  KnownSnapshot* snapshot_ = nullptr;
  ReadBuffers* buffers_ = nullptr;
  ReadPlan next_;
  size_t posted_ = 0;
  std::deque<InFlight> in_flight_;
};

class RdmaReceiver final : public FramedReceiver {
 public:
  RdmaReceiver(const Endpoint& engine, RdmaEndpointInfo own)
      : FramedReceiver(engine.tcp_listener(), engine.key, kNoWindow, kReadingThreads),
        device_(engine.device),
        own_(std::move(own)) {}

  Json description() const override { return own_; }

  // Reads each sender's probe, so that a network that does not work is found before any version.
  void join(Deadline deadline) override {
    deadline = std::min(deadline, after(kProbeSeconds));
    ReadState& state = this->state();
    const nixl::MemoryRegion to = state.buffers_for(0, device_).region(0);
    const ReadRange whole{.size = kRdmaProbeBytes};
    std::vector<std::string> peers;
    std::list<nixl::Read> reads;
    for (const RdmaSource& probe : std::exchange(probes_, {})) {
      peers.push_back(state.agent.add_peer(probe.metadata));
      reads.emplace_back(state.agent, peers.back(), probe.region, to, std::span(&whole, 1)).post();
    }
    for (auto socket = sockets().begin(); nixl::Read& read : reads)
      await_read(read, *socket++, deadline);
    reads.clear();
    for (const std::string& peer : peers) state.agent.remove_peer(peer);
  }

  void release() override { state_.reset(); }

 protected:
  void read_handshakes(Deadline deadline) override {
    for (Socket& socket : sockets()) {
      FrameReader frames(socket, 0, deadline);
      probes_.push_back(read_source(frames, frames.next()));
    }
  }

  std::unique_ptr<ChunkReader> begin_shipment(const IncomingShipment& incoming) override {
    return std::make_unique<RdmaChunkReader>(state(), incoming,
                                             incoming.sink.copies_on_gpu() ? device_ : Device());
  }

 private:
  ReadState& state() {
    const std::lock_guard lock(mutex_);
    if (state_) return *state_;
    state_.emplace();
    for (const Socket& socket : sockets()) state_->snapshots[&socket];
    return *state_;
  }

  const Device device_;
  const RdmaEndpointInfo own_;
  std::vector<RdmaSource> probes_;
  std::mutex mutex_;  // guards the creation of `state_`
  std::optional<ReadState> state_;
};

}  // namespace

std::unique_ptr<TransportReceiver> listen_rdma(const Endpoint& engine) {
  RdmaEndpointInfo own{.host = host_name(), .has_certificate = engine.certificate != nullptr};
  try {
    own.devices = nixl::require();
  } catch (const Error& error) {
    throw restated(error, "the engine cannot use it, as ");
  }
  return std::make_unique<RdmaReceiver>(engine, std::move(own));
}

}  // namespace weightsync
