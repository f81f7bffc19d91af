// The tcp transport. Each rank sends its own shards, and the engine reads them straight into their
// destination.
#include "sync/transport/framed.h"

namespace weightsync {
namespace {

constexpr int64_t kLargestChunk = 512 << 10;  // so that a chunk is still in L2 when it is hashed

class TcpChunkReader final : public ChunkReader {
 public:
  explicit TcpChunkReader(ChunkSink& sink) : sink_(sink) {}
  void take(FrameReader& frames, const Chunk& chunk) override {
    read_to_sink(frames, chunk, sink_);
  }

 private:
  ChunkSink& sink_;
};

class TcpReceiver final : public FramedReceiver {
 public:
  using FramedReceiver::FramedReceiver;

 protected:
  std::unique_ptr<ChunkReader> begin_shipment(const IncomingShipment& incoming) override {
    return std::make_unique<TcpChunkReader>(incoming.sink);
  }
};

std::unique_ptr<TransportReceiver> listen_for_tcp(const Endpoint& engine) {
  return std::make_unique<TcpReceiver>(engine.tcp_listener(), engine.key);
}

std::unique_ptr<Sender> dial_tcp(const Endpoint& rank, const std::string& address,
                                 Deadline deadline) {
  return std::make_unique<FramedSender>(rank.dial_tcp(address, deadline), kLargestChunk,
                                        rank.shared->state<SnapshotReaderPool>());
}

}  // namespace

Transport tcp_transport() {
  return {.name = "tcp",
          .placement = Placement::kAnywhere,
          .maps_snapshot = false,
          .crosses_hosts = true,
          .sends_by_kernel = false,
          .fans_out = true,
          .listen = listen_for_tcp,
          .dial = dial_tcp};
}

}  // namespace weightsync
